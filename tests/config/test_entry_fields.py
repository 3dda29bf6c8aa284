"""How the fields of a server entry are interpreted, validated and listed."""

import shlex

import pytest
from config.config_helpers import (
    MINIMAL_ENTRY,
    get_process_info,
    get_server_column,
    get_server_states,
    write_file,
    write_servers,
)
from config.config_loader import ConfigLoader

from mcpc import ConfigError


def test_server_cwd_defaults_to_project_root(cli, recorder):
    for name in (".git", "subdirectory", "data"):
        (cli.cwd / name).mkdir()
    cli.configure(user=recorder.entry, home={**recorder.entry, "cwd": "~"}, dot={**recorder.entry, "cwd": "."})
    write_servers(cli.cwd / "mcp_servers.json", project=recorder.entry, data={**recorder.entry, "cwd": "data"})
    cli("trust")
    subdirectory = cli.cwd / "subdirectory"
    expected_directories = {
        "project": cli.cwd,
        "data": cli.cwd / "data",
        "user": cli.cwd,
        "home": cli.home,
        "dot": subdirectory,
    }
    for name, directory in expected_directories.items():
        assert get_process_info(cli, name, cwd=subdirectory)["cwd"] == str(directory)


def test_command_accepts_arguments_or_path_with_spaces(cli_without_daemon, recorder):
    command_line = shlex.join([recorder.entry["command"], *recorder.entry["args"]])
    script = write_file(cli_without_daemon.home / "Mes outils é/my server", f'#!/bin/sh\nexec {command_line} "$@"\n')
    script.chmod(0o755)
    entries = {
        "path": {"command": "~/Mes outils é/my server", "args": ["a b", "c"]},
        "command_line": {"command": f"'{script}' 'a b' c"},
        "command_line_and_args": {"command": f"'{script}' ${{WITH_SPACE}}", "args": ["c"]},
        "args_string": {"command": str(script), "args": '"a b" c'},
        "command_list": {"command": [str(script), "a b", "c"]},
    }
    cli_without_daemon.configure(**{name: {"env": recorder.entry["env"], **entry} for name, entry in entries.items()})
    for name in entries:
        assert get_process_info(cli_without_daemon, name, env={"WITH_SPACE": "a b"})["argv"] == ["a b", "c"], name


# The entry, the error kind and a substring of the message, by server name.
INVALID_ENTRIES = {
    "string": ("npx server", "invalid_config", "entry must be an object"),
    "empty": ({}, "invalid_config", "'command' or 'url'"),
    "http_without_url": ({"type": "http", "command": "server"}, "invalid_config", "no 'url'"),
    "unknown_type": ({"type": "ws", "url": "ws://127.0.0.1:1"}, "invalid_config", "stdio, http or sse, not 'ws'"),
    "ftp_url": ({"url": "ftp://127.0.0.1:1"}, "invalid_url", "http or https"),
    "multiline_header": ({"url": "127.0.0.1:1", "headers": {"X": "a\nb"}}, "invalid_header", "'X' has a line break"),
    "unknown_grant": ({"url": "127.0.0.1:1", "oauth": {"grant": "password"}}, "invalid_config", "'oauth.grant'"),
    "nested_args": ({**MINIMAL_ENTRY, "args": [["nested"]]}, "invalid_config", "'args' must be a string or a list"),
    "env_list": ({**MINIMAL_ENTRY, "env": ["A=b"]}, "invalid_config", "'env' must be an object"),
    "timeout_with_unit": ({**MINIMAL_ENTRY, "timeout": "30s"}, "invalid_config", "'timeout' must be"),
    "negative_timeout": ({**MINIMAL_ENTRY, "timeout": -1}, "invalid_config", "'timeout' must be a non-negative number"),
    "enabled_string": ({**MINIMAL_ENTRY, "enabled": "no"}, "invalid_config", "'enabled' must be true or false"),
    "unknown_lifetime": ({**MINIMAL_ENTRY, "session": {"type": "warm"}}, "invalid_config", "'session.type' must be"),
    "unknown_version": ({**MINIMAL_ENTRY, "protocolVersion": "2020"}, "invalid_config", "protocolVersion must be"),
    "deny_typo": ({**MINIMAL_ENTRY, "denyTool": ["a"]}, "invalid_config", "denyTools?"),
    "exclude_typo": ({**MINIMAL_ENTRY, "excludeTool": ["a"]}, "invalid_config", "excludeTools?"),
    "disabled_typo": ({**MINIMAL_ENTRY, "disable": True}, "invalid_config", "disabled?"),
    "unclosed_quote": ({"command": "server 'unclosed"}, "invalid_config", "unclosed quote"),
    "unescaped_backslash": ({"command": "C:\new\tool.exe"}, "invalid_config", "'command' contains a control character"),
    "missing_env_file": ({**MINIMAL_ENTRY, "envFile": "missing.env"}, "file_error", "'missing.env'"),
    "nul_character": ({**MINIMAL_ENTRY, "envFile": "a\0"}, "invalid_config", "NUL"),
    "lone_surrogate": ({**MINIMAL_ENTRY, "roots": ["\ud800"]}, "invalid_config", "surrogate"),
}


