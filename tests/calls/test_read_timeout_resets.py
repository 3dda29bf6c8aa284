"""A call's own progress and response data reset its read timeout. Other traffic does not."""

import json
import time

import pytest
from harness import retry_with_longer_timeout
from servers.elicitation_setup import build_work_arguments, configure_elicitation_server
from servers.faulty_peers import FaultyHttp, FaultyStdio, assert_short_error

TIMEOUT_MESSAGE = "no response to"


@pytest.fixture
def server(cli, tmp_path):
    server = FaultyStdio(tmp_path / "server")
    cli.configure(s=server.entry)
    return server


def assert_call_outlasts_timeout(cli, *arguments):
    """Assert that a call of 20 steps succeeds, although the `pause` after each makes it last twice the timeout."""

    def run_attempt(timeout):
        result = cli("call", "s", *arguments, f"pause:={timeout / 10}", "-t", timeout, exit_code=None)
        return TIMEOUT_MESSAGE not in result.stderr and result

    result = retry_with_longer_timeout(run_attempt)
    assert result.exit_code == 0
    assert result.stdout == "done\n"
    assert result.stderr == ""


def sleep_for_pause_argument(request):
    time.sleep(request.message["params"]["arguments"]["pause"])


def test_progress_resets_timeout(cli, server):
    assert_call_outlasts_timeout(cli, "progress", "steps:=20")


def test_progress_from_modern_server_resets_timeout(cli_with_daemon):
    def run_attempt(timeout):
        notifications = [{"progress": step} for step in range(20)]
        arguments = build_work_arguments(*notifications, pause=timeout / 10)
        result = cli_with_daemon(*arguments, "-t", timeout, exit_code=None)
        return TIMEOUT_MESSAGE not in result.stderr and result

    configure_elicitation_server(cli_with_daemon, "modern")
    result = retry_with_longer_timeout(run_attempt)
    assert result.exit_code == 0
    assert result.parse_json() == "done"


def test_progress_on_event_stream_resets_timeout(cli):
    def send_progress_then_response(request):
        progress_token = request.message["params"]["_meta"]["progressToken"]
        for step in range(20):
            params = {"progressToken": progress_token, "progress": step}
            notification = {"jsonrpc": "2.0", "method": "notifications/progress", "params": params}
            request.send_event(json.dumps(notification).encode())
            sleep_for_pause_argument(request)
        request.send_event(request.build_response())

    with FaultyHttp("modern") as http_server:
        cli.configure(s=http_server.entry)
        http_server.set_fault("tools/call", send_progress_then_response)
        assert_call_outlasts_timeout(cli, "work")


def test_response_data_resets_timeout_but_keep_alive_comments_do_not(cli):
    def send_slow_body(request):
        for _ in range(20):
            request.send_chunks(b" " * 100_000, content_type="application/json")
            sleep_for_pause_argument(request)
        request.send_chunks(request.build_response(), b"")

    def send_keep_alive_comments(request):
        while True:
            request.send_chunks(b": ping\n\n")
            time.sleep(0.05)

    with FaultyHttp("modern") as http_server:
        cli.configure(s=http_server.entry)
        http_server.set_fault("tools/call", send_slow_body)
        assert_call_outlasts_timeout(cli, "work")
        http_server.set_fault("tools/call", send_keep_alive_comments)
        assert_short_error(cli.run_until_timeout("call", "s", "work"), TIMEOUT_MESSAGE, "tools/call")


def test_logs_and_progress_of_other_calls_do_not_reset_timeout(cli, server):
    def run_attempt(timeout):
        cli.configure(s={**server.entry, "timeout": timeout})
        result = cli("call", "s", "flood_notifications", exit_code=None)
        assert_short_error(result, TIMEOUT_MESSAGE, f"within {timeout:g} s")
        return result.exit_code != 3 and result

    assert retry_with_longer_timeout(run_attempt).exit_code == 5


def test_printed_log_messages_do_not_reset_timeout(cli_without_daemon, modern_server):
    log_messages = [{"level": "info", "data": "alive"}] * 500
    result = cli_without_daemon.run_until_timeout(*build_work_arguments(*log_messages, pause=0.1), "-v", "--json")
    result.assert_error_kind("timeout")


def test_response_received_while_stderr_blocks_does_not_time_out(cli, server):
    log_line = json.dumps({"jsonrpc": "2.0", "method": "notifications/message", "params": {"data": "x " * 2**19}})
    response_line = '{"jsonrpc": "2.0", "id": ID, "result": {"structuredContent": 1}}'
    (cli.cwd / "lines").write_text(f"{log_line}\n{response_line}")

    def run_attempt(timeout):
        process = cli.start("call", "s", "verbatim", "line@=lines", "-v", "-t", timeout)
        if b"x x x" not in process.stderr.read(1000):
            return None
        time.sleep(timeout + 0.2)  # outlasts -t, while mcpc is blocked writing the rest of the log line
        stdout, _ = process.communicate(timeout=60)
        return stdout, process.returncode

    stdout, exit_code = retry_with_longer_timeout(run_attempt)
    assert stdout == b"1\n"
    assert exit_code == 0
