"""Mocks of real server behavior that users of other clients have reported. Each test links to its report."""

import gzip

import pytest
from servers.faulty_peers import SERVER_DESCRIPTION, FaultyHttp

METHODS = ("initialize", "tools/list", "tools/call")


def assert_list_and_call_succeed(cli, server):
    cli.configure(s={**server.entry, "timeout": 10})
    assert "work" in cli("list-tools", "s").stdout
    assert cli("call", "s", "work", "{}").stdout == "done\n"
    assert len(server.list_calls()) == 1


@pytest.fixture
def server():
    with FaultyHttp() as server:
        yield server


def set_response_writer(server, write_response):
    """Respond to each request with `write_response(request, body)`, where `body` is the conforming response."""
    server.faults = dict.fromkeys(METHODS, lambda request: write_response(request, request.build_conforming_response()))
    server.set_fault("notifications/initialized", lambda request: request.reply(202))


@pytest.mark.parametrize(
    ("status", "body", "content_type"),
    [
        (204, b"", "application/json"),  # https://github.com/modelcontextprotocol/typescript-sdk/issues/1303
        (202, b"Accepted", "text/plain"),  # https://github.com/modelcontextprotocol/java-sdk/issues/748
        (500, b"Internal Server Error", "text/plain"),  # https://github.com/outline/outline/issues/12572
        (400, b"", "text/plain"),  # https://github.com/outline/outline/issues/13775
    ],
)
def test_response_to_initialized_notification_is_ignored(cli_without_daemon, server, status, body, content_type):
    server.set_fault("notifications/initialized", lambda request: request.reply(status, body, content_type))
    assert_list_and_call_succeed(cli_without_daemon, server)


def test_event_stream_may_have_json_content_type(cli_without_daemon, server):
    """https://github.com/Megabit/Blazorise/issues/6621"""
    set_response_writer(server, lambda request, body: request.reply(200, b"event: message\ndata: %b\n\n" % body))
    assert_list_and_call_succeed(cli_without_daemon, server)


def test_json_body_may_have_event_stream_content_type(cli_without_daemon, server):
    """https://github.com/envoyproxy/ai-gateway/pull/2229"""
    set_response_writer(server, lambda request, body: request.reply(200, body, "text/event-stream"))
    assert_list_and_call_succeed(cli_without_daemon, server)


def test_uncompressed_body_may_have_gzip_content_encoding(cli_without_daemon, server):
    """https://github.com/neutree-ai/agent-platform/pull/224"""
    set_response_writer(server, lambda request, body: request.reply(200, body, Content_Encoding="gzip"))
    assert_list_and_call_succeed(cli_without_daemon, server)


def test_compressed_body_may_have_uncompressed_content_length(cli_without_daemon, server):
    """https://github.com/UsefulSoftwareCo/executor/pull/1399"""

    def send_compressed(request, body):
        body += b" " * 1000
        request.reply(200, gzip.compress(body), Content_Encoding="gzip", Content_Length=len(body))
        request.drop_connection()

    set_response_writer(server, send_compressed)
    assert_list_and_call_succeed(cli_without_daemon, server)


def test_unsupported_content_encoding_is_reported(cli_without_daemon, server):
    """https://github.com/openai/codex/issues/37228"""
    server.set_fault("tools/list", lambda request: request.reply(200, b"\x5b\x19\x1e\xc1", Content_Encoding="br"))
    result = cli_without_daemon("list-tools", server.url, exit_code=5, kind="invalid_response")
    assert "Content-Encoding 'br'" in result.message


@pytest.mark.parametrize(
    "description",
    [
        {**SERVER_DESCRIPTION, "capabilities": {}},  # https://github.com/DeusData/codebase-memory-mcp/issues/1185
        {**SERVER_DESCRIPTION, "capabilities": {"logging": {}}},  # https://github.com/stacklok/toolhive/issues/5769
    ],
)
def test_tools_are_listed_without_tools_capability(cli_without_daemon, server, description):
    set_response_writer(server, lambda request, body: request.reply(200, body))
    result = {"protocolVersion": "2025-06-18", **description}
    server.set_fault("initialize", lambda request: request.reply(200, request.build_response(result=result)))
    assert_list_and_call_succeed(cli_without_daemon, server)


@pytest.mark.parametrize("status", [400, 404])
def test_rejected_get_does_not_end_session(cli_with_daemon, server, status):
    """https://github.com/QwenLM/qwen-code/issues/8784"""
    server.set_fault("GET", lambda request: request.reply(status))
    result = {**SERVER_DESCRIPTION, "protocolVersion": "2025-06-18", "capabilities": {"tools": {"listChanged": True}}}
    server.set_fault(
        "initialize", lambda request: request.reply(200, request.build_response(result=result), Mcp_Session_Id="one")
    )
    server.sessions.add("one")
    assert_list_and_call_succeed(cli_with_daemon, server)
    assert server.list_received("GET")
    assert len(server.list_received("initialize")) == 1


def set_sse_endpoint(server, endpoint):
    def open_stream(request):
        server.sse_request = request
        request.send_chunks(b"event: endpoint\ndata: %b\n\n" % endpoint.encode())
        request.wait_for_disconnect()

    server.set_fault("GET", open_stream)


def test_sse_endpoint_may_use_internal_hostname(cli_without_daemon):
    """https://github.com/modelcontextprotocol/python-sdk/issues/965"""
    with FaultyHttp("sse", "/sse") as server:
        set_sse_endpoint(server, f"http://{server.address.replace('127.0.0.1', 'localhost')}/messages")
        assert_list_and_call_succeed(cli_without_daemon, server)
    assert {request.headers["Host"] for request in server.requests} == {server.address}


def test_sse_endpoint_may_omit_mount_prefix(cli_without_daemon):
    """https://github.com/modelcontextprotocol/python-sdk/issues/412"""

    def strip_mount_prefix(request):
        request.path = "/messages" if request.path == "/api/messages" else "/elsewhere"
        request.handle_default()

    with FaultyHttp("sse", "/api/sse") as server:
        server.faults = dict.fromkeys((*METHODS, "notifications/initialized"), strip_mount_prefix)
        assert_list_and_call_succeed(cli_without_daemon, server)
