"""Which HTTP failures are retried: in the first request, in a later input round, and while polling a task."""

import json

import pytest
from harness import build_timers_env, retry_with_longer_timeout, wait_until
from servers.elicitation_setup import CONFIRM_FORM, parametrize_eras, parse_call_id
from servers.faulty_peers import FaultyHttp

INPUT_REQUESTS = {"q": {"method": "elicitation/create", "params": CONFIRM_FORM}}
TOOL_RESULT = {"content": [{"type": "text", "text": "done"}]}
WORKING_TASK = {"taskId": "task-9", "status": "working", "pollIntervalMs": 20, "pollInterval": 20}
COMPLETED_TASK = {**WORKING_TASK, "status": "completed", "result": TOOL_RESULT}


@pytest.fixture
def era():
    return "modern"


@pytest.fixture
def http_server(cli_with_daemon, era):
    with FaultyHttp(era) as http_server:
        cli_with_daemon.configure(s=http_server.entry)
        yield http_server


def build_result_handler(result):
    return lambda request: request.reply(200, request.build_response(result=result))


def build_error_handler(status, code, message="rejected"):
    return lambda request: request.reply(status, request.build_response(error={"code": code, "message": message}))


def build_status_handler(status, body=b"", content_type="text/plain"):
    return lambda request: request.reply(status, body, content_type)


def build_sequence_handler(*handlers):
    """Return a handler that uses each of `handlers` for one request, and the last one for all further requests."""
    remaining_handlers = list(handlers)

    def handle_request(request):
        handler = remaining_handlers.pop(0) if len(remaining_handlers) > 1 else remaining_handlers[0]
        handler(request)

    return handle_request


def drop_connection(request):
    request.drop_connection()


def drop_event_stream(request):
    request.send_chunks(b": wait\n\n")
    request.drop_connection()


def configure_task(http_server, *poll_handlers):
    """Make the tool `work` start a task, whose polls are handled by `poll_handlers` in order."""
    if http_server.era == "modern":
        http_server.set_fault("tools/call", build_result_handler({"resultType": "task", **WORKING_TASK}))
    else:
        initialize_result = {
            "protocolVersion": "2025-11-25",
            "capabilities": {"tools": {}, "tasks": {"requests": {"tools": {"call": {}}}}},
        }

        def handle_initialize(request):
            request.reply(200, request.build_response(result=initialize_result), Mcp_Session_Id="session-1")

        http_server.sessions.add("session-1")
        http_server.set_fault("initialize", handle_initialize)
        tool = {"name": "work", "inputSchema": {}, "execution": {"taskSupport": "required"}}
        http_server.set_fault("tools/list", build_result_handler({"tools": [tool]}))
        http_server.set_fault("tools/call", build_result_handler({"task": WORKING_TASK}))
        result_handlers = (build_status_handler(502), drop_connection, build_result_handler(TOOL_RESULT))
        http_server.set_fault("tasks/result", build_sequence_handler(*result_handlers))
    http_server.set_fault("tasks/get", build_sequence_handler(*poll_handlers))


@parametrize_eras
@pytest.mark.parametrize(
    "handler, exit_code, kind",
    [
        (build_status_handler(400, b"Bad Request: no valid session ID for this debugging session"), 5, "http_error"),
        (build_status_handler(400, b'{"error": "session expired"}', "application/json"), 5, "http_error"),
        (build_error_handler(400, -32000, "Bad Request: No valid session ID provided"), 1, "server_error"),
    ],
    ids=["text", "json", "json_rpc_with_request_id"],
)
def test_400_that_mentions_session_is_not_retried(cli_with_daemon, http_server, era, handler, exit_code, kind):
    http_server.set_fault_once("tools/call", handler)
    cli_with_daemon("call", "s", "work", exit_code=exit_code, kind=kind)
    assert len(http_server.list_calls()) == 1


