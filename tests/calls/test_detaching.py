"""The commands for detached calls: --detach, `wait`, `cancel` and `calls`."""

import json
import shlex
import signal

import pytest
from harness import find_free_port, wait_until
from servers.elicitation_setup import (
    CONFIRM_FORM,
    build_ask_arguments,
    build_work_arguments,
    configure_elicitation_server,
    get_call_states,
    parametrize_eras,
    parse_call_id,
)
from terminal import Terminal

CANCELLED_METHOD = "notifications/cancelled"


def detach_call(cli, *arguments, **options):
    """Run `arguments` with --detach, assert that stdout is only the call id, and return that id."""
    result = cli(*arguments, "--detach", **options)
    call_id = parse_call_id(result)
    assert result.stdout == f"{call_id}\n"
    return call_id


def build_unreachable_entry():
    return {"url": f"http://127.0.0.1:{find_free_port()}/mcp"}


# ---- --detach


def test_detach_prints_wait_command_with_output_flags(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    result = cli_with_daemon("call", "s", "echo", f"text={'x' * 5000}", "--detach", "--max-bytes", 1000)
    assert result.stderr.startswith("note: ")
    wait_arguments = shlex.split(result.stderr.partition("run: mcpc ")[2])
    assert wait_arguments == ["wait", result.stdout.strip(), "--max-bytes", "1000"]
    assert "x" * 1000 not in cli_with_daemon(*wait_arguments).stdout


def test_detached_request_prints_json_and_unsent_request_has_no_id(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry, unreachable=build_unreachable_entry())
    result = cli_with_daemon("request", "unreachable", "ping", "--detach", exit_code=3, kind="connection_failed")
    assert result.stdout == ""
    call_id = detach_call(cli_with_daemon, "request", "s", "ping")
    assert cli_with_daemon("wait", call_id).stdout == "{}\n"
    assert list(get_call_states(cli_with_daemon)) == [call_id]


def test_json_output_of_detach_and_wait_error_includes_call_id(cli_with_daemon):
    configure_elicitation_server(cli_with_daemon, "modern")
    arguments = build_work_arguments(outcome={"error": {"code": 1, "message": "failed"}})
    call_id = cli_with_daemon(*arguments, "--detach", "--json").parse_json()["call"]
    assert cli_with_daemon("wait", call_id, exit_code=1, kind="server_error").error["call"] == call_id


def test_unsent_call_has_no_id(cli_with_daemon):
    server = configure_elicitation_server(cli_with_daemon, "modern")
    cli_with_daemon.configure(s=server.entry, unreachable=build_unreachable_entry())
    assert cli_with_daemon("call", "s", "wrok", "--detach", exit_code=2, kind="unknown_tool").stdout == ""
    assert cli_with_daemon("call", "unreachable", "t", "--detach", exit_code=3, kind="connection_failed").stdout == ""
    arguments = build_ask_arguments(CONFIRM_FORM, answers=["accept"])
    cli_with_daemon(*arguments, "--detach", exit_code=2, kind="invalid_usage")
    assert get_call_states(cli_with_daemon) == {}
    assert server.list_calls() == []


def test_detached_call_commands_require_daemon(cli_without_daemon, modern_server):
    commands = [
        [*build_work_arguments(), "--detach"],
        ["wait", "c0000000"],
        ["answer", "c0000000", "accept"],
        ["calls"],
    ]
    for arguments in commands:
        assert "MCPC_NO_DAEMON" in cli_without_daemon(*arguments, exit_code=2, kind="daemon_unavailable").hint
    assert modern_server.list_received() == []


# ---- `wait`


@pytest.mark.parametrize(
    "outcome, exit_code",
    [
        ({"result": {"content": [{"type": "text", "text": "ok"}]}}, 0),
        ({"result": {"content": [{"type": "text", "text": "failed"}], "isError": True}}, 1),
        ({"error": {"code": -32603, "message": "failed"}}, 1),
        ({"result": {"resultType": "novel"}}, 5),
    ],
    ids=["result", "error_result", "json_rpc_error", "invalid_result"],
)
def test_wait_output_matches_foreground_call(cli_with_daemon, outcome, exit_code):
    configure_elicitation_server(cli_with_daemon, "modern")
    foreground_result = cli_with_daemon(*build_work_arguments(outcome=outcome), exit_code=exit_code)
    call_id = detach_call(cli_with_daemon, *build_work_arguments(outcome=outcome))
    for _ in range(2):
        wait_result = cli_with_daemon("wait", call_id, exit_code=exit_code)
        assert wait_result.stdout == foreground_result.stdout
        assert wait_result.stderr == foreground_result.stderr
    assert get_call_states(cli_with_daemon) == {call_id: "failed" if exit_code else "done"}


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL], ids=["SIGINT", "SIGKILL"])
def test_signal_to_wait_does_not_cancel_call(cli_with_daemon, release_path, signal_number):
    server = configure_elicitation_server(cli_with_daemon, "legacy")
    call_id = detach_call(cli_with_daemon, *build_work_arguments(until=release_path, heartbeat=True))
    terminal = Terminal(cli_with_daemon, "wait", call_id)
    terminal.expect("heartbeat")
    terminal.process.send_signal(signal_number)
    assert terminal.finish() == -signal_number
    cli_with_daemon("wait", call_id, "-t", "0.3", exit_code=7, kind="still_running")
    release_path.touch()
    assert cli_with_daemon("wait", call_id).parse_json() == "done"
    assert server.list_received(CANCELLED_METHOD) == []


