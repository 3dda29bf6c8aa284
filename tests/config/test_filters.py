"""`allowTools` and `denyTools` apply to every command that lists or calls a tool."""

import json

import pytest

from mcpc import Client, UsageError

TOOL_NAMES = ["read_file", "read_secret", "write_file", "item[1]"]
FILTERS = {"allowTools": ["read_*"], "denyTools": ["*_secret"]}


@pytest.fixture
def filtered_server(cli, recorder):
    recorder.set_tools(dict.fromkeys(TOOL_NAMES, {}))
    cli.configure(s={**recorder.entry, **FILTERS})
    return recorder


def list_called_tools(recorder):
    return [call["name"] for call in recorder.list_calls()]


def list_error_kinds(json_lines):
    """Return the error kind of each line of `json_lines`, or None for a line without an error."""
    return [json.loads(line).get("error", {}).get("kind") for line in json_lines.splitlines()]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"denyTools": ["read_*"]}, ["write_file", "item[1]"]),
        ({"allowTools": ["*_fil?", "item[1]"]}, ["read_file", "write_file", "item[1]"]),
        ({"allowTools": ["read_file"], "denyTools": ["read_file"]}, []),
        ({"allowTools": ["read", "READ_FILE"]}, []),
        ({"allowTools": []}, []),
        ({"denyTools": []}, TOOL_NAMES),
    ],
)
def test_globs_match_complete_names_and_deny_overrides_allow(cli_without_daemon, recorder, filters, expected):
    recorder.set_tools(dict.fromkeys(TOOL_NAMES, {}))
    cli_without_daemon.configure(s={**recorder.entry, **filters})
    assert [tool["name"] for tool in cli_without_daemon("list-tools", "s", "--json").parse_json()] == expected


def test_deny_overrides_allow_in_every_command(cli, recorder):
    recorder.set_tools(dict.fromkeys(("echo", "read_file", "write_file"), {"type": "object"}))
    cli.configure(s={**recorder.entry, "allowTools": ["*_file"], "denyTools": ["write*"]})
    assert [tool["name"] for tool in cli("--json").parse_json()["servers"]["s"]] == ["read_file"]
    assert [tool["name"] for tool in cli("request", "s", "tools/list").parse_json()["tools"]] == ["read_file"]
    for tool_name in ("write_file", "echo"):
        cli("call", "s", tool_name, exit_code=2, kind="tool_denied")
        cli("s", tool_name, "--no-check", exit_code=2, kind="tool_denied")
        params = json.dumps({"name": tool_name, "arguments": {}})
        cli("request", "s", "tools/call", params, exit_code=2, kind="tool_denied")
        batch_result = cli("batch", input=json.dumps({"server": "s", "tool": tool_name}), exit_code=1)
        assert list_error_kinds(batch_result.stdout) == ["tool_denied"]
        cli("connect", "s", input=tool_name, exit_code=2, kind="tool_denied")
    cli("call", "s", "read_file")
    assert list_called_tools(recorder) == ["read_file"]


def test_malformed_filter_is_config_error(cli_without_daemon, recorder):
    cli_without_daemon.configure(s={**recorder.entry, "denyTools": {"echo": True}})
    assert "denyTools" in cli_without_daemon("call", "s", "echo", exit_code=2, kind="invalid_config").message
    assert recorder.list_received() == []


def test_listings_omit_filtered_tools(cli, filtered_server):
    listing_commands = [[], ["s"], ["list-tools"], ["search", "read write secret"], ["request", "s", "tools/list"]]
    for arguments in [*listing_commands, ["_complete", "mcpc call s "]]:
        stdout = cli(*arguments).stdout
        assert [name for name in TOOL_NAMES if name in stdout] == ["read_file"], arguments
    result = cli("call", "s", "read_secrets", exit_code=2, kind="unknown_tool")
    assert "read_secret" not in result.stderr.replace("read_secrets", "")


