"""`daemon stop` and `daemon restart` name each call that they cancel, and no other."""

import pytest
from harness import wait_until
from servers.elicitation_setup import build_ask_arguments, build_form, configure_elicitation_server, parse_call_id

SLOW_CALL = ("call", "store", "echo", "--no-check", "sleep:=600")


@pytest.mark.parametrize("session_type", ["hybrid", "persistent", "stateless"])
def test_stop_lists_detached_and_attached_calls_once(cli_with_daemon, recorder, session_type):
    cli_with_daemon.configure(store={**recorder.entry, "session": {"type": session_type, "parallelWrites": True}})
    detached_id = parse_call_id(cli_with_daemon(*SLOW_CALL, "--detach", exit_code=None))
    caller = cli_with_daemon.start(*SLOW_CALL)
    wait_until(lambda: len(recorder.list_calls()) == 2)
    assert cli_with_daemon("daemon", "stop", "--json").parse_json()["cancelled"] == [
        {"call": detached_id, "server": "store", "tool": "echo"},
        {"call": None, "server": "store", "tool": "echo"},
    ]
    assert caller.wait(60) == 5


@pytest.mark.parametrize("action", ["stop", "restart"])
def test_cancelled_call_is_named_on_stderr(cli_with_daemon, recorder, action):
    cli_with_daemon.configure(store=recorder.entry)
    detached_id = parse_call_id(cli_with_daemon(*SLOW_CALL, "--detach", exit_code=None))
    [line] = cli_with_daemon("daemon", action).stderr.splitlines()
    assert line.startswith("warning: ")
    assert detached_id in line
    assert "'store'" in line
    assert "'echo'" in line


def test_stop_names_call_that_awaits_elicitation_response(cli_with_daemon):
    configure_elicitation_server(cli_with_daemon, "modern")
    pending_id = parse_call_id(cli_with_daemon(*build_ask_arguments(build_form(name={"type": "string"})), exit_code=6))
    cancelled_calls = cli_with_daemon("daemon", "stop", "--json").parse_json()["cancelled"]
    assert [row["call"] for row in cancelled_calls] == [pending_id]


def test_stop_names_no_completed_or_cancelled_call(cli_with_daemon, recorder):
    cli_with_daemon.configure(store=recorder.entry)
    completed_id = parse_call_id(cli_with_daemon(*SLOW_CALL[:-1], "text=a", "--detach", exit_code=None))
    cli_with_daemon("wait", completed_id)
    cancelled_id = parse_call_id(cli_with_daemon(*SLOW_CALL, "--detach", exit_code=None))
    cli_with_daemon("cancel", cancelled_id)
    result = cli_with_daemon("daemon", "stop", "--json")
    assert result.parse_json() == {"running": False, "stopped": True}
    assert result.stderr == ""
