"""Deny rules apply to every command that calls a tool, and a misplaced or ineffective rule is reported."""

import json

import pytest
from config.config_helpers import write_file
from config.config_loader import ConfigLoader

from mcpc import Client, ConfigError, UsageError

SCHEMA = {"type": "object", "properties": {"item": {}}}
DENIED_CALL = {"name": "add", "arguments": {"item": "acme1"}}
ENTRY = {"command": "server"}


def import_claude_code(cli, recorder, **permissions):
    recorder.set_tools({"add": SCHEMA, "remove": SCHEMA})
    loader = ConfigLoader(cli.home.parent)
    loader.write("~/.claude.json", {"mcpServers": {"s": recorder.entry}})
    loader.write("~/.claude/settings.json", {"permissions": permissions})
    loader.write(str(cli.config), {"imports": ["claude-code"]})


def list_received_items(recorder):
    return [call["arguments"].get("item") for call in recorder.list_calls()]


def test_parameter_rule_applies_to_every_command(cli, recorder):
    import_claude_code(cli, recorder, deny=["mcp__s__add(item:acme*)"])
    (cli.cwd / "value.txt").write_text("acme1")
    cli("call", "s", "add", "item=first")
    cli("call", "s", "add", "item=acme1", exit_code=2, kind="tool_denied")
    cli("s", "add", 'item:=["safe", "ACME1"]', exit_code=2, kind="tool_denied")
    cli("call", "s", "add", "item@=value.txt", exit_code=2, kind="tool_denied")
    cli("call", "s", "add", "ITEM=acme1", "--no-check", exit_code=2, kind="tool_denied")
    cli("call", "s", "add", "-", input='{"item": "acme1"}', exit_code=2, kind="tool_denied")
    cli("request", "s", "tools/call", json.dumps(DENIED_CALL), exit_code=2, kind="tool_denied")
    cli(
        "request",
        "s",
        "tools/call",
        json.dumps({**DENIED_CALL, "task": {}}),
        "--no-check",
        exit_code=2,
        kind="tool_denied",
    )
    cli("connect", "s", input="add item=acme1\n", exit_code=2, kind="tool_denied")
    requests = [{"server": "s", "tool": "add", "arguments": {"item": item}} for item in ("acme1", "last")]
    result = cli("batch", input="".join(json.dumps(request) + "\n" for request in requests), exit_code=1)
    assert json.loads(result.stdout.splitlines()[0])["error"]["kind"] == "tool_denied"
    assert list_received_items(recorder) == ["first", "last"]


def test_parameter_rule_applies_to_library(cli_without_daemon, cli_environment, recorder):
    import_claude_code(cli_without_daemon, recorder, deny=["mcp__s__add(item:acme*)"])
    with Client("s") as client:
        with pytest.raises(UsageError) as error_info:
            client.call_tool("add", {"item": "acme1"})
        assert error_info.value.kind == "tool_denied"
        with pytest.raises(UsageError) as error_info:
            client.call_tool("add", {"item": ("safe", "acme1")}, check=False)
        assert error_info.value.kind == "tool_denied"
        with pytest.raises(UsageError) as error_info:
            client.request("tools/call", DENIED_CALL)
        assert error_info.value.kind == "tool_denied"
        client.call_tool("add", {"item": "safe"})
    assert list_received_items(recorder) == ["safe"]


def test_ask_rule_denies_restricted_caller_of_shared_instance(cli_with_daemon, recorder):
    import_claude_code(cli_with_daemon, recorder, ask=["mcp__s__remove", "mcp__s__add(item:acme*)"])
    cli_with_daemon("call", "s", "remove", "item=unrestricted")
    cli_with_daemon("--restricted", "call", "s", "remove", "item=denied", exit_code=2, kind="tool_denied")
    cli_with_daemon(
        "--restricted", "request", "s", "tools/call", json.dumps(DENIED_CALL), exit_code=2, kind="tool_denied"
    )
    cli_with_daemon("--restricted", "call", "s", "add", "item=safe")
    listed_tools = cli_with_daemon("--restricted", "list-tools", "s", "--json").parse_json()
    assert [tool["name"] for tool in listed_tools] == ["add"]
    assert list_received_items(recorder) == ["unrestricted", "safe"]


