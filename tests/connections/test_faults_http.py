"""A faulty HTTP server produces the correct result or a short error, and no tool runs twice."""

import contextlib
import email.utils
import gzip
import json
import threading
import time
import zlib

import pytest
from connections.error_assertions import assert_short_json_error
from harness import find_free_port, wait_until
from servers.faulty_peers import FaultyHttp, Request, assert_short_error
from servers.oauth_mock import PublicServer, Site

ERROR_PAGE = b"<!doctype html><html><title>502 Bad Gateway</title>" + b"<p>Something went wrong.</p>\n" * 2000
AUTHORIZATION = "Bearer not-a-real-token"
EVENT_STREAM = "text/event-stream"


@pytest.fixture
def server(cli):
    with FaultyHttp() as server:
        cli.configure(s=server.entry)
        yield server


def call_tool(cli, *arguments, **options):
    return cli("call", "s", "work", *arguments, **options)


def call_with_fault(cli, server, fault, **options):
    """Call the tool with `fault` applied to `tools/call`, assert that it is sent once, and return the result."""
    server.set_fault("tools/call", fault)
    previous_call_count = len(server.list_calls())
    result = call_tool(cli, **options)
    assert len(server.list_calls()) == previous_call_count + 1, result
    return result


def assert_call_succeeds(cli, server, fault):
    result = call_with_fault(cli, server, fault)
    assert result.stdout == "done\n"
    assert result.stderr == ""


def assert_call_fails(cli, server, fault, *expected_substrings, exit_code, kind):
    """Assert that `fault` causes a short error of `kind` that names `expected_substrings`."""
    assert_short_json_error(call_with_fault(cli, server, fault, exit_code=exit_code, kind=kind), *expected_substrings)


def send_bad_gateway(request):
    request.reply(502, ERROR_PAGE, "text/html")


def build_response_event(request):
    return b"data: %s\n\n" % request.build_response()


def build_tool_list_event(request):
    return b"data: %s\n\n" % request.build_response(result={"tools": [{"name": "work"}]})


def split_into_bytes(data):
    return [bytes([byte]) for byte in data]


# ---- Bodies and streams ----


def test_every_valid_event_framing_is_parsed_byte_by_byte(cli, server):
    def build_fault(template):
        def send_framed_response(request):
            response_head, response_tail = request.build_response().split(b",", 1)
            body = template.replace(b"HEAD", response_head + b",").replace(b"TAIL", response_tail)
            request.send_chunks(*split_into_bytes(body), b"")

        return send_framed_response

    templates = [
        b"\xef\xbb\xbfdata:HEADTAIL\r\r",
        b"event: message\r\ndata: HEAD\r\ndata\r\n: a comment\r\ndata: TAIL\r\n\r\n",
        b':\n\nid: 1\nretry: 9\ndata:\n\nevent: other\ndata: HEAD"result": {}}\n\nx: y\ndata:  HEADTAIL\revent:\n\r\n',
    ]
    for template in templates:
        assert_call_succeeds(cli, server, build_fault(template))


def test_stream_may_end_by_content_length_or_close(cli, server):
    def send_with_length(request):
        request.reply(200, build_response_event(request), EVENT_STREAM)

    def send_with_length_and_close(request):
        request.reply(200, build_response_event(request), EVENT_STREAM, Connection="close")

    def send_with_close(request):
        request.start_response(200, "Text/Event-Stream; charset=utf-8", Connection="close")
        request.wfile.write(build_response_event(request))

    def send_tool_list(request):
        request.reply(200, build_tool_list_event(request), EVENT_STREAM, Connection="close")

    server.set_fault("tools/list", send_tool_list)
    assert_call_succeeds(cli, server, send_with_length)
    assert_call_succeeds(cli, server, send_with_length_and_close)
    assert_call_succeeds(cli, server, send_with_close)


def test_stream_left_open_after_response_is_closed_without_delay(cli, server):
    def send_tool_list(request):
        request.send_chunks(build_tool_list_event(request))
        request.wait_for_disconnect()

    def send_response_and_keepalives(request):
        with contextlib.suppress(OSError):
            request.send_event(request.build_response())
            while True:
                request.send_chunks(b": ping\n\n")
                time.sleep(0.05)  # the keepalive interval
        request.wait_for_disconnect()

    server.set_fault("tools/list", send_tool_list)
    server.set_fault("tools/call", send_response_and_keepalives)
    assert call_tool(cli, "-t", "600").stdout == "done\n"
    wait_until(lambda: {"tools/list", "tools/call"} <= set(server.disconnected_methods))
    assert not server.list_received("notifications/cancelled")