@pytest.mark.parametrize("case", INVALID_ENTRIES)
def test_invalid_entry_error_has_kind_and_server_name(tmp_path, case):
    entry, kind, substring = INVALID_ENTRIES[case]
    with pytest.raises(ConfigError) as error_info:
        ConfigLoader(tmp_path).load_spec("mcp_servers.json", entry)
    assert error_info.value.kind == kind
    assert error_info.value.message.count("server 's'") == 1
    assert substring in error_info.value.message
    if case == "unescaped_backslash":
        assert "\\\\" in error_info.value.fix


def test_invalid_entry_does_not_affect_other_entries(cli, recorder):
    cli.configure(valid=recorder.entry, **{name: entry for name, (entry, _, _) in INVALID_ENTRIES.items()})
    errors = get_server_column(cli, "error")
    overview = cli("--json").parse_json()
    for name, (_, _, substring) in INVALID_ENTRIES.items():
        assert substring in errors[name]
        assert substring in overview["meta"]["errors"][name]
    assert list(overview["servers"]) == ["valid"]
    assert cli("call", "valid", "echo").stderr == ""
    assert cli("call", "empty", "tool", exit_code=2).stderr.splitlines() == [
        "error: server 'empty': the entry has no 'command' or 'url'",
        f"hint: edit the entry in {cli.config}",
    ]


def test_transport_is_selected_by_type_then_by_url(cli_without_daemon):
    entry = {"command": "server", "url": "http://127.0.0.1:1"}
    cli_without_daemon.configure(
        detected={**entry, "args": ["${UNSET}"]},
        local={**entry, "type": "stdio", "headers": {"X": "${UNSET}"}},
        legacy={**entry, "type": "sse"},
    )
    assert get_server_column(cli_without_daemon, "transport") == {"detected": "http", "local": "stdio", "legacy": "sse"}
    assert set(get_server_states(cli_without_daemon).values()) == {"enabled"}


def test_disabled_server_is_hidden_and_not_started(cli, recorder):
    cli.configure(complete={**recorder.entry, "enabled": False}, incomplete={"enabled": False})
    assert "No server is enabled" in cli().stdout
    assert cli("list-servers", "--json").parse_json() == []
    assert get_server_states(cli) == {"complete": "disabled", "incomplete": "disabled"}
    assert "'complete'" in cli("call", "complete", "echo", exit_code=2, kind="server_disabled").message
    assert recorder.list_pids() == []


def test_list_servers_shows_state_without_starting_server(cli_with_daemon, recorder):
    cli_with_daemon.configure(s={**recorder.entry, "description": "For tests"})
    assert cli_with_daemon("list-servers").stdout.split() == ["s", "stdio", "enabled", str(cli_with_daemon.config)]
    assert cli_with_daemon("list-servers", "-v").stdout.rstrip().endswith("For tests")
    assert recorder.list_pids() == []
    cli_with_daemon("call", "s", "echo")
    assert get_server_states(cli_with_daemon) == {"s": "running"}