def test_wait_on_terminal_shows_elicitation_without_prompting(cli_with_daemon):
    configure_elicitation_server(cli_with_daemon, "legacy")
    call_id = detach_call(cli_with_daemon, *build_ask_arguments(CONFIRM_FORM))
    terminal = Terminal(cli_with_daemon, "wait", call_id)
    assert terminal.finish() == 6
    assert f"mcpc answer {call_id} accept" in terminal.text
    cli_with_daemon("answer", call_id, "accept")


def test_every_concurrent_wait_receives_result(cli_with_daemon, release_path):
    configure_elicitation_server(cli_with_daemon, "modern")
    call_id = detach_call(cli_with_daemon, *build_work_arguments(until=release_path))
    wait_processes = [cli_with_daemon.start("wait", call_id) for _ in range(3)]
    release_path.touch()
    for process in wait_processes:
        stdout, stderr = process.communicate(timeout=30)
        assert stdout == b'"done"\n'
        assert stderr == b""
        assert process.returncode == 0


def test_malformed_call_id_exits_2_and_unknown_call_id_exits_5(cli_with_daemon, release_path):
    configure_elicitation_server(cli_with_daemon, "modern")
    call_id = detach_call(cli_with_daemon, *build_work_arguments(until=release_path))
    result = cli_with_daemon("wait", "work", exit_code=2, kind="invalid_usage")
    assert "'work'" in result.message
    assert "call id" in result.message
    cli_with_daemon.stop_daemon()
    for arguments in (["wait", call_id], ["answer", call_id, "accept"], ["cancel", call_id]):
        assert cli_with_daemon(*arguments, exit_code=5, kind="unknown_call").error["call"] == call_id


# ---- `cancel` and `calls`


@parametrize_eras
def test_cancel_notifies_server_and_fails_pending_wait(cli_with_daemon, release_path, era):
    server = configure_elicitation_server(cli_with_daemon, era)
    call_id = detach_call(cli_with_daemon, *build_work_arguments(until=release_path))
    wait_process = cli_with_daemon.start("wait", call_id, "--json")
    assert cli_with_daemon("cancel", call_id).stdout == f"Cancelled call {call_id}.\n"
    (notification,) = wait_until(lambda: server.list_received(CANCELLED_METHOD))
    assert notification["params"]["requestId"] == server.list_received("tools/call")[0]["id"]
    assert wait_process.wait(30) == 5
    assert json.loads(wait_process.stderr.read())["error"]["kind"] == "cancelled"
    assert get_call_states(cli_with_daemon) == {call_id: "cancelled"}


def test_cancel_of_finished_call_retains_result(cli_with_daemon):
    configure_elicitation_server(cli_with_daemon, "modern")
    call_id = detach_call(cli_with_daemon, *build_work_arguments())
    wait_until(lambda: get_call_states(cli_with_daemon) == {call_id: "done"})
    assert cli_with_daemon("cancel", call_id, "--json").parse_json() == {"call": call_id, "cancelled": False}
    assert cli_with_daemon("wait", call_id).parse_json() == "done"


def test_daemon_stop_reports_cancelled_calls(cli_with_daemon, release_path):
    configure_elicitation_server(cli_with_daemon, "modern")
    call_id = detach_call(cli_with_daemon, *build_work_arguments(until=release_path))
    result = cli_with_daemon("daemon", "stop")
    assert call_id in result.stdout + result.stderr


def test_calls_lists_current_project_but_call_ids_are_global(cli_with_daemon, release_path):
    configure_elicitation_server(cli_with_daemon, "modern", session={"parallelWrites": True})
    assert cli_with_daemon("calls").stdout == "No calls.\n"
    project = cli_with_daemon.cwd / "project"
    other_project = cli_with_daemon.cwd / "other_project"
    for project_root in (project, other_project):
        (project_root / ".git").mkdir(parents=True)
        (project_root / "src").mkdir()
    running_call_id = detach_call(cli_with_daemon, *build_work_arguments(until=release_path), cwd=project / "src")
    other_call_id = detach_call(cli_with_daemon, *build_work_arguments(), cwd=other_project)
    eliciting_call_id = parse_call_id(cli_with_daemon(*build_ask_arguments(CONFIRM_FORM), exit_code=6, cwd=project))
    header, *rows = (line.split(None, 5) for line in cli_with_daemon("calls", cwd=project).stdout.splitlines())
    assert header == ["CALL", "STATE", "SERVER", "TOOL", "AGE", "DETAIL"]
    assert [row[:4] for row in rows] == [
        [running_call_id, "running", "s", "work"],
        [eliciting_call_id, "asking", "s", "ask"],
    ]
    assert rows[1][-1].endswith("Delete everything?")
    assert cli_with_daemon("wait", other_call_id, cwd=project).parse_json() == "done"
    assert list(get_call_states(cli_with_daemon, cwd=other_project / "src")) == [other_call_id]