def test_gzip_is_decompressed_from_bodies_and_open_streams(cli, server):
    def send_large_body(request):
        request.reply(200, gzip.compress(b" " * 2**20 + request.build_response()), Content_Encoding="gzip")

    def send_two_members(request):
        body = gzip.compress(request.build_response()[:9]) + gzip.compress(request.build_response()[9:])
        request.reply(200, body, Content_Encoding="gzip")

    def send_open_stream(request):
        compressor = zlib.compressobj(wbits=31)
        compressed_event = compressor.compress(build_response_event(request)) + compressor.flush(zlib.Z_SYNC_FLUSH)
        request.send_chunks(*split_into_bytes(compressed_event), Content_Encoding="gzip")
        request.wait_for_disconnect()

    assert_call_succeeds(cli, server, send_large_body)
    assert_call_succeeds(cli, server, send_two_members)
    assert_call_succeeds(cli, server, send_open_stream)
    assert "gzip" in server.list_calls()[0].headers["Accept-Encoding"]


def test_interim_responses_are_skipped(cli, server):
    def send_interim_responses(request):
        request.wfile.write(b"HTTP/1.1 102 Processing\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n")
        request.handle_default()

    assert_call_succeeds(cli, server, send_interim_responses)


def test_unknown_id_and_request_with_same_id_are_not_the_response(cli, server):
    def send_unrelated_messages(request):
        request.send_event(request.build_response(id=999, result={}))
        request.send_event(request.build_response(method="ping"))
        wait_until(lambda: server.list_received("POST"))
        request.send_event(request.build_response())
        request.send_chunks(b"")

    assert_call_succeeds(cli, server, send_unrelated_messages)
    call_id = server.list_calls()[0].message["id"]
    assert server.list_received("POST")[0].message == {"jsonrpc": "2.0", "id": call_id, "result": {}}


# ---- Failures after the call was sent ----


@pytest.mark.parametrize("era", ["legacy", "modern"])
def test_disconnect_after_call_was_sent_is_not_retried(cli, server, era):
    def disconnect_in_body(request):
        request.reply(200, request.build_response()[:20], Content_Length=99)
        request.drop_connection()

    def disconnect_in_event(request):
        request.send_chunks(b"data: %s\n" % request.build_response()[:-1])
        request.drop_connection()

    def send_empty_stream(request):
        request.send_chunks(b": nothing\n\n", b"")

    server.era = era
    for fault in (Request.drop_connection, disconnect_in_body, disconnect_in_event, send_empty_stream):
        assert_call_fails(cli, server, fault, exit_code=5, kind="connection_lost")
        assert_short_error(call_with_fault(cli, server, fault, exit_code=5), "may have run")


def test_non_mcp_response_leaves_outcome_unknown(cli, server):
    def send_invalid_gzip(request):
        request.reply(200, b"\x1f\x8b" + request.build_response(), Content_Encoding="gzip")

    for fault, kind in (
        (send_bad_gateway, "http_error"),
        (lambda request: request.reply(503, Retry_After=0), "http_error"),
        (lambda request: request.reply(200, b"OK", "text/plain"), "invalid_response"),
        (send_invalid_gzip, "invalid_response"),
        (lambda request: request.wfile.write(b"hello\r\n\r\n"), "connection_lost"),
        (lambda request: request.reply(303, Location="/done"), "http_error"),
    ):
        assert_call_fails(cli, server, fault, exit_code=5, kind=kind)
    result = call_with_fault(cli, server, send_bad_gateway, exit_code=5)
    assert_short_error(result, "server 's' returned HTTP 502 for tools/call", "HTML page '502 Bad Gateway'")
    assert "<" not in result.stderr


def test_error_with_request_id_is_the_response_for_any_status(cli, server):
    error = {"code": -32603, "message": "the browser session crashed"}
    for status in (200, 400, 500):

        def send_error(request, status=status):
            request.reply(status, request.build_response(error=error))

        assert_call_fails(cli, server, send_error, error["message"], exit_code=1, kind="server_error")


def test_tool_list_is_retried_after_disconnect(cli, server):
    server.set_fault_once("tools/list", Request.drop_connection)
    assert call_tool(cli).stdout == "done\n"
    assert len(server.list_received("tools/list")) == 3  # one of them validates the session
    assert server.execution_count == 1


