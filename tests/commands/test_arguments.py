"""The arguments that the server receives for a command line. A rejected call is never sent."""

import json
import os
import shlex
import socket
import subprocess

import pytest
from harness import Recorder, build_timers_env, wait_until
from terminal import Terminal

LONG_STDIN_TIMEOUT_ENV = build_timers_env(stdin=600)
SHORT_STDIN_TIMEOUT_ENV = build_timers_env(stdin=0.2)
STRING_SCHEMA = {"type": "string"}
INTEGER_SCHEMA = {"type": "integer"}
EDIT_SCHEMA = {
    "type": "object",
    "properties": {
        "path": STRING_SCHEMA,
        "dryRun": {"type": "boolean"},
        "mode": {"enum": ["add", "trim"]},
        "n": INTEGER_SCHEMA,
    },
    "required": ["path"],
}
EDIT_SIGNATURE = "edit(path, dryRun?:bool, mode?:add|trim, n?:int)"
MIXED_PROPERTIES = {
    "tags": {"type": "array", "items": STRING_SCHEMA},
    "opts": {"type": "object", "properties": {"deep": INTEGER_SCHEMA}},
    "a.b": INTEGER_SCHEMA,
}
TOOLS = {
    "edit": EDIT_SCHEMA,
    "mixed": {"type": "object", "properties": MIXED_PROPERTIES},
    "strings": {"type": "object", "additionalProperties": STRING_SCHEMA},
    "no_parameters": {"type": "object", "properties": {}},
    "move_file": {"type": "object"},
}
READ_ONLY_TOOL = {"inputSchema": TOOLS["mixed"], "annotations": {"readOnlyHint": True}}


@pytest.fixture
def server(cli, tmp_path):
    recorder = Recorder(tmp_path / "s", TOOLS)
    cli.configure(s=recorder.entry)
    return recorder


def list_sent_arguments(server):
    return [call["arguments"] for call in server.list_calls()]


def read_json_error(process):
    return json.loads(process.stderr.read())["error"]


def test_all_argument_forms_send_same_arguments(cli, server):
    cli("call", "s", "edit", '{"path": "a b", "n": 1}')
    cli("call-tool", "s", "edit", "{path: 'a b', /* one */ n: +1,}")
    cli("s", "edit", "path=a b", "n=1")
    cli("call", "s", "edit", "-", input="// a comment\n{path: 'a b', n: 1}\n")
    cli("call", "s", "edit", "-", input="path='a b'\r\nn=1\r\n")
    assert list_sent_arguments(server) == [{"path": "a b", "n": 1}] * 5


def test_strings_are_sent_verbatim(cli, server):
    string_values = [
        "007",
        "1.10",
        "true",
        "null",
        '{"a":1}',
        "[1]",
        "@name",
        "",
        "a=b=c",
        " x\r\n",
        "-v",
        "~/$HOME",
        "é😀\\n",
    ]
    cli("call", "s", "strings", *(f"k{index}={text}" for index, text in enumerate(string_values)))
    assert list(list_sent_arguments(server)[0].values()) == string_values


def test_large_integer_is_exact_in_request_and_result(cli, server):
    large_integer = 2**70 + 1
    assert str(large_integer) in cli("call", "s", "edit", "path=a", f"n={large_integer}").stdout
    cli("call", "s", "edit", f"{{path: 'a', n: {large_integer}}}")
    assert [arguments["n"] for arguments in list_sent_arguments(server)] == [large_integer] * 2


def test_repeated_keys_build_arrays_and_dotted_keys_build_objects(cli, server):
    cli("call", "s", "mixed", "tags=1", "opts.deep=2", "tags=b", "a.b=3")
    cli("call", "s", "mixed", "tags=['1', 'b']", "opts={deep: 2}", "a.b=3")
    assert list_sent_arguments(server) == [{"tags": ["1", "b"], "opts": {"deep": 2}, "a.b": 3}] * 2


def test_raw_value_is_parsed_as_json_regardless_of_schema(cli, server):
    cli("call", "s", "no_parameters", "a:=5", "b:=[null]", 'c:="x"', "d=5")
    result = cli("call", "s", "edit", "path:=5", exit_code=2, kind="invalid_arguments")
    assert "'path' must be str, not 5" in result.message
    assert list_sent_arguments(server) == [{"a": 5, "b": [None], "c": "x", "d": "5"}]


def test_value_is_read_from_file(cli, server):
    (cli.cwd / "a=b.txt").write_bytes("{é}\r\n\n".encode())
    (cli.home / "n").write_text("12\n")
    cli("call", "s", "edit", "path@=a=b.txt", "n@=~/n")
    cli("call", "s", "edit", "path@=/dev/stdin", input="piped")
    assert list_sent_arguments(server) == [{"path": "{é}\r\n\n", "n": 12}, {"path": "piped"}]


