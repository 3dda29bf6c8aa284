"""HTTP servers that violate the protocol. Calls succeed if the meaning is unambiguous, and no tool runs twice."""

import json
import threading

import pytest
from servers.faulty_peers import FaultyHttp, Request

CALL = ("call", "s", "work", "{}")
METHODS = ("initialize", "tools/list", "tools/call")


@pytest.fixture
def server():
    with FaultyHttp() as server:
        yield server


def configure_server(cli, server, **settings):
    cli.configure(s={**server.entry, "timeout": 10, **settings})


def assert_calls_succeed(cli, server, call_count=1):
    configure_server(cli, server)
    for _ in range(call_count):
        assert cli(*CALL).stdout == "done\n"
    assert len(server.list_calls()) == call_count


def build_error_response(request, code, message):
    return request.build_response(error={"code": code, "message": message})


def respond_with_error(code, message, **headers):
    return lambda request: request.reply(200, build_error_response(request, code, message), **headers)


def respond_with_text(status, body):
    return lambda request: request.reply(status, body, "text/plain")


# ---- Ids and streams

ACKNOWLEDGEMENTS = {
    "202": respond_with_text(202, b"Accepted"),
    "empty 200": lambda request: request.reply(200),
    "empty stream": lambda request: request.send_chunks(b": accepted\n\n", b""),
}


@pytest.mark.parametrize("id_type", [str, float])
@pytest.mark.parametrize("era", ["legacy", "sse"])
def test_response_id_may_have_different_type(cli_without_daemon, era, id_type):
    def convert_id(request):
        request.message["id"] = id_type(request.message["id"])
        request.handle_default()

    with FaultyHttp(era) as server:
        server.faults = dict.fromkeys(METHODS, convert_id)
        assert_calls_succeed(cli_without_daemon, server)


def respond_on_get_stream(server, send_acknowledgement, methods, should_queue):
    """Send the responses to `methods` on the GET stream. Until it opens, queue them if `should_queue`, or drop them."""
    streams_by_session = {}
    queued_responses = []
    lock = threading.Lock()

    def handle_get(request):
        with lock:
            request.send_chunks(b": open\n\n")
            streams_by_session[request.headers["Mcp-Session-Id"]] = request
            while queued_responses:
                request.send_event(queued_responses.pop(0))
        request.wait_for_disconnect()

    def handle_post(request):
        with lock:
            if stream := streams_by_session.get(request.headers["Mcp-Session-Id"]):
                stream.send_event(request.build_conforming_response())
            elif should_queue:
                queued_responses.append(request.build_conforming_response())
        send_acknowledgement(request)

    server.faults = {
        "GET": handle_get,
        "notifications/initialized": ACKNOWLEDGEMENTS["202"],
        **dict.fromkeys(methods, handle_post),
    }


@pytest.mark.parametrize("send_acknowledgement", ACKNOWLEDGEMENTS.values(), ids=list(ACKNOWLEDGEMENTS))
def test_responses_may_arrive_on_get_stream(cli_without_daemon, server, send_acknowledgement):
    respond_on_get_stream(server, send_acknowledgement, METHODS, should_queue=True)
    assert_calls_succeed(cli_without_daemon, server)


@pytest.mark.parametrize("methods", [METHODS[1:], METHODS[2:]], ids=["lists and calls", "calls only"])
def test_get_stream_is_opened_before_call_is_sent(cli, server, methods):
    respond_on_get_stream(server, ACKNOWLEDGEMENTS["202"], methods, should_queue=False)
    cli.set_timers(stream=60)
    assert_calls_succeed(cli, server, call_count=2)


def test_accepted_call_without_response_is_not_retried(cli_without_daemon, server):
    server.set_fault("tools/call", ACKNOWLEDGEMENTS["202"])
    configure_server(cli_without_daemon, server)
    cli_without_daemon(*CALL, exit_code=5, kind="invalid_response")
    assert len(server.list_calls()) == 1