def test_failure_before_call_reports_that_nothing_ran(cli, server):
    for method in ("initialize", "tools/list"):
        server.faults = {method: send_bad_gateway}
        assert_short_json_error(call_tool(cli, exit_code=3, kind="http_error"), "HTTP 502")
        assert "may have run" not in call_tool(cli, exit_code=3).stderr
    assert not server.list_calls()


def test_unresponsive_server_and_closed_port_exit_3(cli, server):
    server.faults = dict.fromkeys(("server/discover", "initialize"), Request.wait_for_disconnect)
    assert_short_json_error(call_tool(cli, "-t", "0.3", exit_code=3, kind="start_timeout"), "-t SECONDS")
    address = f"127.0.0.1:{find_free_port()}"
    cli.configure(s={"url": f"http://{address}/mcp"})
    assert_short_json_error(call_tool(cli, exit_code=3, kind="connection_failed"), address)


def test_pooled_connection_closed_by_server_is_not_reused(cli_with_daemon):
    connection_closed = threading.Event()

    def respond_and_disconnect(request):
        request.handle_default()
        request.drop_connection()
        connection_closed.set()

    with FaultyHttp() as server:
        cli_with_daemon.configure(s=server.entry)
        server.set_fault_once("tools/call", respond_and_disconnect)
        call_tool(cli_with_daemon)
        assert connection_closed.wait(20)
        call_tool(cli_with_daemon)
    first_call, second_call = server.list_calls()
    assert first_call.port != second_call.port
    assert server.execution_count == 2


# ---- Redirects ----


@pytest.mark.parametrize("status", [307, 308])
def test_same_origin_redirect_keeps_body_and_credentials(cli, server, status):
    def redirect_old_path(request):
        if request.path == "/old":
            return request.reply(status, b"moved", Location="mcp")
        return request.handle_default()

    server.faults = dict.fromkeys(("server/discover", "initialize", "tools/list", "tools/call"), redirect_old_path)
    cli.configure(s={"url": f"http://{server.address}/old", "headers": {"Authorization": AUTHORIZATION}})
    assert call_tool(cli, "n=1").stdout == "done\n"
    assert server.execution_count == 1
    assert server.list_calls()[-1].message["params"]["arguments"] == {"n": "1"}
    assert {request.headers["Authorization"] for request in server.requests} == {AUTHORIZATION}


def test_same_origin_308_keeps_headers_and_is_followed_once(cli_without_daemon):
    with PublicServer() as server:
        server.routes["/old"] = 308, "moved", {"Location": "/mcp"}
        cli_without_daemon("call", f"{server.origin}/old", "echo", "-H", "X-Api-Key: abcd")
    assert len(server.list_received("/old")) == 1
    assert server.list_calls()[0].headers["X-Api-Key"] == "abcd"


@pytest.mark.parametrize("status", [307, 308])
def test_cross_origin_redirect_omits_credentials(cli, server, status):
    with FaultyHttp() as target_server:
        methods = ("server/discover", "initialize", "notifications/initialized", "tools/list", "tools/call", "GET")
        server.faults = dict.fromkeys(methods, lambda request: request.reply(status, Location=target_server.url))
        cli.configure(s={**server.entry, "headers": {"Authorization": AUTHORIZATION, "X-Tenant": "acme"}})
        assert call_tool(cli).stdout == "done\n"
    assert server.execution_count == 0
    assert target_server.execution_count == 1
    assert {request.headers["Authorization"] for request in target_server.requests} == {None}
    assert {request.headers["X-Tenant"] for request in target_server.requests} == {None}
    assert {request.headers["Authorization"] for request in server.requests} == {AUTHORIZATION}
    assert {request.headers["Mcp-Session-Id"] for request in server.requests} == {None}


def test_call_redirected_to_invalid_url_exits_3(cli, server):
    for location in ("http://[broken", "file:///nowhere"):

        def send_redirect(request, location=location):
            request.reply(307, Location=location)

        assert_call_fails(cli, server, send_redirect, location, exit_code=3, kind="invalid_url")


@pytest.mark.parametrize(
    "location, kind, expected_text",
    [
        ("/mcp", "http_error", "10 redirects"),
        ("file:///no/such/file", "invalid_url", "file:///no/such/file"),
        ("http://[", "invalid_url", "http://["),
    ],
)
def test_redirect_loop_or_invalid_url_in_handshake_exits_3(cli_without_daemon, location, kind, expected_text):
    with Site() as site:
        site.default_route = 307, "", {"Location": location}
        result = cli_without_daemon("list-tools", f"{site.origin}/mcp", "-t", 20, exit_code=3, kind=kind)
    assert expected_text in result.message