def test_invalid_call_prints_signature_and_is_not_sent(cli, server):
    reasons_by_arguments = {
        ("path=a", "dryrun=true"): "unknown key 'dryrun' (did you mean dryRun?)",
        ('{"path": "a", "dryrun": true}',): "unknown key 'dryrun' (did you mean dryRun?)",
        ("n=1",): "missing required key 'path'",
        ("path=a", "dryRun=maybe"): "'dryRun' must be bool, not \"maybe\"",
        ("path=a", "mode=delete"): "'mode' must be add|trim, not \"delete\"",
        ("path=a", "path=b"): '\'path\' must be str, not ["a","b"]',
    }
    for arguments, reason in reasons_by_arguments.items():
        result = cli("call", "s", "edit", *arguments, exit_code=2)
        assert result.stdout == ""
        assert result.stderr == f"error: tool 'edit': {reason}\nhint: usage: {EDIT_SIGNATURE}\n"
    cli("call", "s", "edit", "path=a", "dryRun=true")
    assert list_sent_arguments(server) == [{"path": "a", "dryRun": True}]


@pytest.mark.parametrize(
    "arguments, kind, expected_text",
    [
        (["{path: 'a'}", "n=1"], "invalid_arguments", "JSON and 1 more"),
        (["{path: a}"], "invalid_json", "arguments:1:8: expected a value"),
        (['{"path": "a", "path": "b"}'], "invalid_json", "duplicate key 'path'"),
        (["/**/ [1]"], "invalid_arguments", "object, not array"),
        (["path=first", "second"], "invalid_arguments", "'second'"),
        (["--path", "a"], "unknown_flag", "path=VALUE"),
        (["path@=absent"], "file_error", "'absent'"),
        (["path@=binary"], "invalid_encoding", "binary:1"),
        (["path=\udcff"], "invalid_encoding", "argument"),
    ],
    ids=ascii,
)
def test_malformed_arguments_start_no_server(cli_without_daemon, recorder, arguments, kind, expected_text):
    cli_without_daemon.configure(s=recorder.entry)
    (cli_without_daemon.cwd / "binary").write_bytes(b"\x89PNG\xff")
    result = cli_without_daemon("call", "s", "echo", *arguments, exit_code=2, kind=kind)
    assert expected_text in f"{result.message}\n{result.hint}"
    assert recorder.list_received() == []


def test_malformed_value_prints_signature(cli, server):
    result = cli("call", "s", "mixed", "tags=[a,b]", exit_code=2, kind="invalid_json")
    assert "mixed(tags?:[str]" in result.hint
    assert list_sent_arguments(server) == []


def test_misspelled_tool_gets_suggestion_and_is_not_called(cli, server):
    for name in ("remove_file", "Move_File", "move-file"):
        assert "did you mean move_file?" in cli("call", "s", name, exit_code=2, kind="unknown_tool").message
    assert list_sent_arguments(server) == []


def test_no_check_skips_validation(cli, server):
    cli("call", "s", "edit", "n=x", "dryRun=true", "dryrun=true", "--no-check")
    cli("call", "s", "unlisted", "a=1", "--no-check")
    assert list_sent_arguments(server) == [{"n": "x", "dryRun": True, "dryrun": "true"}, {"a": "1"}]


def test_schema_is_refreshed_before_call_is_rejected(cli, server):
    cli("call", "s", "edit", "path=a")
    server.set_tools({"edit": {"properties": {"lines": INTEGER_SCHEMA}, "required": ["lines"]}})
    cli("call", "s", "edit", "-", input="lines=2")
    server.set_tools({"added": {}})
    cli("call", "s", "added")
    assert list_sent_arguments(server) == [{"path": "a"}, {"lines": 2}, {}]


def test_stdin_is_read_when_parameter_is_required(cli, server):
    cli("call", "s", "edit", input='{"path": "a"}')
    cli("s", "edit", input="path=b")
    result = cli("call", "s", "edit", input="", exit_code=2, kind="invalid_arguments")
    assert "missing required key 'path'" in result.message
    result = cli("call", "s", "edit", input="path='c", exit_code=2, kind="invalid_usage")
    assert "unclosed quote" in result.message
    assert list_sent_arguments(server) == [{"path": "a"}, {"path": "b"}]


def test_open_stdin_without_data_times_out(cli, server):
    process = cli.start("--json", "call", "s", "edit", env=SHORT_STDIN_TIMEOUT_ENV)
    assert process.wait(30) == 2
    error = read_json_error(process)
    assert error["kind"] == "ambiguous_stdin"
    assert "pass - " in error["fix"]
    assert "{}" in error["fix"]
    assert list_sent_arguments(server) == []


