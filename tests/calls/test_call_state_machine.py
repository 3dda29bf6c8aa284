"""The state machine of a call, without I/O: every fault at every request of every type of call.

A simulated server counts how often each stage of the tool runs. Only the server knows whether it handled a request
that failed. If the fault does not prove otherwise, the simulation assumes the worse case: the request was handled.
"""

import collections
from collections.abc import Callable
from typing import NamedTuple

import pytest

import mcpc

FORM = {"message": "Publish?", "requestedSchema": {}}
INPUT_REQUESTS = {"q": {"method": "elicitation/create", "params": FORM}}
ACCEPT_RESPONSE = {"action": "accept", "content": {}}
TOOL_RESULT = {"content": []}
URL_ELICITATION = {"mode": "url", "url": "https://example.com/"}
SERVER_SPEC = mcpc.ServerSpec("s", ("http",), "", {})
ELICITATION_EVENT = mcpc.ElicitationEvent(mcpc.ElicitationRequest(FORM, "q"))
ELICITATION_RESPONSE = "elicitation response"  # a pseudo-method, since a legacy response is not a request
PERMANENT_FAILURE_COUNT = 1000  # a `failure_count` above every retry limit


def build_input_required_result(request_state):
    return {"resultType": "input_required", "requestState": request_state, "inputRequests": INPUT_REQUESTS}


def build_task(status, **fields):
    return {"taskId": "t-1", "status": status, **fields}


# The messages that a conforming client sends: the method, the tool stage that it runs, and the server's response.
FLOWS = {
    "legacy_simple": [("tools/call", 1, TOOL_RESULT)],
    "modern_simple": [("tools/call", 1, TOOL_RESULT)],
    "legacy_elicitation": [
        ("tools/call", 1, ELICITATION_EVENT),
        (ELICITATION_RESPONSE, 2, ELICITATION_EVENT),
        (ELICITATION_RESPONSE, 3, TOOL_RESULT),
    ],
    "modern_elicitation": [
        ("tools/call", 1, build_input_required_result("a")),
        ("tools/call", 2, build_input_required_result("b")),
        ("tools/call", 3, TOOL_RESULT),
    ],
    "legacy_task": [
        ("tools/call", 1, {"task": build_task("working")}),
        ("tasks/get", None, build_task("input_required")),
        ("tasks/result", None, ELICITATION_EVENT),
        (ELICITATION_RESPONSE, 2, TOOL_RESULT),
    ],
    "modern_task": [
        ("tools/call", 1, {"resultType": "task", **build_task("working")}),
        ("tasks/get", None, build_task("input_required", inputRequests=INPUT_REQUESTS)),
        ("tasks/update", None, {}),
        ("tasks/get", 2, build_task("completed", result=TOOL_RESULT)),
    ],
}
FLOW_STEPS = [(flow, index) for flow, script in FLOWS.items() for index in range(len(script))]


class Fault(NamedTuple):
    build_error: Callable[[], mcpc.McpcError]
    proves_unhandled: bool  # the error proves that the server did not handle the request
    retry_scope: str  # the requests that are retried: "all", "task" (those of a task) or "none"
    exit_code: int  # if nothing else has run


