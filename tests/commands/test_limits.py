"""A response that exceeds a limit is rejected in bounded memory and CPU time, and the error names the limit."""

import json
import shutil
import zlib

import pytest
from servers.faulty_peers import FaultyHttp, FaultyStdio

MIB = 1 << 20
RESPONSE_PREFIX = '{"jsonrpc": "2.0", "id": ID, "result": {"structuredContent": '


@pytest.fixture
def limited_cli(cli):
    """A `CliRunner` whose processes, including the daemon, are limited to 768 MiB of data and 50 s of CPU time."""
    cli.mcpc_command = ["/bin/sh", "-c", 'ulimit -d 786432 && ulimit -t 50 && exec "$@"', "sh", *cli.mcpc_command]
    yield cli
    if daemon_directory := cli.use_daemon and cli("daemon", "status", "--json").parse_json().get("folder"):
        cli("daemon", "stop")
        shutil.rmtree(daemon_directory)  # the path depends on the resource limits, so the harness cannot find it


@pytest.fixture
def server(limited_cli, tmp_path):
    server = FaultyStdio(tmp_path / "server")
    limited_cli.configure(s=server.entry)
    return server


@pytest.fixture
def http_server(limited_cli):
    with FaultyHttp("modern") as http_server:
        limited_cli.configure(s=http_server.entry)
        yield http_server


def call_verbatim(cli, exit_code, kind=None, **arguments):
    return cli("call", "s", "verbatim", json.dumps(arguments), "-t", "600", exit_code=exit_code, kind=kind)


def assert_short_json_error(result, expected_text):
    """Assert that `result` has an empty stdout and a short error that names the server and `expected_text`."""
    assert result.stdout == ""
    assert len(result.stderr) < 500
    assert "server 's'" in result.message
    assert expected_text in result.message


def test_endless_line_is_rejected_and_server_is_stopped(limited_cli, server):
    result = call_verbatim(limited_cli, 5, "limit_exceeded", line=RESPONSE_PREFIX + '"', repeat="x", times=2**40)
    assert_short_json_error(result, "256 MiB")
    server.wait_until_exited()
    assert len(server.list_calls()) == 1


@pytest.mark.parametrize("id_position", ["first", "last"])  # the TypeScript SDK writes the id last
def test_oversized_response_fails_call_and_keeps_session(cli_with_daemon, tmp_path, id_position):
    server = FaultyStdio(tmp_path / "server")
    cli_with_daemon.configure(s={**server.entry, "persistent": True})
    cli_with_daemon("session", "start", "s")
    cli_with_daemon("call", "s", "echo", "{}")
    request_id = server.list_received("tools/call")[0]["id"] + 1
    prefix, suffix = {
        "first": (RESPONSE_PREFIX + '"', '"}}\n'),
        "last": ('{"result": {"a": "', f'"}}, "id": {request_id}}}\n'),
    }[id_position]
    result = call_verbatim(cli_with_daemon, 5, "limit_exceeded", line=prefix, repeat="x", times=257 * MIB, end=suffix)
    assert_short_json_error(result, "256 MiB")
    result = cli_with_daemon("call", "s", "echo", '{"n": 1}')
    assert result.parse_json() == {"n": 1}
    assert result.stderr == ""
    assert len(server.list_pids()) == 1


def send_endless_gzip(request):
    """Send a highly compressed body that never ends."""
    compressor = zlib.compressobj(wbits=31)
    first_block = compressor.compress(b" " * MIB) + compressor.flush(zlib.Z_FULL_FLUSH)
    repeated_block = compressor.compress(b" " * MIB) + compressor.flush(zlib.Z_FULL_FLUSH)
    request.send_chunks(first_block, content_type="application/json", Content_Encoding="gzip")
    while True:
        request.send_chunks(repeated_block)


def send_endless_event(request):
    while True:
        request.send_chunks(b"data: %s\n" % (b" " * MIB))


def send_huge_content_length(request):
    request.reply(200, Content_Length=2**40)
    request.wait_for_disconnect()