def test_rejected_server_is_not_started_and_can_be_redefined(cli_without_daemon, recorder):
    loader = ConfigLoader(cli_without_daemon.home.parent)
    loader.write("~/.config/Code/User/mcp.json", {"servers": {"s": {**recorder.entry, "sandboxEnabled": True}}})
    loader.write(str(cli_without_daemon.config), {"imports": ["vscode"]})
    assert "sandboxEnabled" in cli_without_daemon("call", "s", "echo", exit_code=2, kind="unsupported_rule").message
    assert "sandboxEnabled" in cli_without_daemon(exit_code=2).stderr
    assert recorder.list_pids() == []
    loader.write(str(cli_without_daemon.config), {"imports": ["vscode"], "mcpServers": {"s": recorder.entry}})
    cli_without_daemon("call", "s", "echo", "{}")


def test_doctor_reports_deny_pattern_without_match(cli_without_daemon, recorder):
    cli_without_daemon.configure(
        typo={**recorder.entry, "denyTools": ["ehco*"]}, valid={**recorder.entry, "denyTools": ["ec*"]}
    )
    reports = cli_without_daemon("doctor", "--json", exit_code=1).parse_json()["servers"]
    problems = {report["name"]: report["problems"] for report in reports}
    assert problems["valid"] == []
    assert len(problems["typo"]) == 1
    assert "ehco*" in problems["typo"][0]


def test_top_level_deny_list_prevents_call(cli_without_daemon, recorder):
    write_file(cli_without_daemon.config, {"denyTools": ["echo"], "mcpServers": {"s": recorder.entry}})
    assert "denyTools" in cli_without_daemon("call", "s", "echo", exit_code=2, kind="invalid_config").message
    assert recorder.list_pids() == []


@pytest.mark.parametrize(
    "document",
    [
        {"deny_tools": "write"},
        {"excludeTools": ["write"]},
        {"allowTools": ["read"]},
        {"allowTools": []},
        {"denyTool": ["write"]},
        {"denyTools": {"s": ["write"]}},
        {"permissions": {"deny": ["mcp__s__write"]}},
        {"defaults": {"denyTools": ["write"]}},
        {"mcpServers": {"s": ENTRY, "denyTools": ["write"]}},
        {"mcpServers": {"s": {**ENTRY, "session": {"denyTools": ["write"]}}}},
        {"mcpServers": {"s": {**ENTRY, "tools": {"deny": ["write"]}}}},
        {"mcpServers": {"s": {**ENTRY, "settings": {"denyTools": ["write"]}}}},
        {"mcpServers": {"s": {**ENTRY, "deny": ["write"]}}},
    ],
    ids=str,
)
def test_misplaced_filter_is_config_error(tmp_path, document):
    loader = ConfigLoader(tmp_path)
    loader.write("~/.config/mcpc/mcp_servers.json", {"mcpServers": {"s": ENTRY}, **document})
    with pytest.raises(ConfigError) as error_info:
        loader.load_config().get_spec("s")
    assert error_info.value.kind == "invalid_config"


@pytest.mark.parametrize(
    "document",
    [
        {"denyTools": []},
        {"$schema": "schema.json", "// denyTools": "comment"},
        {"mcpServers": {"s": ENTRY, "tools": {**ENTRY, "denyTools": ["write"]}}},
        {"mcpServers": {"s": ENTRY, "imported": {"enabled": False, "denyTools": ["write"]}}},
        {"mcpServers": {"s": {**ENTRY, "env": {"DISABLED_TOOLS": "write"}}}},
    ],
    ids=str,
)
def test_key_that_resembles_misplaced_filter_is_accepted(tmp_path, document):
    loader = ConfigLoader(tmp_path)
    loader.write("~/.config/mcpc/mcp_servers.json", {"mcpServers": {"s": ENTRY}, **document})
    assert loader.load_config().get_spec("s").argv == ("server",)
