"""Calls that run as tasks, in both eras: polling, failure, cancellation and elicitation."""

import json
import signal
import time

import pytest
from harness import build_timers_env, wait_until
from servers.elicitation_setup import (
    build_job_arguments,
    build_work_arguments,
    configure_elicitation_server,
    get_call_states,
    parametrize_eras,
    parse_call_id,
)
from terminal import Terminal

TOOL_RESULT = {"content": [{"type": "text", "text": "done"}]}
WORKING_STATE = {"status": "working", "statusMessage": "indexing"}
INPUT_REQUIRED_STATE = {"status": "input_required"}
CONTINUE_FORM = {"message": "Continue?", "requestedSchema": {"type": "object", "properties": {}}}
ACCEPT_RESPONSE = {"action": "accept", "content": {}}
RELATED_TASK_META = {"_meta": {"io.modelcontextprotocol/related-task": {"taskId": "task-1"}}}
CANCELLED_METHOD = "notifications/cancelled"


def build_completing_job_arguments(*states, result=TOOL_RESULT, **tool_arguments):
    """Return the arguments for a task that passes through `states` and completes with `result`."""
    completed_state = {"status": "completed", "result": result}
    return build_job_arguments(*states, completed_state, outcome={"result": result}, **tool_arguments)


def build_eliciting_job_arguments():
    """Return the arguments for a task that lists the same elicitation request in three polls, and then completes."""
    input_requests = {"confirm": {"method": "elicitation/create", "params": CONTINUE_FORM}}
    eliciting_states = [{**INPUT_REQUIRED_STATE, "inputRequests": input_requests}] * 3
    return build_completing_job_arguments(WORKING_STATE, *eliciting_states, elicitation=CONTINUE_FORM)


def list_cancelled_task_ids(server):
    return [message["params"]["taskId"] for message in server.list_received("tasks/cancel")]


@parametrize_eras
def test_call_polls_task_until_completion(cli, era):
    server = configure_elicitation_server(cli, era)
    result = cli(*build_completing_job_arguments(*[WORKING_STATE] * 3))
    assert result.stdout == "done\n"
    assert result.stderr == ""
    assert len(server.list_calls()) == 1
    assert len(server.list_received("tasks/get")) == 3
    assert list_cancelled_task_ids(server) == []
    assert ("task" in server.list_calls()[0]) == (era == "legacy")
    assert bool(server.list_received("tasks/result")) == (era == "legacy")


@parametrize_eras
def test_json_output_is_tool_result_not_task(cli_without_daemon, era):
    configure_elicitation_server(cli_without_daemon, era)
    error_result = {**TOOL_RESULT, "isError": True}
    arguments = build_completing_job_arguments(result=error_result)
    assert cli_without_daemon(*arguments, "--json", exit_code=1).parse_json() == error_result


def test_legacy_tool_with_optional_task_support_runs_without_task(cli_without_daemon):
    server = configure_elicitation_server(cli_without_daemon, "legacy")
    cli_without_daemon(*build_work_arguments())
    assert "task" not in server.list_calls()[0]


def test_request_command_starts_task_and_fetches_result_later(cli_with_daemon):
    configure_elicitation_server(cli_with_daemon, "legacy")
    params = {"name": "job", "arguments": {"states": [WORKING_STATE], "outcome": {"result": TOOL_RESULT}}, "task": {}}
    task_id = cli_with_daemon("request", "s", "tools/call", json.dumps(params)).parse_json()["task"]["taskId"]
    assert cli_with_daemon("request", "s", "tasks/result", f"taskId={task_id}").parse_json() == TOOL_RESULT


@parametrize_eras
def test_failed_task_reports_its_error_and_id(cli_without_daemon, era):
    server = configure_elicitation_server(cli_without_daemon, era)
    error = {"code": -32603, "message": "disk full"}
    arguments = build_job_arguments(WORKING_STATE, {"status": "failed", "error": error}, outcome={"error": error})
    result = cli_without_daemon(*arguments, exit_code=1)
    assert result.stderr == "error: server 's': disk full (error -32603) (task task-1)\n"
    assert len(server.list_calls()) == 1
    assert list_cancelled_task_ids(server) == []


