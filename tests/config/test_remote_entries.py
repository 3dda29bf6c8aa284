"""The URL and the credentials of a remote entry."""

import pytest
from config.config_loader import ConfigLoader

from mcpc import ConfigError

URL = "https://mcp.example.com/mcp"


@pytest.fixture
def loader(tmp_path):
    return ConfigLoader(tmp_path)


@pytest.mark.parametrize(
    ("target", "scheme"),
    [("mcp.example.com:443", "https"), ("localhost:443", "https"), ("mcp.example.com:8443", "http")],
)
def test_only_port_443_implies_https(loader, target, scheme):
    assert loader.load_config().resolve_target(target).url.startswith(f"{scheme}://")


def test_url_is_read_from_transport_object(loader):
    spec = loader.load_spec("c.json", {"transport": {"type": "sse", "url": URL}})
    assert spec.url == URL
    assert spec.transports == ("sse",)


@pytest.mark.parametrize(
    ("entry", "message_pattern"),
    [
        ({"url": URL, "keyFile": "key.pem"}, "'keyFile'.*'certFile'"),
        ({"url": URL, "headersHelper": " "}, "headersHelper.*empty"),
        ({"url": "https://${cmd:hostname}/mcp"}, "cmd:.*'url'.*host"),
    ],
)
def test_invalid_credential_fields_are_rejected(loader, entry, message_pattern):
    with pytest.raises(ConfigError, match=message_pattern) as error_info:
        loader.load_spec("c.json", entry)
    assert error_info.value.kind == "invalid_config"