FAULTS = {
    "econnrefused": Fault(lambda: mcpc.Unreachable("ECONNREFUSED"), True, "task", 3),
    "session_expired": Fault(lambda: mcpc.SessionExpired("expired"), True, "all", 3),
    "401_challenge": Fault(lambda: mcpc.AuthChallenge(SERVER_SPEC, "http://127.0.0.1/"), True, "all", 4),
    "403": Fault(lambda: mcpc.LoginRequired("403"), True, "none", 4),
    "404": Fault(lambda: mcpc.HttpRejection("404", 404), True, "task", 3),
    "413": Fault(lambda: mcpc.HttpRejection("413", 413), True, "task", 3),
    "429": Fault(lambda: mcpc.HttpRejection("429", 429, 1), True, "all", 3),
    "429_retry_after_1_hour": Fault(lambda: mcpc.HttpRejection("429", 429, 3600), True, "none", 3),
    "invalid_config": Fault(lambda: mcpc.ConfigError("no such variable"), True, "none", 2),
    "outdated_version": Fault(lambda: mcpc.ServerError("unsupported", -32022, {"supported": ["x"]}), True, "all", 1),
    "400_mentioning_session": Fault(lambda: mcpc.HttpRejection("400 (no session left)", 400), False, "task", 5),
    "409": Fault(lambda: mcpc.HttpRejection("409", 409), False, "task", 5),
    "422": Fault(lambda: mcpc.HttpRejection("422", 422), False, "task", 5),
    "502": Fault(lambda: mcpc.HttpFailure("502", 502), False, "task", 5),
    "503": Fault(lambda: mcpc.HttpFailure("503", 503), False, "task", 5),
    "503_retry_after": Fault(lambda: mcpc.HttpFailure("503", 503, 1), False, "task", 5),
    "504": Fault(lambda: mcpc.HttpFailure("504", 504), False, "task", 5),
    "connection_reset": Fault(lambda: mcpc.ConnectionReset("reset"), False, "task", 5),
    "transient_handshake_failure": Fault(lambda: mcpc.TransientFailure("503"), True, "all", 3),
    "connection_lost": Fault(lambda: mcpc.ConnectionLost("closed"), False, "task", 5),
    "timeout": Fault(lambda: mcpc.Timeout("timed out"), False, "task", 5),
    "internal_error": Fault(lambda: mcpc.InternalError(KeyError()), False, "none", 5),
    "tool_error": Fault(lambda: mcpc.ServerError("session expired", -32603), False, "none", 1),
    "-32022_without_data": Fault(lambda: mcpc.ServerError("card declined", -32022), False, "none", 1),
}
TRANSIENT_REQUEST_FAULTS = ["502", "503", "504", "connection_reset"]


class CallSimulation:
    """Runs one call of `flow`. The step at `fault_index` fails `failure_count` times with `build_error()`.

    `is_handled` says whether the server handles a request that fails. `answer` answers every elicitation request.
    """

    def __init__(
        self, flow, build_error=None, fault_index=None, is_handled=False, failure_count=1, answer=ACCEPT_RESPONSE
    ):
        self.run_counts = collections.Counter()  # by tool stage
        self.sent_steps = []
        params = {"name": "release", "arguments": {}, **({"task": {}} if flow == "legacy_task" else {})}
        self.call = mcpc.Call("tools/call", params)
        self.call.record_request_sent(has_routing_headers=flow.startswith("modern"))
        step = self.call.request
        script_index = 0
        may_have_run = False
        while not isinstance(step, (mcpc.DoneStep, mcpc.FailStep)):
            assert len(self.sent_steps) < 100, "the call has not ended after 100 requests"
            if isinstance(step, mcpc.ElicitStep):
                step = mcpc.advance_call(self.call, mcpc.UserAnswerEvent(answer))
                continue
            self.sent_steps.append(step)
            method, stage, response = FLOWS[flow][script_index]
            is_elicitation_response = method == ELICITATION_RESPONSE
            if is_elicitation_response and isinstance(step, mcpc.SendStep):  # the enclosing request is retried
                assert step.method == "tasks/result"
            else:
                assert getattr(step, "method", ELICITATION_RESPONSE) == method
            should_fail = script_index == fault_index and failure_count > 0
            if (stage and method.startswith("tasks/")) or (flow == "legacy_task" and is_elicitation_response):
                self.run_counts[stage] = 1  # a task's stage runs once, regardless of the number of polls
            elif stage and (is_handled or is_elicitation_response or not should_fail):
                self.run_counts[stage] += 1
            if should_fail:
                failure_count -= 1
                event = mcpc.ErrorEvent(build_error())
            else:
                script_index += 1
                event = response if isinstance(response, mcpc.ElicitationEvent) else mcpc.ResultEvent(response)
            step = mcpc.advance_call(self.call, event)
            assert self.call.may_have_run or not may_have_run, "may_have_run was reset"
            may_have_run = self.call.may_have_run
        self.error = getattr(step, "error", None)
        self.exit_code = self.error.exit_code if self.error else 0


def count_stage_runs(script):
    """Return the run counts by stage if each stage of `script` runs once."""
    return {stage: 1 for _, stage, _ in script if stage}


def compute_expected_outcome(flow, fault_index, fault, is_permanent):
    """Return the expected exit code and the expected run counts by stage."""
    script = FLOWS[flow]
    is_task_request = "task" in flow and fault_index > 0
    is_mid_request = script[fault_index][0] == ELICITATION_RESPONSE
    proves_unhandled = fault.proves_unhandled and not is_mid_request
    is_retried = fault.retry_scope != "none" if is_task_request else proves_unhandled and fault.retry_scope == "all"
    if is_retried and not is_permanent:
        return 0, count_stage_runs(script)
    handled_step_count = fault_index if proves_unhandled and not is_task_request else fault_index + 1
    is_tool_error = fault.exit_code == 1 and not (fault.proves_unhandled if is_task_request else proves_unhandled)
    exit_code = fault.exit_code if fault_index == 0 or is_tool_error else 5
    return exit_code, count_stage_runs(script[:handled_step_count])