def test_sse_server_may_respond_in_post_body(cli_without_daemon):
    with FaultyHttp("sse") as server:
        server.set_fault("tools/call", lambda request: request.reply(200, request.build_conforming_response()))
        assert_calls_succeed(cli_without_daemon, server)


@pytest.mark.parametrize("ends_stream", [True, False], ids=["stream ends", "stream stays open"])
@pytest.mark.parametrize(
    "template", [b"data: %b", b"event: message\r\ndata:%b\r\n", b"data: %b\nid: 7", b"data:\ndata: %b"], ids=repr
)
def test_last_event_may_be_unterminated(cli_without_daemon, server, template, ends_stream):
    def send_unterminated_event(request):
        request.send_chunks(template % request.build_conforming_response())
        if ends_stream:
            request.send_chunks(b"")
        else:
            request.wait_for_disconnect()

    server.set_fault("tools/call", send_unterminated_event)
    assert_calls_succeed(cli_without_daemon, server)


def test_truncated_event_is_not_a_response(cli_without_daemon, server):
    def send_truncated_event(request):
        request.send_chunks(b"data: " + request.build_conforming_response()[:-1], b"")

    server.set_fault("tools/call", send_truncated_event)
    configure_server(cli_without_daemon, server)
    assert cli_without_daemon(*CALL, exit_code=5, kind="connection_lost").stdout == ""
    assert len(server.list_calls()) == 1


# ---- Pagination cursors


def serve_page(tool_names, next_cursor):
    page = {"tools": [{"name": name} for name in tool_names], "nextCursor": next_cursor}
    return lambda request: request.reply(200, request.build_response(result=page))


PAGE_SEQUENCES = {
    "empty and ignored": [serve_page("abc", "")],
    "empty and rejected by error": [serve_page("abc", ""), respond_with_error(-32602, "bad cursor")],
    "empty and rejected by status": [serve_page("abc", ""), lambda request: request.reply(400, b"bad cursor")],
    "empty and valid": [serve_page("a", ""), serve_page("bc", None)],
    "empty on last page": [serve_page("ab", "2"), serve_page("c", ""), serve_page("ab", "2"), serve_page("c", "")],
    "ignored": [serve_page("abc", "next")],
    "repeated on last page": [serve_page("ab", "2"), serve_page("c", "2")],
    "constant": [serve_page("a", "scroll"), serve_page("b", "scroll"), serve_page("c", "scroll"), serve_page("", None)],
    "cyclic": [serve_page("a", "x"), serve_page("b", "y"), serve_page("ca", "x"), serve_page("b", "y")],
    "numeric": [serve_page("a", 0), serve_page("ab", 1), serve_page("c", None)],
}


@pytest.mark.parametrize("page_handlers", PAGE_SEQUENCES.values(), ids=list(PAGE_SEQUENCES))
def test_each_tool_is_listed_once_for_any_cursor(cli_without_daemon, server, page_handlers):
    remaining_handlers = list(page_handlers)

    def serve_next_page(request):
        handler = remaining_handlers.pop(0) if remaining_handlers else page_handlers[-1]
        handler(request)

    server.set_fault("tools/list", serve_next_page)
    tools = cli_without_daemon("list-tools", server.url, "--json").parse_json()
    assert [tool["name"] for tool in tools] == ["a", "b", "c"]
    assert len(server.list_received("tools/list")) <= 6


# ---- Cookies


def set_cookies(server, method, *cookies):
    def respond_with_cookies(request):
        def end_headers():
            for cookie in cookies:
                request.send_header("Set-Cookie", cookie)
            Request.end_headers(request)

        request.end_headers = end_headers
        request.handle_default()
        del request.end_headers

    server.set_fault(method, respond_with_cookies)


