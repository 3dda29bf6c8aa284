"""--retry repeats a request that did not run, and a read-only one whose outcome is unknown, but never a write."""

import json
import re
import signal

import pytest
from harness import build_timers_env, find_free_port
from servers.faulty_peers import FaultyHttp, Request

import mcpc

SCHEMA = {"type": "object"}
TOOLS = [
    {"name": "read", "inputSchema": SCHEMA, "annotations": {"readOnlyHint": True}},
    {"name": "write", "inputSchema": SCHEMA, "annotations": {"idempotentHint": True, "destructiveHint": False}},
]


def respond_with(status, **headers):
    return lambda request: request.reply(status, **headers)


def respond_with_result(result):
    return lambda request: request.reply(200, request.build_response(result=result))


def set_call_handlers(server, *handlers):
    """Handle the next tool calls with `handlers`, one each, and later ones as a conforming server does."""
    handler_iterator = iter(handlers)
    server.set_fault("tools/call", lambda request: next(handler_iterator, Request.handle_default)(request))


def list_call_arguments(server):
    return [request.message["params"]["arguments"] for request in server.list_calls()]


@pytest.fixture
def server():
    with FaultyHttp("modern") as server:
        server.set_fault("tools/list", respond_with_result({"tools": TOOLS}))
        yield server


@pytest.fixture
def cli(cli, server):
    cli.configure(s=server.entry)
    return cli


@pytest.fixture
def local_cli(cli_without_daemon, server):
    """Return a runner for behavior that does not depend on the daemon."""
    cli_without_daemon.configure(s=server.entry)
    return cli_without_daemon


def test_unreachable_server_is_retried_with_doubling_delay(local_cli):
    local_cli.configure(s={"url": f"http://127.0.0.1:{find_free_port()}/mcp"})
    result = local_cli("call", "s", "write", "--retry", 3, exit_code=3, env=build_timers_env(backoff=0.025))
    progress = re.findall(r"retry (\d) of 3 in ([\d.]+) s", result.stderr)
    assert [number for number, _ in progress] == ["1", "2", "3"]
    assert [float(delay) for _, delay in progress] == pytest.approx([0.1, 0.2, 0.4], rel=0.3)
    assert result.stderr.count("error: ") == 1


def test_write_to_server_that_failed_to_start_runs_once(cli, recorder):
    fail_path = recorder.directory / "fail"
    fail_path.write_text("not ready")
    cli.configure(s=recorder.entry)
    process = cli.start("call", "s", "echo", "text=a", "--retry", 20)
    assert b"retry 1 of 20" in process.stderr.readline()
    fail_path.unlink()
    stdout, _ = process.communicate(timeout=60)
    assert json.loads(stdout) == {"text": "a"}
    assert len(recorder.list_calls()) == 1


@pytest.mark.parametrize("fault", [respond_with(503), Request.drop_connection], ids=["503", "disconnect"])
def test_unknown_outcome_is_retried_only_for_read_only_tool(cli, server, fault):
    set_call_handlers(server, fault, fault)
    cli("call", "s", "write", "--retry", 3, exit_code=5)
    assert len(server.list_calls()) == 1
    assert cli("call", "s", "read", "-", "--retry", 3, input='{"a": 1}').stdout == "done\n"
    assert list_call_arguments(server) == [{}, {"a": 1}, {"a": 1}]


@pytest.mark.parametrize(
    "command",
    ["call s unlisted --no-check", "request s tools/call name=write", "request s vendor/write"],
)
def test_request_of_unknown_effect_is_not_repeated(local_cli, server, command):
    server.set_fault("tools/call", respond_with(500))
    server.set_fault("vendor/write", respond_with(500))
    local_cli(*command.split(), "--retry", 3, exit_code=5)
    assert len(server.list_calls() + server.list_received("vendor/write")) == 1


def test_write_is_not_repeated_if_its_second_round_is_rejected(local_cli, server):
    first_round = respond_with_result({"resultType": "input_required", "requestState": "started"})
    set_call_handlers(server, first_round, respond_with(404))
    local_cli("call", "s", "write", "--retry", 3, exit_code=5)
    assert len(server.list_calls()) == 2


def test_retry_count_limits_attempts(local_cli, server):
    server.set_fault("tools/call", respond_with(500))
    local_cli("call", "s", "read", "--retry", 0, exit_code=5)
    assert len(server.list_calls()) == 1
    local_cli("call", "s", "read", "--retry", 2, exit_code=5)
    assert len(server.list_calls()) == 4


def test_tool_error_is_not_retried(local_cli, server):
    set_call_handlers(server, respond_with_result({"content": [], "isError": True}))
    local_cli("call", "s", "read", "--retry", 3, exit_code=1)
    assert len(server.list_calls()) == 1


@pytest.mark.parametrize(
    "error",
    [
        mcpc.SessionRejected("lost"),
        mcpc.LoginRequired("expired"),
        mcpc.UsageError("invalid"),
        mcpc.Timeout("detached").replace(call_id="c1234567"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_error_that_requires_the_caller_is_not_retryable(error):
    assert not mcpc.is_retryable(error, is_repeatable=True)


def test_each_batch_line_is_retried_separately(cli, server):
    set_call_handlers(server, respond_with(500), respond_with(500), Request.handle_default, respond_with(500))
    tool_names = ["write", "read", "read"]
    requests = [{"server": "s", "tool": name, "arguments": {"index": index}} for index, name in enumerate(tool_names)]
    output = cli("batch", "--retry", 1, input="\n".join(map(json.dumps, requests)), exit_code=1).stdout
    assert ["result" in json.loads(line) for line in output.splitlines()] == [False, True, True]
    assert [arguments["index"] for arguments in list_call_arguments(server)] == [0, 1, 1, 2, 2]


def test_only_failed_page_is_repeated(local_cli, server):
    first_page = respond_with_result({"content": [], "structuredContent": {"items": [1], "next": "b"}})
    last_page = respond_with_result({"content": [], "structuredContent": {"items": [2]}})
    set_call_handlers(server, first_page, respond_with(500), last_page)
    result = local_cli("call", "s", "read", "--paginate", "cursor=next", "-q", "items", "--retry", 1)
    assert re.findall(r"\d", result.stdout) == ["1", "2"]
    assert list_call_arguments(server) == [{}, {"cursor": "b"}, {"cursor": "b"}]


@pytest.mark.parametrize("command", ["list-tools s", "lock"])
def test_listing_is_retried(local_cli, server, command):
    server.set_fault_once("tools/list", respond_with(500))
    assert "retry 1 of 1" in local_cli(*command.split(), "--retry", 1).stderr


def test_retry_after_sets_delay_and_sigint_ends_it(cli, server):
    set_call_handlers(server, respond_with(429, Retry_After=50))
    process = cli.start("call", "s", "write", "--retry", 1, "-t", 20)
    assert b"retry 1 of 1 in 50 s" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=40)
    assert process.returncode == -signal.SIGINT
    assert len(server.list_calls()) == 1


def test_delay_beyond_wait_limit_of_agent_is_not_awaited(cli, server):
    set_call_handlers(server, respond_with(429, Retry_After=100))
    result = cli("call", "s", "write", "--retry", 1, exit_code=3, env={"CLAUDECODE": "1"})
    assert "retry 1 of 1" not in result.stderr