def build_header_mismatch_error():
    return mcpc.ServerError("header mismatch", -32020)


def build_url_elicitation_error():
    return mcpc.ServerError("URL elicitation required", -32042, {"elicitations": [URL_ELICITATION]})


def list_retry_delays(call, build_error):
    """Fail each attempt of `call` with `build_error()`. Return the delay before each retry."""
    delays = []
    while isinstance(step := mcpc.advance_call(call, mcpc.ErrorEvent(build_error())), mcpc.SendStep):
        delays.append(step.delay)
        call.record_failed_attempt(sum(delays))
        assert len(delays) < 100
    return delays


@pytest.mark.parametrize("flow", FLOWS)
def test_each_call_stage_runs_once_without_fault(flow):
    simulation = CallSimulation(flow)
    assert simulation.exit_code == 0
    assert simulation.run_counts == count_stage_runs(FLOWS[flow])
    assert len(simulation.sent_steps) == len(FLOWS[flow])


@pytest.mark.parametrize("is_permanent", [False, True], ids=["once", "permanent"])
@pytest.mark.parametrize("flow, fault_index", FLOW_STEPS)
def test_fault_repeats_no_stage_and_sets_accurate_exit_code(flow, fault_index, is_permanent):
    actual_outcomes = {}
    expected_outcomes = {}
    for fault_name, fault in FAULTS.items():
        failure_count = PERMANENT_FAILURE_COUNT if is_permanent else 1
        simulation = CallSimulation(
            flow, fault.build_error, fault_index, is_handled=not fault.proves_unhandled, failure_count=failure_count
        )
        actual_outcomes[fault_name] = (simulation.exit_code, dict(simulation.run_counts))
        expected_outcomes[fault_name] = compute_expected_outcome(flow, fault_index, fault, is_permanent)
        if simulation.run_counts:
            assert simulation.exit_code not in (2, 3, 4), fault_name
        if simulation.error and "task" in flow and fault_index > 0:
            assert "t-1" in simulation.error.message, fault_name
    assert actual_outcomes == expected_outcomes


@pytest.mark.parametrize("fault_index", range(3))
def test_header_mismatch_retries_only_its_round_with_fresh_schema(fault_index):
    simulation = CallSimulation("modern_elicitation", build_header_mismatch_error, fault_index)
    assert simulation.exit_code == 0
    assert simulation.run_counts == {1: 1, 2: 1, 3: 1}
    rejected_step, retry_step = simulation.sent_steps[fault_index : fault_index + 2]
    assert retry_step.params == rejected_step.params
    assert retry_step.recovery_action == mcpc.RecoveryAction.LIST_TOOLS


@pytest.mark.parametrize("fault_index", range(3))
def test_permanent_header_mismatch_is_retried_once(fault_index):
    simulation = CallSimulation(
        "modern_elicitation", build_header_mismatch_error, fault_index, failure_count=PERMANENT_FAILURE_COUNT
    )
    assert simulation.exit_code == (5 if fault_index else 1)
    assert sum(simulation.run_counts.values()) == fault_index
    assert len(simulation.sent_steps) == fault_index + 2


@pytest.mark.parametrize("flow, fault_index", [(flow, index) for flow, index in FLOW_STEPS if "legacy" in flow])
def test_header_mismatch_code_is_tool_error_in_legacy_era(flow, fault_index):
    simulation = CallSimulation(flow, build_header_mismatch_error, fault_index, is_handled=True)
    assert simulation.exit_code == 1
    assert simulation.run_counts == count_stage_runs(FLOWS[flow][: fault_index + 1])


@pytest.mark.parametrize("fault_index", [1, 2, 3])
def test_header_mismatch_during_polling_exits_5(fault_index):
    simulation = CallSimulation("modern_task", build_header_mismatch_error, fault_index)
    assert simulation.exit_code == 5
    assert simulation.run_counts[1] == 1


def test_accepted_url_elicitation_retries_request():
    simulation = CallSimulation("legacy_simple", build_url_elicitation_error, 0)
    assert simulation.exit_code == 0
    assert simulation.run_counts == {1: 1}