@pytest.mark.parametrize("era, method", [("legacy", "initialize"), ("modern", "server/discover"), ("sse", "GET")])
def test_cookies_are_sent_back_and_not_written_to_disk(cli, era, method):
    with FaultyHttp(era) as server:
        set_cookies(server, method, "lb=node-seven; Path=/; HttpOnly", "b=x=y; Expires=Fri, 01 Jan 2100 00:00:00 GMT")
        assert_calls_succeed(cli, server, call_count=2)
    assert {call.headers["Cookie"] for call in server.list_calls()} == {"lb=node-seven; b=x=y"}
    paths = [path for directory in (cli.home, cli.tmp) for path in directory.rglob("*") if path.is_file()]
    assert paths
    assert [path for path in paths if b"node-seven" in path.read_bytes()] == []


def test_cookies_update_expire_match_path_and_merge_with_header(cli_without_daemon, server):
    set_cookies(server, "initialize", "a=1", "b=1", "c=1", "d=1; Path=/mc", "e=1; Path=/mcp")
    set_cookies(server, "tools/list", "a=2", "b=; Max-Age=0", "c=; Expires=Thu, 01 Jan 1970 00:00:00 GMT")
    configure_server(cli_without_daemon, server, headers={"cookie": "configured=1"})
    cli_without_daemon(*CALL)
    assert server.list_calls()[0].headers.get_all("Cookie") == ["configured=1; e=1; a=2"]


def test_deleted_cookies_do_not_count_against_limit(cli_without_daemon, server):
    set_cookies(server, "initialize", *(f"old{index}=1" for index in range(50)))
    set_cookies(server, "notifications/initialized", *(f"old{index}=; Max-Age=0" for index in range(50)))
    set_cookies(server, "tools/list", "new=1")
    assert_calls_succeed(cli_without_daemon, server)
    assert server.list_calls()[0].headers["Cookie"] == "new=1"


def test_cookie_is_not_sent_after_redirect_to_other_port(cli_without_daemon, server):
    def redirect_with_cookie(request):
        request.reply(307, Location=server.url, Set_Cookie="gateway=1; Domain=127.0.0.1")

    with FaultyHttp() as gateway:
        gateway.faults = dict.fromkeys((*METHODS, "notifications/initialized"), redirect_with_cookie)
        cli_without_daemon("call", gateway.url, "work", "{}")
    assert gateway.list_calls()[0].headers["Cookie"] == "gateway=1"
    assert {request.headers["Cookie"] for request in server.requests} == {None}


# ---- Handshakes

REJECTION_CONDITIONS = {
    "new version": lambda params: params["protocolVersion"] > "2025-03-26",
    "any capability": lambda params: bool(params["capabilities"]),
    "version or capability": lambda params: params["protocolVersion"] != "2024-11-05" or bool(params["capabilities"]),
}
HANDSHAKE_REJECTIONS = {
    "error": respond_with_error(-32600, "no"),
    "error with session id": respond_with_error(-32602, "no", Mcp_Session_Id="invalid-session"),
    "error without id": lambda request: request.reply(
        400, json.dumps({"id": None, "error": {"code": -32000}}).encode()
    ),
    "error event": lambda request: request.send_chunks(
        b"data: %b\n\n" % build_error_response(request, -32603, "no"), b""
    ),
    "empty stream": lambda request: request.send_chunks(b""),
    **{f"HTTP {status}": respond_with_text(status, b"no") for status in (400, 406, 500)},
}


@pytest.mark.parametrize(
    "condition, rejection",
    [
        *(("new version", rejection) for rejection in HANDSHAKE_REJECTIONS),
        ("any capability", "HTTP 400"),
        ("version or capability", "HTTP 400"),
    ],
)
def test_rejected_handshake_is_retried_with_downgraded_params(cli_without_daemon, server, condition, rejection):
    def handle_initialize(request):
        if request.headers["Mcp-Session-Id"]:
            request.reply(404)
        elif REJECTION_CONDITIONS[condition](request.message["params"]):
            HANDSHAKE_REJECTIONS[rejection](request)
        else:
            request.handle_default()

    server.set_fault("initialize", handle_initialize)
    assert_calls_succeed(cli_without_daemon, server)


