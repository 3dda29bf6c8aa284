"""The interactive prompt with piped input: tokenization, exit codes and `notifications`."""

import shlex
import signal

import pytest
from harness import is_running, wait_until
from servers.hosts import Hosts
from servers.notifying_setup import build_notifying_entry, get_entry_argv

from mcpc import (
    AccessPolicy,
    CommandContext,
    InstancePool,
    Invocation,
    UsageError,
    parse_argv,
    resolve_server_or_command,
    split_prompt_line,
)

parametrize_eras = pytest.mark.parametrize("era", ["legacy", "modern"])


def run_script(cli, *script_lines, **options):
    return cli("connect", "s", input="".join(f"{line}\n" for line in script_lines), **options)


@pytest.mark.parametrize(
    ("line", "tokens"),
    [
        ('t {"a": "b c", d: [1, 2]}', ["t", '{"a": "b c", d: [1, 2]}']),
        ("t {a: 'it\\'s }'}", ["t", "{a: 'it\\'s }'}"]),
        ('t a=[1, "b c"] d:={e: 1} f=2', ["t", 'a=[1, "b c"]', "d:={e: 1}", "f=2"]),
        ("t '{\"a\": 1}'", ["t", '{"a": 1}']),
        ("t a='x {y}' b=\"[z] w\"", ["t", "a=x {y}", "b=[z] w"]),
        ("t glob=[a-z]* name={x", ["t", "glob=[a-z]*", "name={x"]),
        ("read note://{name} name=a", ["read", "note://{name}", "name=a"]),
    ],
)
def test_json_needs_no_quotes(line, tokens):
    assert split_prompt_line(line) == tokens


@pytest.mark.parametrize(("line", "kind"), [("t {a: ", "invalid_json"), ("t a='open", "invalid_usage")])
def test_incomplete_line_is_rejected(line, kind):
    with pytest.raises(UsageError) as error_info:
        split_prompt_line(line)
    assert error_info.value.kind == kind


def test_default_target_is_localhost_port_3000(tmp_path):
    invocation = Invocation([], str(tmp_path), {"HOME": str(tmp_path)}, client_io=None)
    command_context = CommandContext(invocation, parse_argv([])[0], None, InstancePool({}), AccessPolicy())
    assert resolve_server_or_command(command_context, []) == "http://localhost:3000/mcp"


def test_script_prints_only_results(cli, recorder):
    cli.configure(s=recorder.entry)
    script_text = "\ufeff# a comment\r\n\r\necho text=a\r\n/call echo {text: 'b c'}\ncall echo\necho text=last"
    result = cli("connect", "s", input=script_text)
    assert result.stdout == '{"text": "a"}\n{"text": "b c"}\n{}\n{"text": "last"}\n'
    assert result.stderr == ""
    assert len(recorder.list_pids()) == 1


@pytest.mark.parametrize(
    ("line", "kind", "expected_texts"),
    [
        ("ecko text=a", "unknown_tool", ["did you mean echo?"]),
        ("ecko some text", "unknown_tool", ["did you mean echo?"]),
        ("echo positional", "invalid_arguments", ["'positional'", "usage: echo(text?)"]),
        ("echo txt=a", "invalid_arguments", ["did you mean text?"]),
        ("echo {text: ", "invalid_json", ["arguments"]),
        ("echo -", "invalid_arguments", ["'-'"]),
        ("echo text=\udcff", "invalid_encoding", ["UTF-8"]),
        ("/lsit", "unknown_command", ["'/lsit' (did you mean list?)"]),
        ("read", "invalid_usage", ["usage: read URI"]),
        ("list more", "invalid_usage", ["usage: list"]),
        ("notifications soon", "invalid_usage", ["integers", "'soon'"]),
    ],
    ids=ascii,
)
def test_invalid_line_sets_exit_code_and_script_continues(cli_without_daemon, recorder, line, kind, expected_texts):
    cli_without_daemon.configure(s=recorder.entry)
    script = f"{line}\necho text=next\n".encode(errors="surrogateescape")
    result = cli_without_daemon("connect", "s", input=script, exit_code=1, kind=kind)
    for expected_text in expected_texts:
        assert expected_text in f"{result.message}\n{result.hint}"
    assert [call["arguments"] for call in recorder.list_calls()] == [{"text": "next"}]


def test_exit_code_is_that_of_first_failure(cli_without_daemon):
    cli_without_daemon.configure(s=build_notifying_entry())
    run_script(cli_without_daemon, "read note://a", "unknown", "pid", exit_code=1)
    run_script(cli_without_daemon, "list", "unknown", "read note://a", exit_code=2)


def test_command_aliases_are_accepted(cli_without_daemon, recorder):
    cli_without_daemon.configure(s=recorder.entry)
    result = run_script(cli_without_daemon, "list", "/list", "/tools", "/t", "/q", "echo")
    assert result.stdout == "echo(text?)\n" * 4
    result = run_script(cli_without_daemon, "help", "/h", "help read", "quit", "echo")
    assert result.stdout.count("tool-details NAME") == 3
    assert recorder.list_calls() == []


def test_example_in_tool_details_is_valid_input(cli_without_daemon, recorder):
    recorder.set_tools(
        {"put": {"properties": {"rows": {"type": "array", "items": {"type": "string"}}}, "required": ["rows"]}}
    )
    cli_without_daemon.configure(s=recorder.entry)
    details = run_script(cli_without_daemon, "tool-details put").stdout
    assert run_script(cli_without_daemon, "help put").stdout == details
    assert list(run_script(cli_without_daemon, details.partition("Example: ")[2]).parse_json()) == ["rows"]