# ---- Rejections that prove that the tool did not run ----


def respond_with_429(retry_after):
    return lambda request: request.reply(429, Retry_After=retry_after)


def test_429_is_retried_after_retry_after(cli, server):
    arrival_times = []

    def reject_first_call(request):
        arrival_times.append(time.monotonic())
        if len(arrival_times) == 1:
            return request.reply(429, Retry_After=1)
        return request.handle_default()

    server.set_fault("tools/call", reject_first_call)
    assert call_tool(cli).stdout == "done\n"
    assert arrival_times[1] - arrival_times[0] >= 1
    assert server.execution_count == 1
    past_date = email.utils.formatdate(time.time() - 9, usegmt=True)
    server.set_fault_once("tools/call", respond_with_429(past_date))
    assert call_tool(cli).stdout == "done\n"
    assert server.execution_count == 2


def test_429_fails_if_persistent_or_retry_after_exceeds_timeout(cli, server):
    server.set_fault("tools/call", respond_with_429(0))
    assert_short_json_error(call_tool(cli, exit_code=3, kind="http_error"), "HTTP 429")
    assert len(server.list_calls()) == 4
    assert_call_fails(cli, server, respond_with_429(3600), "3600 s", exit_code=3, kind="http_error")
    assert_call_fails(cli, server, respond_with_429("Fri, 31 Dec 9999 23:59:59 GMT"), exit_code=3, kind="http_error")


def test_429_for_probe_is_retried_despite_invalid_date(cli, server):
    cli.set_timers(probe=60)
    server.set_fault_once("server/discover", respond_with_429("Fri, 31 Dec 99999 23:59:59 GMT"))
    assert call_tool(cli).stdout == "done\n"
    assert [request.method for request in server.requests[:2]] == ["server/discover"] * 2


def test_expired_session_is_replaced_and_tool_runs_once(cli, server):
    def reject_with_404(request):
        server.sessions.clear()
        request.handle_default()

    def reject_with_400(request):
        error = {"code": -32000, "message": "No valid session ID provided"}
        request.reply(400, json.dumps({"jsonrpc": "2.0", "id": None, "error": error}).encode())

    for call_count, fault in enumerate((reject_with_404, reject_with_400), 1):
        server.set_fault_once("tools/call", fault)
        assert call_tool(cli).stdout == "done\n"
        assert server.execution_count == call_count
        rejected_call, accepted_call = server.list_calls()[-2:]
        assert rejected_call.headers["Mcp-Session-Id"] != accepted_call.headers["Mcp-Session-Id"]
    assert {request.headers["Mcp-Session-Id"] for request in server.list_received("initialize")} == {None}


def test_all_concurrent_calls_survive_session_expiry(cli, server):
    barrier = threading.Barrier(3, action=server.sessions.clear)

    def expire_first_session(request):
        if len(server.list_received("initialize")) == 1:
            barrier.wait(20)
        request.handle_default()

    server.set_fault("tools/call", expire_first_session)
    cli("batch", "--parallel", "3", input='{"server": "s", "tool": "work", "arguments": {}}\n' * 3)
    assert server.execution_count == 3
    assert len(server.list_received("initialize")) == 2


def test_session_is_discarded_after_404_for_get_stream(cli_with_daemon):
    def handle_get(request):
        if server.sessions:
            return request.send_chunks(b"id: a\n\n", b"")
        return request.reply(404)

    with FaultyHttp() as server:
        cli_with_daemon.configure(s=server.entry)
        server.set_fault("GET", handle_get)
        call_tool(cli_with_daemon)
        server.sessions.clear()
        wait_until(lambda: "running" not in cli_with_daemon("session", "list", "--json").stdout)
        call_tool(cli_with_daemon)
    assert len(server.list_calls()) == 2
    assert server.execution_count == 2


def test_call_fails_when_replacement_session_also_expires(cli, server):
    server.set_fault("tools/call", lambda request: request.reply(404))
    assert_short_json_error(call_tool(cli, exit_code=3, kind="session_expired"), "'s'")
    assert len(server.list_calls()) == 2


