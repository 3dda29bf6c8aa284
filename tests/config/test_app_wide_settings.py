"""App-wide settings of another app that apply to its server entries."""

import pytest
from config.config_loader import ConfigLoader

from mcpc import ConfigError


def test_zed_context_server_timeout_is_default_for_entries(tmp_path):
    loader = ConfigLoader(tmp_path)
    servers = {"default": {"command": "server"}, "override": {"command": "server", "timeout": 7}}
    loader.write("~/.config/zed/settings.json", {"context_servers": servers, "context_server_timeout": 45})
    config = loader.load_config(app="zed")
    assert config.get_spec("default").policy.timeout == 45
    assert config.get_spec("override").policy.timeout == 7


@pytest.mark.parametrize("pattern", ["/^npx$/", ["uvx", "np*"]], ids=str)
def test_amp_reject_rule_matches_regex_or_list(tmp_path, pattern):
    loader = ConfigLoader(tmp_path)
    settings = {
        "amp.mcpServers": {"denied": {"command": "npx"}, "other": {"command": "pnpx"}},
        "amp.mcpPermissions": [{"matches": {"command": pattern}, "action": "reject"}],
    }
    loader.write("~/.config/amp/settings.json", settings)
    assert loader.load_config(app="amp").get_spec("other").argv == ("pnpx",)
    with pytest.raises(ConfigError, match="amp.mcpPermissions") as error_info:
        loader.load_config(app="amp").get_spec("denied")
    assert error_info.value.kind == "server_disabled"