@pytest.mark.parametrize(
    "state, exit_code, kind, expected_text",
    [
        ({"status": "cancelled"}, 1, "server_error", "'cancelled'"),
        ({"status": "failed", "statusMessage": "disk full"}, 1, "server_error", "disk full"),
        ({"poll_error": {"code": -32602, "message": "the task has expired"}}, 1, "server_error", "expired"),
        ({"poll_error": {"code": -32020, "message": "stdio has no headers"}}, 1, "server_error", "no headers"),
        ({"status": "completed"}, 5, "invalid_response", "'completed' and no result"),
        ({"status": "paused"}, 5, "invalid_response", "'paused'"),
    ],
    ids=["cancelled", "failed", "expired", "header_mismatch", "missing_result", "unknown_status"],
)
def test_task_that_ends_without_result_fails(cli_without_daemon, modern_server, state, exit_code, kind, expected_text):
    result = cli_without_daemon(*build_job_arguments(WORKING_STATE, state), exit_code=exit_code, kind=kind, timeout=20)
    assert expected_text in result.message
    assert len(modern_server.list_calls()) == 1


def test_poll_error_with_control_characters_is_valid_json(cli_without_daemon, modern_server):
    arguments = build_job_arguments(WORKING_STATE, {"poll_error": {"code": 1, "message": "a\x85b\x7f"}})
    result = cli_without_daemon(*arguments, exit_code=1, kind="server_error")
    assert "a\x85b\x7f" in json.loads(result.stderr)["error"]["message"]


@parametrize_eras
def test_server_exit_during_task_exits_5(cli, era):
    server = configure_elicitation_server(cli, era)
    result = cli(*build_job_arguments(WORKING_STATE, {"exit": 9}), exit_code=5, kind="connection_lost")
    assert "task was lost" in result.message
    assert "task-1" in result.message
    assert len(server.list_calls()) == 1


def test_poll_interval_is_respected(cli_without_daemon, modern_server):
    started_at = time.monotonic()
    cli_without_daemon(*build_completing_job_arguments({**WORKING_STATE, "pollIntervalMs": 900}))
    assert time.monotonic() - started_at >= 0.9


@parametrize_eras
def test_timeout_flag_extends_total_timeout_of_task(cli_without_daemon, era):
    configure_elicitation_server(cli_without_daemon, era)
    arguments = build_completing_job_arguments(*[WORKING_STATE] * 3)
    assert cli_without_daemon(*arguments, "-t", 600, env=build_timers_env(longest=0)).stdout == "done\n"


# ---- Cancellation


@parametrize_eras
def test_ctrl_c_cancels_task(cli, era):
    server = configure_elicitation_server(cli, era)
    terminal = Terminal(cli, *build_job_arguments(WORKING_STATE))
    terminal.expect("indexing")
    terminal.type("\x03")
    assert terminal.finish() == -signal.SIGINT
    assert wait_until(lambda: list_cancelled_task_ids(server)) == ["task-1"]
    assert server.list_received(CANCELLED_METHOD) == []


def test_sigint_during_tasks_result_cancels_task(cli):
    server = configure_elicitation_server(cli, "legacy")
    process = cli.start(*build_job_arguments(INPUT_REQUIRED_STATE))
    wait_until(lambda: server.list_received("tasks/result"))
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == -signal.SIGINT
    assert wait_until(lambda: list_cancelled_task_ids(server)) == ["task-1"]
    assert server.list_received(CANCELLED_METHOD) == []


@parametrize_eras
def test_sigint_before_task_id_is_received_cancels_task(cli, release_path, era):
    server = configure_elicitation_server(cli, era)
    process = cli.start(*build_job_arguments(WORKING_STATE, after=release_path))
    wait_until(server.list_calls)
    process.send_signal(signal.SIGINT)
    if era == "modern":
        wait_until(lambda: server.list_received(CANCELLED_METHOD))
    else:
        # No message cancels the request of a legacy task, so the handling of the signal cannot be observed.
        time.sleep(0.3)  # outlasts mcpc's CANCEL_POLL_INTERVAL
    release_path.touch()
    assert process.wait(30) == -signal.SIGINT
    assert wait_until(lambda: list_cancelled_task_ids(server)) == ["task-1"]