def test_session_delete_does_not_wait_for_unresponsive_server(cli, server):
    server.set_fault("DELETE", Request.wait_for_disconnect)
    call_tool(cli, "-t", "600")
    cli.stop_daemon()
    (delete_request,) = wait_until(lambda: server.list_received("DELETE"))
    assert {delete_request.headers["Mcp-Session-Id"]} == server.sessions


# ---- Stream resumption, and the HTTP+SSE transport ----


def set_resume_fault(server, fault):
    """Handle each GET that has a Last-Event-ID with `fault`."""
    server.set_fault("GET", lambda request: fault(request) if get_last_event_id(request) else request.handle_default())


def get_last_event_id(request):
    return request.headers["Last-Event-ID"]


def list_resumed_event_ids(server):
    return [get_last_event_id(request) for request in server.list_received("GET") if get_last_event_id(request)]


def send_resumable_empty_stream(request):
    request.send_chunks(b"id: a\nretry: 1\n\n", b"")


def test_legacy_stream_is_resumed_after_last_complete_event(cli, server):
    response_events = []
    timestamps = []

    def interrupt_stream(request):
        response_events.append(build_response_event(request))
        request.send_chunks(b"id: a\nretry: 200\ndata:\n\n", b'id: partial\ndata: {"jsonrpc"')
        timestamps.append(time.monotonic())
        request.drop_connection()

    def resume_stream(request):
        timestamps.append(time.monotonic())
        is_first_resume = get_last_event_id(request) == "a"
        request.send_chunks(b"id: b\nretry: 1\n\n" if is_first_resume else response_events[0], b"")

    set_resume_fault(server, resume_stream)
    assert_call_succeeds(cli, server, interrupt_stream)
    assert list_resumed_event_ids(server) == ["a", "b"]
    assert timestamps[1] - timestamps[0] >= 0.2


def test_stream_is_resumed_repeatedly_until_response_arrives(cli, server):
    response_events = []

    def defer_response(request):
        response_events.append(build_response_event(request))
        send_resumable_empty_stream(request)

    def resume_stream(request):
        is_response_ready = len(list_resumed_event_ids(server)) > 7
        request.send_chunks(response_events[0] if is_response_ready else b":\n", b"")

    set_resume_fault(server, resume_stream)
    assert_call_succeeds(cli, server, defer_response)


def test_rejected_resume_leaves_outcome_unknown(cli, server):
    for status in (404, 401, 429):
        set_resume_fault(server, lambda request, status=status: request.reply(status, Retry_After=0))
        assert_call_fails(cli, server, send_resumable_empty_stream, exit_code=5, kind="connection_lost")
    assert list_resumed_event_ids(server) == ["a"] * (1 + 1 + 7)  # only the 429 is retried


def test_modern_stream_is_not_resumed(cli, server):
    server.era = "modern"
    assert_call_fails(cli, server, send_resumable_empty_stream, exit_code=5, kind="connection_lost")
    assert not server.list_received("GET")


def test_sse_transport_reports_lost_stream_and_reconnects(cli, server):
    def accept_and_drop_stream(request):
        request.reply(202)
        server.sse_request.drop_connection()

    server.era = "sse"
    assert_call_succeeds(cli, server, Request.handle_default)  # a completed write makes the session stateful
    assert_call_fails(cli, server, accept_and_drop_stream, exit_code=5, kind="connection_lost")
    result = call_with_fault(cli, server, send_bad_gateway, exit_code=5, kind="http_error")
    assert result.stdout == ""
    assert len(result.stderr) < 500
    assert "HTTP 502" in result.message
    assert result.stderr.startswith("warning: server 's'") == cli.use_daemon  # the daemon reports the lost session
    assert_call_succeeds(cli, server, Request.handle_default)


def test_sse_transport_rejects_cross_origin_or_missing_endpoint(cli, server):
    def set_first_event(event):
        def open_stream(request):
            request.send_chunks(event)
            request.wait_for_disconnect()

        server.set_fault("GET", open_stream)

    cli.configure(s={**server.entry, "type": "sse"})
    with FaultyHttp("sse") as other_server:
        set_first_event(b"event: endpoint\ndata: %s\n\n" % other_server.url.encode())
        assert_short_json_error(call_tool(cli, exit_code=3, kind="invalid_response"), "origin", other_server.address)
    assert not other_server.requests
    set_first_event(b": hello\n\n")
    assert_short_json_error(call_tool(cli, "-t", "0.3", exit_code=3, kind="start_timeout"), "'s'")
