"""Compatibility with the aliases and settings of the tools in docs/migrating.md."""

import json
import shlex

import pytest
from config.config_helpers import write_servers

from mcpc import Invocation, build_url_spec


def test_mcp_cli_ent_config_and_flags_work_unchanged(cli, recorder):
    recorder.set_tools({"echo": {"type": "object"}, "weather": {"type": "object"}})
    entry = {**recorder.entry, "type": "", "protocolVersion": "", "timeout": 30, "persistent": False, "session": {}}
    entry["args"] = [*entry["args"], "${KEY}", "${ENT_KEY}"]
    write_servers(cli.home / ".config/mcp-cli-ent/mcp_servers.json", s=entry)
    cli.env["ENT_KEY"] = "key"
    assert cli("call-tool", "s", "echo", '{"whoami": true}', "--timeout", "60").parse_json()["argv"] == ["key", "key"]
    for arguments in (["--clear-cache"], ["list-tools"], ["list-tools", "s", "--verbose"]):
        stdout = cli(*arguments, "--search", "weather", "--human").stdout
        assert "weather" in stdout
        assert "echo" not in stdout
    assert cli("session", "list", "--human").stdout == "No sessions.\n"


def test_zero_timeout_waits_and_output_flag_saves_content(cli_without_daemon, recorder):
    recorder.set_tools({"echo": {"type": "object"}})
    cli_without_daemon.configure(s={**recorder.entry, "timeout": 0.1})
    # The server's delay of 0.3 s outlasts the entry's timeout.
    cli_without_daemon("s", "echo", '{"sleep": 0.3}', "-t", "0", "-o", "out.json")
    assert json.loads((cli_without_daemon.cwd / "out.json").read_text()) == [{"type": "text", "text": '{"sleep": 0.3}'}]
    result = cli_without_daemon("s", "echo", "-o", "missing/out.json", exit_code=2, kind="file_error")
    assert "missing/out.json" in result.message
    assert len(recorder.list_calls()) == 1


def test_scan_with_hosts_file_rejects_non_url_argument(cli_without_daemon):
    (cli_without_daemon.cwd / "hosts").write_text("")
    assert "'a tool'" in cli_without_daemon("-f", "hosts", "a tool", exit_code=2, kind="invalid_url").message


@pytest.mark.parametrize(("scheme", "expected_scheme"), [("sse", "http"), ("sse+http", "http"), ("sse+https", "https")])
def test_sse_scheme_selects_sse_transport(scheme, expected_scheme):
    spec = build_url_spec(f"{scheme}://localhost:1/events", Invocation([], "/", {}, client_io=None))
    assert spec.url == f"{expected_scheme}://localhost:1/events"
    assert spec.transports == ("sse",)


def test_brackets_preserve_dots_in_argument_key(cli_without_daemon, recorder):
    recorder.set_tools({"echo": {"type": "object"}})
    command = shlex.join([recorder.entry["command"], *recorder.entry["args"]])
    result = cli_without_daemon("run", command, "echo", "[a.b]=x", "c.d=y", "--text", env=recorder.entry["env"])
    assert result.parse_json() == {"a.b": "x", "c": {"d": "y"}}
