"""Each app's config file, unchanged and at its default path, connects to server-everything."""

import functools
import os
import re
import sys
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest
from harness import ROOT
from interop.real_servers import NODE_BIN, run_everything_server

ENV = {"PATH": f"{NODE_BIN}{os.pathsep}{os.environ['PATH']}", "WORD": "hello", "MCPC_INPUT_API_KEY": "answer"}
VSCODE_STORAGE = ".config/Code/User/globalStorage"


class App(NamedTuple):
    config_path: str  # relative to the home directory
    expected_expansion: str  # of the variable GREETING in the sample file
    features: str  # those of ALL_FEATURES that the app's format supports


ALL_FEATURES = "remote timeout filter disable"
APPS = {
    "claude-desktop": App(".config/Claude/claude_desktop_config.json", "${WORD} $WORD", ""),
    "claude-code": App(".claude.json", "hello $WORD", ALL_FEATURES),
    "cursor": App(".cursor/mcp.json", "hello $WORD/work", "remote"),
    "vscode": App(".config/Code/User/mcp.json", "hello answer", "remote"),
    "gemini": App(".gemini/settings.json", "hello hello", ALL_FEATURES),
    "codex": App(".codex/config.toml", "${WORD} $WORD", ALL_FEATURES),
    "opencode": App(".config/opencode/opencode.json", "hello $WORD", ALL_FEATURES),
    "zed": App(".config/zed/settings.json", "${WORD} $WORD", "remote timeout disable"),
    "windsurf": App(".config/devin/mcp_config.json", "hello", "remote filter disable"),
    "cline": App(".cline/data/settings/cline_mcp_settings.json", "hello $WORD", "remote timeout disable"),
    "roo": App(f"{VSCODE_STORAGE}/rooveterinaryinc.roo-cline/settings/mcp_settings.json", "hello $WORD", ALL_FEATURES),
    "mcporter": App(".mcporter/mcporter.json", "hello", "remote filter"),
    "copilot": App(".copilot/mcp-config.json", "hello hello", "remote timeout filter"),
    "kiro": App(".kiro/settings/mcp.json", "hello $WORD", ALL_FEATURES),
    "amp": App(".config/amp/settings.json", "hello $WORD", "remote filter disable"),
    "antigravity": App(".gemini/config/mcp_config.json", "${WORD} $WORD", ALL_FEATURES),
}


@pytest.fixture(scope="module")
def port():
    with run_everything_server("streamableHttp") as url:
        yield urlsplit(url).port


@pytest.mark.parametrize("app_name", APPS)
def test_app_config_keeps_its_semantics_with_a_real_server(cli_with_daemon, port, app_name):
    cli = functools.partial(cli_with_daemon, env=ENV)
    app = APPS[app_name]
    [sample_path] = (ROOT / "tests" / "dialects").glob(f"{app_name}.*")
    config_text = sample_path.read_text().replace(":3001", f":{port}").replace("/PROJECT", str(cli_with_daemon.cwd))
    config_path = cli_with_daemon.home / app.config_path
    config_path.parent.mkdir(parents=True, exist_ok=True)
    config_path.write_text(config_text)
    if app_name == "claude-code":  # its deny rules are in a separate file
        settings_path = cli_with_daemon.home / ".claude" / "settings.json"
        settings_path.parent.mkdir()
        settings_path.write_text('{"permissions": {"deny": ["mcp__local__get-sum"]}}')
    if app_name == "codex" and sys.version_info < (3, 11):
        assert "Python 3.11" in cli("--config", config_path, exit_code=2, kind="unsupported_feature").message
        return

    assert cli("--config", config_path, "call", "local", "get-env").parse_json()["GREETING"] == app.expected_expansion
    cli("import", app_name)
    assert cli("call", "local", "get-env").parse_json()["GREETING"] == app.expected_expansion
    expected_error = {"exit_code": 2, "kind": "tool_denied"} if "filter" in app.features else {}
    cli("call", "local", "get-sum", "a=1", "b=2", **expected_error)
    servers = cli("list-servers", "--all", "--json").parse_json()
    is_disabled_by_name = {server["name"]: server["state"] == "disabled" for server in servers}
    assert is_disabled_by_name.pop("off", False) == ("disable" in app.features)
    enabled_names = ["local", "remote"] if "remote" in app.features else ["local"]
    assert is_disabled_by_name == dict.fromkeys(enabled_names, False)
    if "remote" in app.features:
        assert cli("call", "remote", "echo", "message=hi", "-t", "60").stdout == "Echo: hi\n"
    if "timeout" in app.features:
        arguments = ["call", "remote", "trigger-long-running-operation", "duration=100", "steps=1"]
        assert re.search(r"\b1 s\b", cli(*arguments, exit_code=5, kind="timeout").message)