def test_call_selects_tool_with_name_of_command(cli_without_daemon):
    cli_without_daemon.configure(s=build_notifying_entry())
    result = run_script(cli_without_daemon, "call status", "status")
    assert result.stdout.startswith("did status\nnotifying 1\nProtocol: ")


def test_json_flag_applies_to_results_and_errors(cli_without_daemon, recorder):
    cli_without_daemon.configure(s=recorder.entry)
    result = cli_without_daemon("connect", "--json", "s", input="echo\nunknown\n", exit_code=1, kind="unknown_tool")
    assert result.parse_json() == {"content": [{"type": "text", "text": "{}"}]}
    assert result.stderr.count("\n") == 1
    assert result.error["exit"] == 2


def test_lost_connection_is_reported_and_reopened(cli):
    cli.configure(s=build_notifying_entry())
    result = run_script(cli, "pid", "die", "pid", exit_code=5)
    assert len(set(result.stdout.split())) == 2
    assert "dying on request" in result.stderr
    assert result.stderr.count("code 1") == 2  # in the call's error and in the restart warning


def test_sigint_terminates_script(cli):
    cli.configure(s=build_notifying_entry())
    process = cli.start("connect", "s")
    process.stdin.write(b"pid\nstall\npid\n")
    process.stdin.flush()
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    stdout, _ = process.communicate(timeout=30)
    assert stdout == b""
    assert process.returncode == -signal.SIGINT


def test_server_name_takes_precedence_over_executable(cli_without_daemon, recorder):
    executable = cli_without_daemon.tmp / "s"
    executable.write_text(f"#!/bin/sh\nexec {shlex.join(get_entry_argv(build_notifying_entry()))}\n")
    executable.chmod(0o755)
    env = {"PATH": f"{cli_without_daemon.tmp}:{cli_without_daemon.env['PATH']}"}
    assert run_script(cli_without_daemon, "status", env=env).stdout.startswith("notifying 1")
    cli_without_daemon.configure(s=recorder.entry)
    assert run_script(cli_without_daemon, "status", env=env).stdout.startswith("recorder 1")


def test_invalid_or_unreachable_target_opens_no_prompt(cli_without_daemon):
    cli_without_daemon.configure(server=build_notifying_entry())
    result = cli_without_daemon("connect", "servre", exit_code=2, kind="unknown_server")
    assert "did you mean server?" in result.message
    result = cli_without_daemon("connect", "server", "--json", exit_code=2)
    assert "hint: usage: mcpc connect FLAGS server\n" in result.stderr
    with Hosts(["refused"]) as hosts:
        env = {"MCP_SERVER_URL": hosts[0].address}
        result = cli_without_daemon("connect", env=env, exit_code=3, kind="connection_failed")
        assert hosts[0].address in result.message


def test_server_from_command_line_exits_with_prompt(cli):
    pid = int(cli("connect", *get_entry_argv(build_notifying_entry()), input="pid\n").stdout)
    wait_until(lambda: not is_running(pid))


@pytest.mark.parametrize("entry_fields", [{}, {"persistent": False}])
def test_attach_leaves_session_running(cli_with_daemon, entry_fields):
    cli_with_daemon.configure(s=build_notifying_entry(**entry_fields))
    attached_pid = cli_with_daemon("session", "attach", "s", input="pid\nquit\n").stdout
    assert cli_with_daemon("call", "s", "pid").stdout == attached_pid


def test_attach_requires_daemon(cli_without_daemon):
    cli_without_daemon.configure(s=build_notifying_entry())
    cli_without_daemon("session", "attach", "s", input="pid\n", exit_code=2, kind="daemon_unavailable")


@parametrize_eras
def test_notifications_with_interval_and_count_starts_stream(cli, era):
    cli.configure(s=build_notifying_entry(era))
    stdout = run_script(cli, "notifications 7 3", "notifications 9 1").stdout
    ticks = ["1 of every 7", "2 of every 7", "3 of every 7", "1 of every 9"]
    assert stdout == "".join(f"message [info] tick {tick} ms\n" for tick in ticks)


@parametrize_eras
def test_notifications_prints_buffered_notifications_first(cli_without_daemon, era):
    cli_without_daemon.configure(s=build_notifying_entry(era))
    stdout = run_script(cli_without_daemon, "notify method=tools/list_changed", "notifications 7 1").stdout
    assert stdout == "did notify\ntools/list_changed\nmessage [info] tick 1 of every 7 ms\n"


def test_idle_timeout_ends_notifications_in_script(cli_without_daemon):
    cli_without_daemon.configure(s=build_notifying_entry("legacy", "plain"))
    notify_line = "notify method=message params={level: 'info', data: 'hi'}"
    stdout = run_script(cli_without_daemon, notify_line, "notifications 1 5", "/t").stdout
    assert stdout.startswith("did notify\nmessage [info] hi\nnotify(")


def test_stream_start_failure_fails_line(cli_without_daemon):
    cli_without_daemon.configure(s=build_notifying_entry("legacy", "failing"))
    assert "no stream today" in run_script(cli_without_daemon, "notifications 1 1", exit_code=1).stderr