def test_stdin_timeout_sends_empty_arguments_only_to_read_only_tool(cli, server):
    server.set_tools({**TOOLS, "inspect": READ_ONLY_TOOL})
    process = cli.start("--json", "call", "s", "mixed", env=SHORT_STDIN_TIMEOUT_ENV)
    assert process.wait(30) == 2
    error = read_json_error(process)
    assert error["kind"] == "ambiguous_stdin"
    assert "no data" in error["message"]

    process = cli.start("call", "s", "inspect", env=SHORT_STDIN_TIMEOUT_ENV)
    assert process.wait(30) == 0
    stderr = process.stderr.read().decode()
    assert stderr.startswith("warning: ")
    assert "'inspect' gets no arguments" in stderr
    assert server.list_calls()[0]["name"] == "inspect"
    assert list_sent_arguments(server) == [{}]


def test_stdin_timeout_fails_run_even_for_read_only_tool(cli_without_daemon, recorder):
    recorder.set_tools({"inspect": READ_ONLY_TOOL})
    command = shlex.join([recorder.entry["command"], *recorder.entry["args"]])
    env = {**recorder.entry["env"], **SHORT_STDIN_TIMEOUT_ENV}
    process = cli_without_daemon.start("--json", "run", command, "inspect", env=env)
    assert process.wait(30) == 2
    error = read_json_error(process)
    assert error["kind"] == "ambiguous_stdin"
    assert "no data" in error["message"]
    assert recorder.list_calls() == []


@pytest.mark.parametrize("arguments, exit_code", [(["edit"], 0), (["move_file", "-"], 0), (["mixed"], 2)])
def test_delayed_stdin_arguments_are_used_or_rejected(cli, server, arguments, exit_code):
    process = cli.start("call", "s", *arguments, env=LONG_STDIN_TIMEOUT_ENV)
    wait_until(lambda: "-" in arguments or server.list_received("tools/list"))
    state_command = ["ps", "-o", "stat=", "-p", str(process.pid)]
    wait_until(lambda: subprocess.check_output(state_command).strip().startswith(b"S"))
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.3)  # outlasts CANCEL_POLL_INTERVAL, the interval at which mcpc polls stdin
    assert list_sent_arguments(server) == []
    process.communicate(b"path=late", timeout=30)
    assert process.returncode == exit_code
    assert list_sent_arguments(server) == ([] if exit_code else [{"path": "late"}])


def test_stdin_is_not_awaited_on_devnull_eof_socket_or_terminal(cli, server):
    assert cli("call", "s", "mixed", env=LONG_STDIN_TIMEOUT_ENV).stderr == ""
    assert cli("call", "s", "mixed", env=LONG_STDIN_TIMEOUT_ENV, input="").stderr == ""
    parent_socket, child_socket = socket.socketpair()
    with parent_socket, child_socket:
        assert cli.start("call", "s", "mixed", stdin=child_socket, env=LONG_STDIN_TIMEOUT_ENV).wait(30) == 0
    assert Terminal(cli, "call", "s", "mixed", env=LONG_STDIN_TIMEOUT_ENV).finish() == 0
    assert list_sent_arguments(server) == [{}] * 4


def run_with_pending_stdin(cli, *arguments, exit_code=0):
    """Run mcpc with `tags=a` buffered on stdin and assert `exit_code`. Return stderr and the unread input."""
    read_fd, write_fd = os.pipe()
    os.write(write_fd, b"tags=a")
    os.close(write_fd)
    with open(read_fd, "rb") as stdin:
        process = cli.start(*arguments, stdin=stdin, stdout=subprocess.DEVNULL)
        assert process.wait(30) == exit_code
        return process.stderr.read().decode(), stdin.read()


def test_pending_stdin_is_ambiguous_if_all_parameters_are_optional(cli, server):
    stderr, unread_input = run_with_pending_stdin(cli, "--json", "call", "s", "mixed", exit_code=2)
    assert unread_input == b"tags=a"
    error = json.loads(stderr)["error"]
    assert error["kind"] == "ambiguous_stdin"
    assert "pass - " in error["fix"]
    assert "{}" in error["fix"]
    assert list_sent_arguments(server) == []


def test_stdin_is_not_read_when_no_arguments_are_needed(cli, server):
    for arguments in (["mixed", "{}"], ["edit", "path=a"], ["no_parameters"]):
        stderr, unread_input = run_with_pending_stdin(cli, "call", "s", *arguments)
        assert stderr == ""
        assert unread_input == b"tags=a"


def test_run_reads_optional_parameters_from_stdin(cli_without_daemon, tmp_path):
    server = Recorder(tmp_path / "s", TOOLS)
    cli_without_daemon.env.update(server.entry["env"])
    command = shlex.join([server.entry["command"], *server.entry["args"]])
    cli_without_daemon("run", command, "mixed", input="tags=a")
    cli_without_daemon("run", command, "mixed", input="")
    stderr, unread_input = run_with_pending_stdin(cli_without_daemon, "run", command, "no_parameters")
    assert stderr == ""
    assert unread_input == b""
    assert cli_without_daemon.start("run", command, "mixed").wait(30) == 2
    assert list_sent_arguments(server) == [{"tags": ["a"]}, {}, {"tags": "a"}]
