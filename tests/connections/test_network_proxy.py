"""The proxy variables, and proxy failures. interop/test_proxy.py tests a real proxy."""

import pytest
from harness import find_free_port
from servers.oauth_mock import PublicServer, Site

import mcpc as library

PROXY_URL = "http://proxy.example.com:3128"


def select_proxy(url, **env):
    """Return the `host:port` of the proxy that `env` selects for `url`, or None. Opens no connection."""
    http_client = library.HttpClient(library.ServerSpec("work", ("http",), "", env))
    proxy = http_client._select_proxy(library.Origin.from_url(url))
    return proxy and str(proxy.origin)


@pytest.mark.parametrize(
    "url, no_proxy, is_exempt",
    [
        ("https://mcp.example.com", "", False),
        ("https://mcp.example.com", "*", True),
        ("https://mcp.example.com", "example.org, EXAMPLE.com", True),
        ("https://mcp.example.com", ".example.com", True),
        ("https://mcp.example.com", "ample.com", False),
        ("https://mcp.example.com", "mcp.example.com:443", True),
        ("https://mcp.example.com:8443", "mcp.example.com:443", False),
        ("https://192.0.2.7:8443", "192.0.2.7", True),
        ("https://[2001:db8::7]:8443", "2001:db8::7", True),
        ("https://mcp.example.com", "*.example.com", True),
        ("https://mcp.example.com", "example.org example.com", True),
        ("https://192.0.2.7:8443", "example.com,192.0.2.0/24", True),
        ("https://192.0.2.7", "192.0.2.1/24", True),
        ("https://192.0.2.200", "192.0.2.0/25, 2001:db8::/32, 192.0.2.0/99", False),
        ("https://[2001:db8::7]", "192.0.2.0/24,2001:db8::/32", True),
        ("https://mcp.example.com", "0.0.0.0/0", False),
    ],
)
def test_no_proxy_matches_hosts_domains_and_cidr_ranges(url, no_proxy, is_exempt):
    for variable in ("NO_PROXY", "no_proxy"):
        assert (select_proxy(url, HTTPS_PROXY=PROXY_URL, **{variable: no_proxy}) is None) == is_exempt


@pytest.mark.parametrize(
    "url", ["http://localhost:3000", "http://127.0.0.1:3000", "http://[::1]", "http://a.localhost"]
)
def test_loopback_url_uses_only_loopback_proxy(url):
    assert select_proxy(url, HTTP_PROXY=PROXY_URL) is None
    assert select_proxy(url, HTTP_PROXY="socks5://proxy.example.com") is None
    assert select_proxy(url, HTTP_PROXY="localhost:3128") == "localhost:3128"


def test_proxy_variable_is_per_scheme_and_lowercase_takes_precedence():
    assert select_proxy("https://example.com", HTTP_PROXY=PROXY_URL) is None
    assert select_proxy("http://example.com", HTTPS_PROXY=PROXY_URL) is None
    proxy = select_proxy("https://example.com", HTTPS_PROXY=PROXY_URL, https_proxy="other.example.com:8080/")
    assert proxy == "other.example.com:8080"


@pytest.mark.parametrize("variable", ["ALL_PROXY", "all_proxy"])
def test_all_proxy_is_fallback_for_scheme_variable(variable):
    env = {variable: "other.example.com:8080", "HTTP_PROXY": PROXY_URL}
    assert select_proxy("https://example.com", **env) == "other.example.com:8080"
    assert select_proxy("http://example.com", **env) == "proxy.example.com:3128"
    assert select_proxy("https://example.com", **env, NO_PROXY="example.com") is None


def test_socks_all_proxy_is_rejected_except_for_loopback():
    env = {"ALL_PROXY": "socks5://proxy.example.com:1080"}
    assert select_proxy("http://localhost:3000", **env) is None
    with pytest.raises(library.ConfigError, match=r"ALL_PROXY.*socks5://") as error_info:
        select_proxy("https://example.com", **env)
    assert error_info.value.kind == "proxy_error"


def test_loopback_detection_parses_host():
    loopback_hosts = [
        *("127.0.0.1", "127.8.9.1", "[::1]", "[0:0:0:0:0:0:0:1]", "[::ffff:127.0.0.1]"),
        *("LocalHost", "a.localhost"),
    ]
    remote_hosts = [
        "127.999.0.1",
        "127.0.0.1.example.com",
        "localhost.example.com",
        "128.0.0.1",
        "127.0.0.1@example.com",
    ]
    matched_hosts = [host for host in loopback_hosts + remote_hosts if library.is_loopback(f"http://{host}:80/")]
    assert matched_hosts == loopback_hosts


@pytest.mark.parametrize("password", ["p%40ss%2Fword", "p@ss/word"])
def test_connect_request_has_proxy_credentials_only(cli_without_daemon, password):
    with Site() as proxy, PublicServer() as server:
        proxy.default_route = 403, ""
        env = {"HTTPS_PROXY": f"http://me:{password}@127.0.0.1:{proxy.port}"}
        url = server.url.replace("http", "https")
        result = cli_without_daemon(
            "list-tools", url, "-H", "X-Api-Key: abcd", env=env, exit_code=3, kind="proxy_error"
        )
    (request,) = proxy.requests
    assert request.method == "CONNECT"
    assert request.target == server.address
    assert request.headers["Proxy-Authorization"] == "Basic bWU6cEBzcy93b3Jk"
    assert "abcd" not in str(request)
    assert "403" in result.message
    assert "NO_PROXY" in result.hint


def test_unusable_proxy_is_reported_and_not_bypassed(cli):
    with Site() as proxy, PublicServer() as server:
        cli.configure(work={"url": server.url})
        proxy.default_route = 407, ""
        closed_address = f"127.0.0.1:{find_free_port()}"
        for proxy_url, exit_code, expected_values in (
            (closed_address, 3, [f"proxy {closed_address}"]),
            (proxy.origin, 3, [proxy.address, "HTTP 407"]),
            (f"socks5://{proxy.address}", 2, ["HTTP_PROXY", "socks5://"]),
        ):
            result = cli("call", "work", "echo", env={"HTTP_PROXY": proxy_url}, exit_code=exit_code, kind="proxy_error")
            for value in expected_values:
                assert value in result.message
        assert server.requests == []
        cli("call", "work", "echo")