def test_declined_url_elicitation_does_not_retry_request():
    simulation = CallSimulation("legacy_simple", build_url_elicitation_error, 0, answer={"action": "decline"})
    assert simulation.exit_code == 1
    assert simulation.run_counts == {}
    assert len(simulation.sent_steps) == 1


def test_url_elicitation_error_after_tool_started_is_not_retried():
    simulation = CallSimulation("legacy_elicitation", build_url_elicitation_error, 1)
    assert simulation.exit_code == 1
    assert simulation.run_counts == {1: 1, 2: 1}


def test_permanent_url_elicitation_error_exceeds_round_limit():
    simulation = CallSimulation("legacy_simple", build_url_elicitation_error, 0, failure_count=PERMANENT_FAILURE_COUNT)
    assert simulation.exit_code == 6
    assert simulation.error.kind == "limit_exceeded"
    assert simulation.run_counts == {}


def test_each_input_round_sends_its_own_state_and_responses():
    sent_steps = CallSimulation("modern_elicitation").sent_steps
    rounds = [(step.params.get("requestState"), step.params.get("inputResponses")) for step in sent_steps]
    assert rounds == [(None, None), ("a", {"q": ACCEPT_RESPONSE}), ("b", {"q": ACCEPT_RESPONSE})]


def test_failed_polls_back_off_and_success_resets_retry_counts():
    simulation = CallSimulation("modern_task", FAULTS["503"].build_error, 1, failure_count=5)
    delays = [step.delay for step in simulation.sent_steps[2:7]]
    assert simulation.exit_code == 0
    assert delays == sorted(set(delays))
    assert simulation.call.retry_counts == {}


@pytest.mark.parametrize("method", ["resources/read", "prompts/get", "tools/list"])
def test_idempotent_request_is_retried_once_after_connection_loss(method):
    call = mcpc.Call(method, {})
    event = mcpc.ErrorEvent(mcpc.ConnectionLost("closed"))
    assert mcpc.advance_call(call, event).method == method
    assert isinstance(mcpc.advance_call(call, event), mcpc.FailStep)


@pytest.mark.parametrize("fault_name", [*TRANSIENT_REQUEST_FAULTS, "transient_handshake_failure"])
@pytest.mark.parametrize("method", ["resources/read", "prompts/get", "tools/list", "ping", mcpc.CONNECT_ONLY_METHOD])
def test_idempotent_request_is_retried_with_exponential_backoff(method, fault_name):
    assert list_retry_delays(mcpc.Call(method, {}), FAULTS[fault_name].build_error) == [0, 0.25, 0.5, 1, 2, 4]


@pytest.mark.parametrize("retry_after, expected_delays", [(3, [3, 3, 3, 3, 3, 4]), (12, [12, 12]), (31, [])])
def test_retry_after_sets_minimum_delay_within_timeout(retry_after, expected_delays):
    call = mcpc.Call("tools/list", {}, max_retry_delay=30)
    assert list_retry_delays(call, lambda: mcpc.HttpFailure("503", 503, retry_after)) == expected_delays


@pytest.mark.parametrize("method", ["tools/call", "vendor/launch"])
@pytest.mark.parametrize("fault_name", TRANSIENT_REQUEST_FAULTS)
def test_retried_handshake_does_not_make_request_retryable(method, fault_name):
    call = mcpc.Call(method, {})
    assert isinstance(mcpc.advance_call(call, mcpc.ErrorEvent(mcpc.TransientFailure("503"))), mcpc.SendStep)
    assert mcpc.advance_call(call, mcpc.ErrorEvent(FAULTS[fault_name].build_error())).error.exit_code == 5


def test_econnrefused_is_retried_only_after_transient_failure():
    call = mcpc.Call("tools/list", {})
    assert list_retry_delays(call, FAULTS["econnrefused"].build_error) == []
    mcpc.advance_call(call, mcpc.ErrorEvent(mcpc.ConnectionReset("reset")))
    assert list_retry_delays(call, FAULTS["econnrefused"].build_error) == [0.25, 0.5, 1, 2, 4]


def test_http_500_is_not_retried():
    assert list_retry_delays(mcpc.Call("tools/list", {}), lambda: mcpc.HttpFailure("500", 500)) == []


def test_unknown_method_is_not_treated_as_idempotent():
    step = mcpc.advance_call(mcpc.Call("vendor/launch", {}), mcpc.ErrorEvent(mcpc.HttpRejection("400", 400)))
    assert step.error.exit_code == 5
    assert step.error.kind == "http_error"
