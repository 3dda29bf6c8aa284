"""The progress, log messages and tasks of server-everything, with and without a terminal."""

import re
import signal

import pytest
from harness import wait_until
from interop.real_servers import build_node_entry, run_everything_server
from servers.elicitation_setup import parse_call_id
from terminal import Terminal

PROGRESS_CALL = ["call", "e", "trigger-long-running-operation", "duration=0.3", "steps=3"]
PROGRESS_CALL_OUTPUT = "Long running operation completed. Duration: 0.3 seconds, Steps: 3.\n"
# This task cannot complete until its elicitation request is answered.
TASK_CALL = ["call", "e", "simulate-research-query", "topic=python", "ambiguous=true"]
CTRL_C = "\x03"


@pytest.fixture
def stdio_cli(cli):
    cli.configure(e=build_node_entry("mcp-server-everything"))
    return cli


def list_task_statuses(cli):
    return [task["status"] for task in cli("request", "e", "tasks/list").parse_json()["tasks"]]


def test_progress_is_shown_only_on_a_terminal(stdio_cli):
    result = stdio_cli(*PROGRESS_CALL)
    assert result.stdout == PROGRESS_CALL_OUTPUT
    assert result.stderr == ""
    terminal = Terminal(stdio_cli, *PROGRESS_CALL)
    assert terminal.finish() == 0
    status_lines = terminal.raw_output.decode().split("\r\x1b[K")
    assert status_lines[-4:] == ["1/3", "2/3", "3/3", PROGRESS_CALL_OUTPUT.replace("\n", "\r\n")]


def test_verbose_flag_prints_log_messages(stdio_cli):
    stderr = stdio_cli("e", "toggle-simulated-logging", "-v").stderr
    assert re.search(r"(?m)^note: e \[\w+\] \w+.level.message$", stderr)


def test_task_elicitation_is_answered_by_flag(stdio_cli):
    result = stdio_cli(*TASK_CALL, "--answer", "interpretation=snake")
    assert result.stdout.startswith("# Research Report: python (snake)\n")
    assert result.stderr == ""


def test_task_shows_status_and_elicitation_on_a_terminal(stdio_cli):
    terminal = Terminal(stdio_cli, *TASK_CALL)
    terminal.expect("Gathering sources")
    terminal.expect(r"(?s)e requests input: .*comedy: Monty Python comedy group.*interpretation \(.*\): ")
    terminal.type("comedy\n")
    terminal.expect(r"\[e\]dit: ")
    terminal.type("y\n")
    assert terminal.finish() == 0
    assert "# Research Report: python (comedy)\n" in terminal.text


def test_interrupt_cancels_task_on_server(cli_with_daemon):
    cli_with_daemon.configure(e=build_node_entry("mcp-server-everything"))
    cli_with_daemon.env["TERM"] = "xterm"  # as in `Terminal`, so that both commands use the same instance
    terminal = Terminal(cli_with_daemon, *TASK_CALL)
    terminal.expect("Gathering sources")
    terminal.type(CTRL_C)
    assert terminal.finish() == -signal.SIGINT
    wait_until(lambda: list_task_statuses(cli_with_daemon) == ["cancelled"])


def test_interrupt_without_daemon_cancels_task_before_server_stops(cli_without_daemon):
    cli_without_daemon.configure(e=build_node_entry("mcp-server-everything"))
    terminal = Terminal(cli_without_daemon, *TASK_CALL, "--trace")
    terminal.expect(r'"method":"tasks/get"')
    terminal.type(CTRL_C)
    terminal.expect(r'(?s)"method":"tasks/cancel".*"status":"cancelled"')
    assert terminal.finish() == -signal.SIGINT


def test_detached_http_task_waits_for_answer_or_cancel(cli_with_daemon):
    with run_everything_server("streamableHttp") as url:
        cli_with_daemon.configure(e={"url": url})
        first_id = parse_call_id(cli_with_daemon(*TASK_CALL, "--detach"))
        second_id = parse_call_id(cli_with_daemon(*TASK_CALL, "--detach"))
        input_required_result = cli_with_daemon("wait", second_id, exit_code=6, kind="input_required")
        assert f"mcpc answer {second_id} interpretation=VALUE" in input_required_result.hint
        cli_with_daemon("wait", first_id, exit_code=6, kind="input_required")
        cli_with_daemon("cancel", first_id)
        result = cli_with_daemon("answer", second_id, "interpretation=snake")
        assert result.stdout.startswith("# Research Report: python (snake)\n")
        assert list_task_statuses(cli_with_daemon) == ["cancelled", "completed"]
