"""The daemon's limits on the number of detached calls, and on the number and size of their results."""

from harness import build_timers_env
from servers.elicitation_setup import CONFIRM_FORM, build_ask_arguments, build_work_arguments

import mcpc


def test_count_limit_evicts_read_results_then_oldest(in_process_daemon, monkeypatch):
    monkeypatch.setattr(mcpc, "MAX_RETAINED_RESULTS", 2)
    oldest_call_id = in_process_daemon.create_unread_result(*build_work_arguments())
    read_call_id = in_process_daemon.create_unread_result(*build_work_arguments())
    in_process_daemon.run("wait", read_call_id)

    third_call_id = in_process_daemon.create_unread_result(*build_work_arguments())
    in_process_daemon.run("wait", read_call_id, exit_code=5, kind="result_expired")
    assert in_process_daemon.run("calls").stderr == ""

    fourth_call_id = in_process_daemon.create_unread_result(*build_work_arguments())
    result = in_process_daemon.run("wait", oldest_call_id, exit_code=5, kind="result_expired")
    assert "2 results" in result.message
    listing = in_process_daemon.run("calls", "--json")
    assert [row["call"] for row in listing.parse_json()] == [third_call_id, fourth_call_id]
    assert listing.stderr.startswith("warning: ")
    assert "1 unread result" in listing.stderr
    assert oldest_call_id in in_process_daemon.get_log()


def test_size_limit_retains_newest_result_and_unfinished_calls(in_process_daemon, monkeypatch):
    monkeypatch.setattr(mcpc, "MAX_RETAINED_BYTES", 1000)
    large_result_arguments = build_work_arguments(
        outcome={"result": {"content": [{"type": "text", "text": "x" * 2000}]}}
    )
    eliciting_call_id = in_process_daemon.detach_call(*build_ask_arguments(CONFIRM_FORM))
    older_call_id = in_process_daemon.create_unread_result(*large_result_arguments)
    newer_call_id = in_process_daemon.create_unread_result(*large_result_arguments)
    in_process_daemon.run("wait", eliciting_call_id, exit_code=6, kind="input_required")
    in_process_daemon.run("wait", older_call_id, exit_code=5, kind="result_expired")
    in_process_daemon.run("wait", newer_call_id)


def test_detached_call_limit_loses_no_call(in_process_daemon, modern_server, monkeypatch):
    monkeypatch.setattr(mcpc, "MAX_DETACHED_CALLS", 1)
    call_id = in_process_daemon.detach_call(*build_ask_arguments(CONFIRM_FORM))
    in_process_daemon.run("wait", call_id, exit_code=6, kind="input_required")

    in_process_daemon.run(*build_work_arguments(), "--detach", exit_code=2, kind="limit_exceeded")
    assert len(modern_server.list_calls()) == 1

    elicitation = in_process_daemon.run(*build_ask_arguments(CONFIRM_FORM), exit_code=6, kind="input_required")
    assert "cancelled" in elicitation.message

    slow_call_arguments = build_work_arguments({"level": "info"}, pause=0.4)
    assert in_process_daemon.run(*slow_call_arguments, env=build_timers_env(wait=0.05)).stdout == '"done"\n'

    in_process_daemon.run("cancel", call_id)
    in_process_daemon.detach_call(*build_work_arguments())