def test_commands_reject_filtered_tool(cli, filtered_server):
    for tool_name, arguments in (
        ("read_secret", ["call", "s", "read_secret"]),
        ("write_file", ["s", "write_file"]),
        ("read_secret", ["call", "s", "read_secret", "--no-check"]),
        ("unlisted", ["call", "s", "unlisted", "--no-check"]),
        ("read_secret", ["info", "s", "read_secret"]),
        ("read_secret", ["request", "s", "tools/call", "name=read_secret"]),
        ("write_file", ["request", "s", "tools/call", '{"name": "write_file", "task": {}}', "--no-check"]),
    ):
        result = cli(*arguments, exit_code=2, kind="tool_denied")
        assert f"'{tool_name}'" in result.message, arguments
        assert "allowTools or denyTools" in result.message, arguments
    cli("request", "s", "tools/call", '{"name": ["read_secret"]}', exit_code=2, kind="invalid_arguments")
    cli("request", "s", "tools/call", "name=read_file")
    assert list_called_tools(filtered_server) == ["read_file"]


def test_batch_and_interactive_prompt_apply_filters(cli, filtered_server):
    batch_input = "".join(json.dumps({"server": "s", "tool": name}) + "\n" for name in TOOL_NAMES)
    batch_result = cli("batch", "--no-check", input=batch_input, exit_code=1)
    assert list_error_kinds(batch_result.stdout) == [None, "tool_denied", "tool_denied", "tool_denied"]
    prompt_result = cli("connect", "--json", "s", input="read_secret\nwrite_file\nread_file\n", exit_code=None)
    assert list_error_kinds(prompt_result.stderr) == ["tool_denied"] * 2
    assert list_called_tools(filtered_server) == ["read_file"] * 2


def test_non_string_tool_name_is_rejected_with_denylist_only(cli_without_daemon, recorder):
    cli_without_daemon.configure(s={**recorder.entry, "denyTools": ["echo"]})
    params = '{"name": ["echo"], "task": {}}'
    result = cli_without_daemon("request", "s", "tools/call", params, exit_code=2, kind="invalid_arguments")
    assert "'name'" in result.message
    assert recorder.list_calls() == []


@pytest.mark.parametrize("lifetime_fields", [{}, {"persistent": True}], ids=["hybrid", "persistent"])
def test_new_filter_applies_to_running_server_and_cached_tools(cli_with_daemon, recorder, lifetime_fields):
    cli_with_daemon.configure(s={**recorder.entry, **lifetime_fields})
    batch_process = cli_with_daemon.start("batch")
    request_line = b'{"server": "s", "tool": "echo"}\n'
    batch_process.stdin.write(request_line)
    batch_process.stdin.flush()
    assert b'"result"' in batch_process.stdout.readline()
    assert "echo" in cli_with_daemon().stdout
    cli_with_daemon.configure(s={**recorder.entry, **lifetime_fields, "denyTools": ["echo"]})
    assert "echo" not in cli_with_daemon().stdout
    cli_with_daemon("call", "s", "echo", exit_code=2, kind="tool_denied")
    batch_stdout, _ = batch_process.communicate(request_line, 30)
    assert list_error_kinds(batch_stdout) == ["tool_denied"]
    assert list_called_tools(recorder) == ["echo"]


def test_library_applies_filters(cli_without_daemon, cli_environment, recorder):
    recorder.set_tools(dict.fromkeys(TOOL_NAMES, {}))
    cli_without_daemon.configure(s={**recorder.entry, **FILTERS})
    with Client("s") as client:
        assert [tool["name"] for tool in client.list_tools()] == ["read_file"]
        with pytest.raises(UsageError, match="read_secret") as error_info:
            client.call_tool("read_secret", check=False)
        assert error_info.value.kind == "tool_denied"
        with pytest.raises(UsageError, match="write_file") as error_info:
            client.request("tools/call", {"name": "write_file"})
        assert error_info.value.kind == "tool_denied"
    assert recorder.list_calls() == []


def test_listings_omit_tools_not_visible_to_model(cli_without_daemon, recorder):
    visibilities = {"model_and_app": ["model", "app"], "app_only": ["app"], "invisible": [], "unspecified": None}
    recorder.set_tools(
        {
            name: {"inputSchema": {}, "_meta": {"ui": {"visibility": visibility}}}
            for name, visibility in visibilities.items()
        }
    )
    cli_without_daemon.configure(s=recorder.entry)
    for arguments in ([], ["s"], ["search", *visibilities], ["_complete", "mcpc call s "]):
        stdout = cli_without_daemon(*arguments).stdout
        assert [name for name in visibilities if name in stdout] == ["model_and_app", "unspecified"], arguments