@pytest.mark.parametrize("fault", [send_endless_gzip, send_endless_event, send_huge_content_length])
def test_oversized_http_response_is_rejected(limited_cli, http_server, fault):
    http_server.set_fault("tools/call", fault)
    result = limited_cli("call", "s", "work", "-t", "600", exit_code=5, kind="limit_exceeded")
    assert_short_json_error(result, "256 MiB")
    assert len(http_server.list_calls()) == 1


def test_endless_error_page_is_truncated(limited_cli, http_server):
    def send_endless_page(request):
        request.start_response(502, "text/plain", Connection="close")
        while True:
            request.wfile.write(b"bad gateway " * 10_000)

    http_server.set_fault("tools/call", send_endless_page)
    result = limited_cli("call", "s", "work", "-t", "600", exit_code=5, kind="http_error")
    assert_short_json_error(result, "HTTP 502")


def test_nesting_is_limited_to_200_levels(limited_cli, server):
    def build_nested_response(depth):
        array_depth = depth - 2  # the message and its result are the first two levels
        return RESPONSE_PREFIX + "[" * array_depth + "]" * array_depth + "}}"

    assert call_verbatim(limited_cli, 0, line=build_nested_response(200)).stdout == "[" * 198 + "]" * 198 + "\n"
    result = call_verbatim(limited_cli, 5, "limit_exceeded", line=build_nested_response(201))
    assert_short_json_error(result, "200 levels")
    result = call_verbatim(limited_cli, 5, "limit_exceeded", line=RESPONSE_PREFIX, repeat='{"a":[', times=10**6)
    assert_short_json_error(result, "200 levels")
    assert len(server.list_calls()) == 3


def test_nesting_limit_applies_to_sse_transport(limited_cli, http_server):
    def send_nested_event(request):
        request.reply(202)
        request.send_event(b'{"result":' * 10**5)

    http_server.era = "sse"
    http_server.set_fault("tools/call", send_nested_event)
    result = limited_cli("call", "s", "work", "-t", "600", exit_code=5, kind="limit_exceeded")
    assert_short_json_error(result, "200 levels")


def test_pagination_follows_every_cursor_including_empty_string(limited_cli, server):
    server.set_behavior(cursors=["a", "", "0"])
    tools = limited_cli("list-tools", "s", "--json").parse_json()
    assert [tool["name"] for tool in tools] == [f"on_page_{index}" for index in range(4)]
    assert [message["params"].get("cursor") for message in server.list_received("tools/list")] == [None, "a", "", "0"]


def test_pagination_stops_when_repeated_cursor_adds_no_items(limited_cli, server):
    server.set_behavior(cursors=["a", "b", "a"])
    assert limited_cli("list-tools", "s").stdout == "on_page_0()\non_page_1()\non_page_2()\n"
    assert len(server.list_received("tools/list")) == 4


def test_endless_pagination_is_rejected(limited_cli, server):
    server.set_behavior(cursors="endless")
    assert_short_json_error(limited_cli("list-tools", "s", exit_code=1, kind="limit_exceeded"), "10000 pages")


def test_input_rounds_are_limited_to_20(limited_cli, server):
    server.set_behavior("modern")
    assert limited_cli("call", "s", "require_input", "rounds:=20").stdout == "done\n"
    assert [call.get("requestState") for call in server.list_calls()] == [None, *map(str, range(1, 21))]
    result = limited_cli("call", "s", "require_input", "rounds:=21", exit_code=6, kind="limit_exceeded")
    assert_short_json_error(result, "20 input rounds")


def test_redirects_are_limited_to_10(limited_cli, http_server):
    def build_redirect_fault(redirect_count):
        def handle_request(request):
            followed_count = int(request.path.partition("?")[2] or 0)
            if followed_count < redirect_count:
                request.reply(307, Location=f"/mcp?{followed_count + 1}")
            else:
                request.reply(200, request.build_response())

        return handle_request

    http_server.set_fault("tools/call", build_redirect_fault(11))
    assert_short_json_error(limited_cli("call", "s", "work", exit_code=3, kind="http_error"), "10 redirects")
    http_server.set_fault("tools/call", build_redirect_fault(10))
    assert limited_cli("call", "s", "work").stdout == "done\n"
    assert len(http_server.list_calls()) == 11 + 11
