"""Connection pooling, TCP keepalive, hosts with several addresses, and responses that precede the request body."""

import contextlib
import os
import select
import socket
import time

import pytest
from harness import find_free_port
from servers.faulty_peers import FaultyHttp, Request
from servers.tls_certificates import CertificateAuthority, create_server_context

import mcpc as library

pytestmark = pytest.mark.usefixtures("cli_environment")

UPLOAD_SIZE = 16 * 2**20  # exceeds the loopback socket buffers


@pytest.mark.parametrize("clock_offset, expected_connection_count", [(0, 1), (15, 1), (31, 2), (-3600, 2)])
def test_idle_connection_expires_by_wall_clock(monkeypatch, clock_offset, expected_connection_count):
    get_real_time = time.time
    with FaultyHttp("modern") as server, library.Client(server.url) as client:
        client.call_tool("work", {})
        monkeypatch.setattr(time, "time", lambda: get_real_time() + clock_offset)
        client.call_tool("work", {})
    assert len({call.port for call in server.list_calls()}) == expected_connection_count


@pytest.fixture(params=["http", "https"])
def server(request, tmp_path, monkeypatch, cli_environment):
    with FaultyHttp("modern") as server:
        if request.param == "https":
            authority = CertificateAuthority(tmp_path / "ca")
            monkeypatch.setenv("SSL_CERT_FILE", str(authority.certificate_path))
            server.tls = create_server_context(authority.create_server_certificate())
            server.url = server.url.replace("http:", "https:")
        yield server


def test_connection_has_tcp_keepalive(server):
    http_client = library.HttpClient(library.ServerSpec("s", ("http",), "", dict(os.environ)))
    with (
        contextlib.closing(http_client),
        http_client.open("GET", server.url, lambda origin: {}, timeout=20) as response,
    ):
        idle_option = getattr(socket, "TCP_KEEPIDLE", 0x10)  # TCP_KEEPALIVE on macOS
        assert response.socket.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert response.socket.getsockopt(socket.IPPROTO_TCP, idle_option) == 30


# ---- Hosts with several addresses


@pytest.fixture
def unresponsive_port():
    """A loopback port whose full backlog drops every SYN."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.socket())
        listener.bind(("127.0.0.1", 0))
        listener.listen(1)
        is_connected = True
        while is_connected:
            client_socket = stack.enter_context(socket.socket())
            client_socket.setblocking(False)
            client_socket.connect_ex(listener.getsockname())
            is_connected = bool(select.select([], [client_socket], [], 0.1)[1])
        yield listener.getsockname()[1]


def resolve_to_ports(monkeypatch, ports):
    addresses = [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", ("127.0.0.1", port)) for port in ports]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **options: list(addresses))


def test_unresponsive_and_closed_addresses_do_not_consume_timeout(server, unresponsive_port, monkeypatch):
    resolve_to_ports(monkeypatch, [unresponsive_port, find_free_port(), unresponsive_port, server.port])
    start_time = time.monotonic()
    with library.Client(server.url, timeout=30) as client:
        client.call_tool("work", {})
    assert time.monotonic() - start_time < 10
    assert server.execution_count == 1


def test_connect_times_out_when_no_address_responds(unresponsive_port, monkeypatch):
    resolve_to_ports(monkeypatch, [unresponsive_port, find_free_port(), unresponsive_port])
    with pytest.raises(socket.timeout):
        library.connect_socket(("localhost", unresponsive_port), 0.4)


def test_connect_raises_econnrefused_when_all_ports_are_closed(monkeypatch):
    resolve_to_ports(monkeypatch, [find_free_port(), find_free_port()])
    with pytest.raises(ConnectionRefusedError):
        library.connect_socket(("localhost", find_free_port()), 30)


# ---- Early responses

REJECTION = b"HTTP/1.1 413 Content Too Large\r\nContent-Length: 9\r\n\r\nlimit=1MB"
EARLY_RESPONSES = {
    "content length": [REJECTION],
    "close-delimited body": [b"HTTP/1.0 413 Content Too Large\r\n\r\nlimit=1MB"],
    "after 100 Continue": [b"HTTP/1.1 100 Continue\r\n\r\n", REJECTION],
}


def intercept_uploads(monkeypatch, handle_upload):
    """Call `handle_upload(request)` for a large request, before its body is read."""
    handle_post = Request.do_POST

    def route_request(request):
        is_upload = int(request.headers["Content-Length"]) > 2**20
        (handle_upload if is_upload else handle_post)(request)

    monkeypatch.setattr(Request, "do_POST", route_request)


@pytest.mark.parametrize(
    "response, closes_socket",
    [(name, True) for name in EARLY_RESPONSES] + [("content length", False), ("after 100 Continue", False)],
)
def test_early_413_is_reported_as_rejection(server, monkeypatch, response, closes_socket):
    upload_paths = []

    def reject_upload(request):
        upload_paths.append(request.path)
        request.close_connection = True
        for response_part in EARLY_RESPONSES[response]:
            request.wfile.write(response_part)
            time.sleep(0.05)  # separates the TCP segments
        if closes_socket:
            socket.close(request.connection.detach())  # the unread body causes a TCP RST
        else:
            server.closed_event.wait()

    intercept_uploads(monkeypatch, reject_upload)
    with library.Client(server.url, timeout=5) as client:
        with pytest.raises(library.Unreachable, match="413") as error_info:
            client.call_tool("work", {"text": "x" * UPLOAD_SIZE})
        client.call_tool("work", {})
    assert error_info.value.kind == "http_error"
    assert error_info.value.exit_code == 3
    assert len(upload_paths) == 1
    assert server.execution_count == 1


@pytest.mark.parametrize("early_response", ["none", "100 Continue", "200 event stream"])
def test_accepted_upload_is_sent_completely(server, monkeypatch, early_response):
    handle_post = Request.do_POST

    def accept_upload(request):
        if early_response == "100 Continue":
            request.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        elif early_response == "200 event stream":
            request.start_response(200, "text/event-stream", Connection="close")
            server.set_fault(
                "tools/call", lambda call: call.wfile.write(b"data: %s\n\n" % call.build_conforming_response())
            )
        handle_post(request)

    intercept_uploads(monkeypatch, accept_upload)
    with library.Client(server.url, timeout=20) as client:
        result = client.call_tool("work", {"text": "x" * UPLOAD_SIZE})
    assert result["content"][0]["text"] == "done"
    assert [len(call.message["params"]["arguments"]["text"]) for call in server.list_calls()] == [UPLOAD_SIZE]
