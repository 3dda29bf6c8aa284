"""Idempotent requests are retried after a 502, 503, 504 or reset. A `tools/call` is not."""

import email.utils
import itertools
import socket
import struct
import time

import pytest
from harness import build_timers_env
from servers.faulty_peers import FaultyHttp, Request
from servers.oauth_mock import PublicServer
from servers.tls_certificates import CertificateAuthority, create_server_context

import mcpc as library

pytestmark = pytest.mark.usefixtures("cli_environment")

ERAS = ["legacy", "modern", "sse"]
HANDSHAKE_REQUESTS = [
    ("modern", "server/discover"),
    ("legacy", "initialize"),
    ("legacy", "notifications/initialized"),
    ("sse", "GET"),
    ("sse", "initialize"),
    ("sse", "notifications/initialized"),
]


def reset_socket(connection):
    """Close `connection` with a TCP RST, even while file objects refer to it."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    socket.close(connection.detach())


def reset_connection(request):
    request.close_connection = True
    reset_socket(request.connection)


def respond_with(status, **headers):
    return lambda request: request.reply(status, b"<html><title>Gateway</title></html>", "text/html", **headers)


FAULTS = {"502": respond_with(502), "503": respond_with(503), "504": respond_with(504), "reset": reset_connection}
parametrize_faults = pytest.mark.parametrize("fault", FAULTS.values(), ids=list(FAULTS))


def inject_fault(server, method, fault, failure_count, handler=Request.handle_default):
    """Apply `fault` to the first `failure_count` requests for `method`. Return the list of their arrival times."""
    arrival_times = []

    def handle_request(request):
        arrival_times.append(time.monotonic())
        (fault if len(arrival_times) <= failure_count else handler)(request)

    server.set_fault(method, handle_request)
    return arrival_times


def call_tool(server, **options):
    with library.Client(server.url, **{"timeout": 10, **options}) as client:
        return client.call_tool("work", {})["content"][0]["text"]


@parametrize_faults
@pytest.mark.parametrize("era, method", HANDSHAKE_REQUESTS + [(era, "tools/list") for era in ERAS])
def test_handshake_and_list_are_retried(era, method, fault):
    with FaultyHttp(era) as server:
        arrival_times = inject_fault(server, method, fault, 3)
        with library.Client(server.url, timeout=10) as client:
            assert [tool["name"] for tool in client.list_tools()] == ["work"]
    assert len(arrival_times) >= 4


@pytest.mark.parametrize("era, method", HANDSHAKE_REQUESTS)
def test_handshake_request_is_retried_six_times(era, method):
    with FaultyHttp(era) as server:
        arrival_times = inject_fault(server, method, FAULTS["503"], 6)
        assert call_tool(server) == "done"
    assert len(arrival_times) >= 7
    assert len(server.list_calls()) == 1


@pytest.mark.parametrize("fault", [FAULTS["503"], reset_connection], ids=["503", "reset"])
@pytest.mark.parametrize("method", ["resources/read", "prompts/get", "resources/list", "resources/templates/list"])
@pytest.mark.parametrize("era", ERAS)
def test_read_only_request_is_retried(era, method, fault):
    with FaultyHttp(era) as server, library.Client(server.url, timeout=10) as client:
        arrival_times = inject_fault(server, method, fault, 3)
        client.request(method, {"uri": "note://1", "name": "note"})
    assert len(arrival_times) == 4


@parametrize_faults
def test_legacy_session_survives_transient_failures(fault):
    with FaultyHttp() as server, library.Client(server.url, timeout=10) as client:
        client.connect()
        inject_fault(server, "tools/list", fault, 2)
        assert [tool["name"] for tool in client.list_tools()] == ["work"]
    assert len(server.list_received("initialize")) == 1


def test_session_that_is_always_reset_is_replaced():
    def reset_unknown_session(request):
        is_known = request.headers["Mcp-Session-Id"] in server.sessions
        (Request.handle_default if is_known else reset_connection)(request)

    with FaultyHttp() as server, library.Client(server.url, timeout=10) as client:
        client.connect()
        server.sessions.clear()
        server.set_fault("tools/list", reset_unknown_session)
        assert [tool["name"] for tool in client.list_tools()] == ["work"]
    assert len(server.list_received("initialize")) == 2


@pytest.mark.parametrize(
    "fault, kind", [(FAULTS["503"], "http_error"), (reset_connection, "connection_lost")], ids=["503", "reset"]
)
def test_list_tools_exits_3_after_permanent_failure(cli_without_daemon, fault, kind):
    with FaultyHttp() as server:
        inject_fault(server, "tools/list", fault, 1000)
        cli_without_daemon("list-tools", server.url, exit_code=3, kind=kind)
        assert "may have run" not in cli_without_daemon("list-tools", server.url, exit_code=3).stderr


@parametrize_faults
@pytest.mark.parametrize("era", ERAS)
def test_tool_call_is_sent_once(era, fault):
    with FaultyHttp(era) as server:
        inject_fault(server, "tools/call", fault, 1)
        with pytest.raises(library.OutcomeUnknown) as error_info:
            call_tool(server)
    assert error_info.value.kind == ("connection_lost" if fault is reset_connection else "http_error")
    assert len(server.list_calls()) == 1


def test_tool_call_is_sent_once_despite_retry_after():
    with FaultyHttp("modern") as server:
        inject_fault(server, "tools/call", respond_with(503, Retry_After=0), 1)
        with pytest.raises(library.OutcomeUnknown) as error_info:
            call_tool(server)
    assert error_info.value.kind == "http_error"
    assert len(server.list_calls()) == 1


@pytest.mark.parametrize("fallback", ["endless stream", "401", "403"])
@pytest.mark.parametrize("era, method", [("legacy", "initialize"), ("modern", "server/discover")])
def test_response_to_sse_fallback_does_not_prevent_handshake_retry(era, method, fallback):
    """A stateless SDK server holds any GET open, and an API gateway rejects an unrouted GET with 401 or 403."""

    def handle_get(request):
        if fallback == "endless stream":
            request.send_chunks(b": open\n\n")
            request.wait_for_disconnect()
        else:
            request.reply(int(fallback), b'{"message": "Missing Authentication Token"}')

    with FaultyHttp(era) as server:
        server.set_fault("GET", handle_get)
        inject_fault(server, method, FAULTS["502"], 1)
        with library.Client(server.url, timeout=3) as client:
            assert [tool["name"] for tool in client.list_tools()] == ["work"]


@pytest.mark.parametrize("era, method", [*HANDSHAKE_REQUESTS[:4], ("modern", "tools/list")])
def test_retry_waits_for_retry_after(era, method):
    with FaultyHttp(era) as server:
        arrival_times = inject_fault(server, method, respond_with(503, Retry_After=1), 1)
        assert call_tool(server) == "done"
    assert arrival_times[1] - arrival_times[0] >= 1


@pytest.mark.parametrize("is_date", [False, True], ids=["seconds", "date"])
@pytest.mark.parametrize("era, method", [("modern", "server/discover"), ("legacy", "tools/list"), ("sse", "GET")])
def test_retry_after_beyond_timeout_fails_without_retry(cli_without_daemon, era, method, is_date):
    retry_after = email.utils.formatdate(time.time() + 3600, usegmt=True) if is_date else 3600
    with FaultyHttp(era) as server:
        arrival_times = inject_fault(server, method, respond_with(503, Retry_After=retry_after), 1)
        cli_without_daemon("call", server.url, "work", exit_code=3, kind="http_error")
    assert len(arrival_times) == 1
    assert server.list_calls() == []


@pytest.mark.parametrize("era, method", [("legacy", "initialize"), ("modern", "tools/list")])
def test_retries_end_within_timeout(cli_without_daemon, era, method):
    with FaultyHttp(era) as server:
        arrival_times = inject_fault(server, method, FAULTS["503"], 1000)
        env = build_timers_env(backoff=30)
        cli_without_daemon("call", server.url, "work", "-t", 20, env=env, exit_code=3, kind="http_error", timeout=15)
    assert len(arrival_times) >= 2
    assert server.list_calls() == []


@pytest.mark.parametrize("interruption", ["reset", "close"])
def test_interrupted_tls_handshake_is_retried(tmp_path, monkeypatch, interruption):
    authority = CertificateAuthority(tmp_path / "ca")
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.certificate_path))
    connection_indexes = itertools.count()

    class RestartingServer(PublicServer):
        def _serve(self, connection, address):
            if next(connection_indexes) >= 2:
                return super()._serve(connection, address)
            connection.recv(65536)  # the ClientHello
            return reset_socket(connection) if interruption == "reset" else connection.close()

    with (
        RestartingServer(create_server_context(authority.create_server_certificate())) as server,
        library.Client(server.url) as client,
    ):
        assert [tool["name"] for tool in client.list_tools()] == ["echo", "write"]


# ---- The GET that resumes a response stream


def interrupt_call_stream(server, fault, failure_count):
    """Send the response to `tools/call` only on a resuming GET. Return the arrival times of the resuming GETs."""
    responses = []
    arrival_times = []

    def handle_call(request):
        responses.append(request.build_response())
        request.send_chunks(b"id: event-1\nretry: 20\ndata:\n\n")
        request.drop_connection()

    def handle_get(request):
        if request.headers["Last-Event-ID"] != "event-1":
            return request.reply(405)
        arrival_times.append(time.monotonic())
        if len(arrival_times) <= failure_count:
            return fault(request)
        return request.send_chunks(b"id: event-2\ndata: %s\n\n" % responses[0], b"")

    server.set_fault("tools/call", handle_call)
    server.set_fault("GET", handle_get)
    return arrival_times


@parametrize_faults
def test_resuming_get_is_retried(fault):
    with FaultyHttp() as server:
        arrival_times = interrupt_call_stream(server, fault, 3)
        assert call_tool(server) == "done"
    assert len(arrival_times) == 4
    assert len(server.list_calls()) == 1


@pytest.mark.parametrize("status", [429, 503])
def test_resuming_get_waits_for_retry_after(status):
    with FaultyHttp() as server:
        arrival_times = interrupt_call_stream(server, respond_with(status, Retry_After=1), 1)
        assert call_tool(server) == "done"
    assert arrival_times[1] - arrival_times[0] >= 1


@pytest.mark.parametrize("status, expected_get_count", [(503, 7), (404, 1), (401, 1)])
def test_permanent_failure_of_resuming_get_leaves_outcome_unknown(status, expected_get_count):
    with FaultyHttp() as server:
        arrival_times = interrupt_call_stream(server, respond_with(status), 1000)
        with pytest.raises(library.OutcomeUnknown) as error_info:
            call_tool(server)
    assert error_info.value.kind == "connection_lost"
    assert len(arrival_times) == expected_get_count
    assert len(server.list_calls()) == 1