def test_negotiated_version_rejected_in_header_is_downgraded(cli_without_daemon, server):
    def reject_new_version(request):
        if request.headers["MCP-Protocol-Version"] > "2025-06-18":
            return request.reply(400, b"Unsupported protocol version", "text/plain")
        return request.handle_default()

    server.faults = dict.fromkeys(("notifications/initialized", *METHODS[1:]), reject_new_version)
    assert_calls_succeed(cli_without_daemon, server)


def test_always_rejected_handshake_reports_first_error(cli_without_daemon, server):
    def reject_handshake(request):
        attempt_count = len(server.list_received("initialize"))
        request.reply(200, build_error_response(request, -32603, f"reason {attempt_count}"))

    server.set_fault("initialize", reject_handshake)
    assert "reason 1 " in cli_without_daemon("list-tools", server.url, exit_code=3, kind="server_error").message
    assert [request.path for request in server.list_received("initialize")].count("/mcp") < 10


def test_pinned_version_is_not_downgraded(cli_without_daemon, server):
    server.set_fault("initialize", HANDSHAKE_REJECTIONS["error"])
    configure_server(cli_without_daemon, server, protocolVersion="2025-06-18")
    cli_without_daemon(*CALL, exit_code=3, kind="server_error")
    offered_versions = {request.message["params"]["protocolVersion"] for request in server.list_received("initialize")}
    assert offered_versions == {"2025-06-18"}


@pytest.mark.parametrize("status", [401, 403])
def test_auth_error_for_probe_only_requires_no_login(cli, server, status):
    server.set_fault("server/discover", lambda request: request.reply(status, WWW_Authenticate="Bearer"))
    assert_calls_succeed(cli, server)
    assert {request.path for request in server.requests} == {"/mcp"}


def test_401_for_probe_and_handshake_requires_login(cli_without_daemon, server):
    server.faults = dict.fromkeys(("server/discover", "initialize"), lambda request: request.reply(401))
    assert "mcpc login" in cli_without_daemon("list-tools", server.url, exit_code=4, kind="login_required").hint


# ---- Lost sessions


def reject_all_except_ping(request):
    if request.method == "ping":
        return request.reply(200, request.build_response(result={}))
    return request.reply(200, build_error_response(request, -32602, "Invalid request parameters"))


UNKNOWN_SESSION_RESPONSES = {
    "error": respond_with_error(-32000, "No valid session"),
    "error except for ping": reject_all_except_ping,
    "empty stream": lambda request: request.send_chunks(b""),
    "disconnect": Request.drop_connection,
    **{f"HTTP {status}": respond_with_text(status, b"Session not found") for status in (400, 401, 403, 410, 500)},
}


@pytest.mark.parametrize("reject_request", UNKNOWN_SESSION_RESPONSES.values(), ids=list(UNKNOWN_SESSION_RESPONSES))
def test_lost_session_fails_at_most_one_command(cli_with_daemon, server, reject_request):
    def check_session(request):
        if request.headers["Mcp-Session-Id"] in server.sessions:
            return request.handle_default()
        return reject_request(request)

    server.faults = dict.fromkeys(("ping", *METHODS[1:]), check_session)
    assert_calls_succeed(cli_with_daemon, server)
    server.sessions.clear()
    has_succeeded = cli_with_daemon(*CALL, exit_code=None).exit_code == 0
    assert cli_with_daemon(*CALL).stdout == "done\n"
    assert server.execution_count == 2 + has_succeeded


@pytest.mark.parametrize(
    "response, exit_code, kind",
    [("error", 1, "server_error"), ("HTTP 400", 5, "http_error"), ("HTTP 500", 5, "http_error")],
)
def test_tool_failure_keeps_session_and_is_not_retried(cli_with_daemon, server, response, exit_code, kind):
    configure_server(cli_with_daemon, server)
    server.set_fault_once("tools/call", UNKNOWN_SESSION_RESPONSES[response])
    cli_with_daemon(*CALL, exit_code=exit_code, kind=kind)
    cli_with_daemon(*CALL)
    assert len(server.list_calls()) == 2
    assert len(server.list_received("initialize")) == 1
