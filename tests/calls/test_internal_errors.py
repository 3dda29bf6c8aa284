"""An unexpected exception inside mcpc is reported, with an exit code that says whether the tool may have run."""

import json

import pytest
from servers.elicitation_setup import build_work_arguments
from servers.faulty_peers import FaultyHttp

import mcpc

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
TRACEBACK_HEADER = "Traceback (most recent call last):"
BATCH_LINE = json.dumps({"server": "s", "tool": "work"}) + "\n"


def inject_exception(monkeypatch, owner, name, exception, condition=lambda *arguments: True):
    """Patch the function `name` of `owner` to raise `exception` if its positional arguments satisfy `condition`."""
    original_function = getattr(owner, name)

    def raise_or_delegate(*arguments, **keyword_arguments):
        if condition(*arguments):
            raise exception
        return original_function(*arguments, **keyword_arguments)

    monkeypatch.setattr(owner, name, raise_or_delegate)


def has_tool_result(*arguments):
    return '"done' in repr(arguments)


def is_tool_call_response(transport, response, body, pending_request):
    return pending_request.method == "tools/call"


@pytest.mark.parametrize(
    "exception",
    [OSError(24, "Too many open files"), mcpc.UsageError("injected"), mcpc.Unreachable("injected")],
    ids=["OSError", "UsageError", "Unreachable"],
)
@pytest.mark.parametrize("function_name", ["advance_call", "render_result"])
def test_exception_after_send_exits_5(in_process_daemon, modern_server, monkeypatch, function_name, exception):
    inject_exception(monkeypatch, mcpc, function_name, exception, has_tool_result)
    result = in_process_daemon.run(*build_work_arguments(), exit_code=5)
    assert "may have run" in result.stderr
    assert len(modern_server.list_calls()) == 1
    call_id = in_process_daemon.detach_call(*build_work_arguments())
    in_process_daemon.run("wait", call_id, exit_code=5)


def test_os_error_before_send_exits_2(in_process_daemon, modern_server, monkeypatch):
    inject_exception(monkeypatch, mcpc.Tool, "validate_arguments", OSError(24, "Too many open files"))
    result = in_process_daemon.run(*build_work_arguments(), exit_code=2, kind="file_error")
    assert "Too many open files" in result.message
    assert modern_server.list_calls() == []


@pytest.mark.parametrize(
    "owner, name, condition",
    [
        (mcpc, "advance_call", has_tool_result),
        (mcpc.Channel, "_route_response", has_tool_result),
        (mcpc.Handshake, "run", lambda *arguments: True),
    ],
    ids=["command_thread", "reader_thread", "startup_thread"],
)
@pytest.mark.parametrize(
    "arguments, stdin_text, expected_exit_codes",
    [(build_work_arguments(), "work\n", [5]), (["batch"], BATCH_LINE, [1, 5]), (["connect", "s"], "work\n", [5])],
    ids=["call", "batch", "prompt"],
)
def test_internal_error_on_any_thread_is_reported_logged_and_traced(
    in_process_daemon, monkeypatch, owner, name, condition, arguments, stdin_text, expected_exit_codes
):
    inject_exception(monkeypatch, owner, name, KeyError("hunter2"), condition)
    result = in_process_daemon.run(arguments[0], "--trace", *arguments[1:], input=stdin_text, exit_code=None)
    assert result.exit_code in expected_exit_codes
    assert "internal error: KeyError" in result.stdout + result.stderr
    for output_text in (result.stderr, in_process_daemon.get_log()):
        assert TRACEBACK_HEADER in output_text
        assert "in raise_or_delegate" in output_text
    assert "hunter2" not in in_process_daemon.get_log()


def test_internal_error_is_one_line_without_trace(in_process_daemon, monkeypatch):
    inject_exception(monkeypatch, mcpc, "advance_call", KeyError("injected"), has_tool_result)
    result = in_process_daemon.run(*build_work_arguments(), exit_code=5)
    assert result.stdout == ""
    assert result.stderr == "error: internal error: KeyError: 'injected'; the request may have run\n"


def test_internal_error_on_http_request_thread_is_reported(in_process_daemon, monkeypatch):
    transport_class = mcpc.StreamableHttpTransport
    inject_exception(monkeypatch, transport_class, "_handle_response_body", KeyError(), is_tool_call_response)
    with FaultyHttp("modern") as http_server:
        in_process_daemon.run("call", http_server.url, "work", exit_code=5, kind="internal_error")
    assert http_server.execution_count == 1
    assert TRACEBACK_HEADER in in_process_daemon.get_log()


@pytest.mark.parametrize("does_cleanup_fail", [False, True], ids=["cleanup_succeeds", "cleanup_fails"])
def test_internal_error_in_detached_call_is_logged_and_reported(
    in_process_daemon, monkeypatch, release_path, does_cleanup_fail
):
    call_id = in_process_daemon.detach_call(*build_work_arguments(until=release_path))
    inject_exception(monkeypatch, mcpc, "advance_call", KeyError(), has_tool_result)
    if does_cleanup_fail:
        inject_exception(monkeypatch, mcpc.RequestExecutor, "cancel", KeyError())
    release_path.touch()
    result = in_process_daemon.run("wait", call_id, "--trace", "-t", "15", exit_code=5, kind="internal_error")
    assert TRACEBACK_HEADER in result.stderr
    assert TRACEBACK_HEADER in in_process_daemon.get_log()