@pytest.mark.parametrize("era, error_code", [("legacy", -32000), ("legacy", -32600)])
def test_sdk_session_rejection_is_retried_in_new_session(cli_with_daemon, http_server, era, error_code):
    rejection = {"jsonrpc": "2.0", "id": None, "error": {"code": error_code, "message": "Bad Request"}}
    http_server.set_fault_once(
        "tools/call", build_status_handler(400, json.dumps(rejection).encode(), "application/json")
    )
    assert cli_with_daemon("call", "s", "work").stdout == "done\n"
    assert http_server.execution_count == 1
    assert len(http_server.list_received("initialize")) == 2


@pytest.mark.parametrize(
    "handlers, exit_code, kind, attempt_count",
    [
        ([build_error_handler(400, -32020), build_result_handler(TOOL_RESULT)], 0, None, 2),
        ([build_error_handler(400, -32020)], 5, "server_error", 2),
        ([build_status_handler(401)], 5, "login_required", 1),
        ([build_status_handler(403)], 5, "login_required", 1),
        ([build_status_handler(404)], 5, "http_error", 1),
        ([build_status_handler(503), build_result_handler(TOOL_RESULT)], 5, "http_error", 1),
    ],
    ids=["-32020_once", "-32020", "401", "403", "404", "503"],
)
def test_failure_in_second_input_round_does_not_repeat_first_round(
    cli_with_daemon, http_server, handlers, exit_code, kind, attempt_count
):
    input_required_result = {"resultType": "input_required", "inputRequests": INPUT_REQUESTS, "requestState": "v1"}
    http_server.set_fault("tools/call", build_sequence_handler(build_result_handler(input_required_result), *handlers))
    call_id = parse_call_id(cli_with_daemon("call", "s", "work", exit_code=6))
    cli_with_daemon("answer", call_id, "accept", exit_code=exit_code, kind=kind)
    request_states = [request.message["params"].get("requestState") for request in http_server.list_calls()]
    assert request_states == [None, *["v1"] * attempt_count]


@parametrize_eras
@pytest.mark.parametrize(
    "failure_handler",
    [build_status_handler(502), build_error_handler(500, -32603), drop_connection, drop_event_stream],
    ids=["502", "500_with_json_rpc_error", "dropped_connection", "dropped_event_stream"],
)
def test_task_poll_is_retried_after_transient_failure(cli_with_daemon, http_server, era, failure_handler):
    configure_task(http_server, failure_handler, failure_handler, build_result_handler(COMPLETED_TASK))
    assert cli_with_daemon("call", "s", "work").stdout == "done\n"
    assert len(http_server.list_calls()) == 1
    assert len(http_server.list_received("tasks/get")) == 3
    assert http_server.list_received("tasks/cancel") == []


@parametrize_eras
@pytest.mark.parametrize("status", [401, 503])
def test_permanent_poll_failure_reports_task_id(cli_with_daemon, http_server, era, status):
    configure_task(http_server, build_status_handler(status))
    cli_with_daemon("list-tools", "s")

    def run_attempt(timeout):
        http_server.requests.clear()
        return "task-9" in cli_with_daemon("call", "s", "work", "-t", timeout, exit_code=5).stderr

    retry_with_longer_timeout(run_attempt, 0.9)
    assert len(http_server.list_calls()) == 1


def test_header_mismatch_during_polling_exits_5(cli_with_daemon, http_server):
    configure_task(http_server, build_error_handler(400, -32020))
    result = cli_with_daemon("call", "s", "work", exit_code=5, kind="server_error")
    assert "task-9" in result.message
    assert len(http_server.list_calls()) == 1


def test_task_is_detached_during_outage(cli_with_daemon, http_server):
    configure_task(http_server, build_status_handler(503))
    call_id = parse_call_id(cli_with_daemon("call", "s", "work", exit_code=7, env=build_timers_env(wait=0.3)))
    wait_until(lambda: http_server.list_received("tasks/get"))
    http_server.set_fault("tasks/get", build_result_handler(COMPLETED_TASK))
    assert cli_with_daemon("wait", call_id).stdout == "done\n"
    assert len(http_server.list_calls()) == 1