@parametrize_eras
def test_detached_task_can_be_awaited_or_cancelled(cli_with_daemon, release_path, era):
    server = configure_elicitation_server(cli_with_daemon, era, session={"parallelWrites": True})
    arguments = build_completing_job_arguments(WORKING_STATE, until=release_path)
    env = build_timers_env(wait=0.3)
    first_call_id = parse_call_id(cli_with_daemon(*arguments, exit_code=7, env=env))
    second_call_id = parse_call_id(cli_with_daemon(*arguments, exit_code=7, env=env))
    cli_with_daemon("cancel", second_call_id)
    assert wait_until(lambda: list_cancelled_task_ids(server)) == ["task-2"]
    release_path.touch()
    assert cli_with_daemon("wait", first_call_id).stdout == "done\n"
    assert len(server.list_calls()) == 2


# ---- Elicitation


@parametrize_eras
def test_unanswered_elicitation_cancels_task_without_daemon(cli_without_daemon, era):
    server = configure_elicitation_server(cli_without_daemon, era)
    result = cli_without_daemon(*build_eliciting_job_arguments(), exit_code=6, kind="input_required")
    assert "Continue?" in result.message
    assert list_cancelled_task_ids(server) == ["task-1"]


@parametrize_eras
def test_task_elicitation_is_answered_by_later_command(cli_with_daemon, era):
    server = configure_elicitation_server(cli_with_daemon, era)
    call_id = parse_call_id(cli_with_daemon(*build_eliciting_job_arguments(), exit_code=6))
    expected_line = "done" if era == "modern" else json.dumps(ACCEPT_RESPONSE | RELATED_TASK_META)
    assert cli_with_daemon("answer", call_id, "accept").stdout == f"{expected_line}\n"
    assert len(server.list_calls()) == 1
    assert list_cancelled_task_ids(server) == []


@parametrize_eras
def test_elicitation_timeout_cancels_task_and_reports_its_id(cli_with_daemon, era):
    server = configure_elicitation_server(cli_with_daemon, era)
    env = build_timers_env(question=0.2)
    call_id = parse_call_id(cli_with_daemon(*build_eliciting_job_arguments(), exit_code=6, env=env))
    assert wait_until(lambda: list_cancelled_task_ids(server)) == ["task-1"]
    wait_until(lambda: get_call_states(cli_with_daemon) == {call_id: "cancelled"})
    assert "task-1" in cli_with_daemon("wait", call_id, exit_code=5, kind="cancelled").message


def test_modern_task_elicitation_listed_repeatedly_is_answered_once(cli):
    server = configure_elicitation_server(cli, "modern")
    assert cli(*build_eliciting_job_arguments(), "--answer", "accept").stdout == "done\n"
    (update_request,) = server.list_received("tasks/update")
    assert update_request["params"]["inputResponses"] == {"confirm": ACCEPT_RESPONSE}


@pytest.mark.parametrize("is_early", [False, True], ids=["during_tasks_result", "between_polls"])
def test_legacy_task_elicitation_is_answered(cli, is_early):
    configure_elicitation_server(cli, "legacy")
    arguments = build_job_arguments(WORKING_STATE, INPUT_REQUIRED_STATE, elicitation=CONTINUE_FORM, early=is_early)
    assert cli(*arguments, "--answer", "accept").parse_json() == ACCEPT_RESPONSE | RELATED_TASK_META


def test_task_elicitation_is_not_answered_by_other_caller(cli_with_daemon, release_path):
    server = configure_elicitation_server(cli_with_daemon, "legacy", session={"parallelWrites": True})
    other_process = cli_with_daemon.start(*build_work_arguments(until=release_path), "--answer", "accept")
    wait_until(server.list_calls)
    arguments = build_job_arguments(WORKING_STATE, INPUT_REQUIRED_STATE, elicitation=CONTINUE_FORM, early=True)
    result = cli_with_daemon(*arguments, "--answer", "decline")
    release_path.touch()
    assert result.parse_json() == {"action": "decline"} | RELATED_TASK_META
    assert other_process.wait(30) == 0
