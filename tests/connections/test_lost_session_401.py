"""A server without authentication may respond with 401 to an unknown session id."""

import threading

import pytest
from servers.faulty_peers import FaultyHttp

import mcpc as library


def reject_unknown_sessions(server, before_rejection=lambda: None):
    def handle_request(request):
        if request.headers["Mcp-Session-Id"] in server.sessions:
            return request.handle_default()
        before_rejection()
        return request.reply(401, b"Unauthorized: session not found", "text/plain")

    for method in ("tools/call", "tools/list", "resources/read"):
        server.set_fault(method, handle_request)


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer static"}], ids=["anonymous", "static header"])
def test_401_for_lost_session_starts_new_session(cli_with_daemon, headers):
    with FaultyHttp() as server:
        cli_with_daemon.configure(s={**server.entry, "headers": headers})
        reject_unknown_sessions(server)
        cli_with_daemon("call", "s", "work")
        server.sessions.clear()
        assert cli_with_daemon("call", "s", "work").stdout == "done\n"
    assert server.execution_count == 2
    assert len(server.list_received("initialize")) == 2


@pytest.mark.usefixtures("cli_environment")
def test_401_for_session_lost_before_its_first_request_starts_new_session():
    with FaultyHttp() as server, library.Client(server.url) as client:
        reject_unknown_sessions(server)
        client.connect()
        server.sessions.clear()
        assert [tool["name"] for tool in client.list_tools()] == ["work"]


@pytest.mark.usefixtures("cli_environment")
def test_401_that_arrives_after_session_was_replaced_is_retried():
    first_request_received = threading.Event()
    session_replaced = threading.Event()
    results = []

    def delay_first_rejection():
        if not first_request_received.is_set():
            first_request_received.set()
            session_replaced.wait(20)

    with FaultyHttp() as server, library.Client(server.url) as client:
        reject_unknown_sessions(server, delay_first_rejection)
        client.call_tool("work", {})
        server.sessions.clear()
        thread = threading.Thread(target=lambda: results.append(client.call_tool("work", {})))
        thread.start()
        assert first_request_received.wait(20)
        client.call_tool("work", {})
        session_replaced.set()
        thread.join(20)
    assert len(results) == 1
    assert server.execution_count == 3
    assert len(server.list_received("initialize")) == 2


@pytest.mark.parametrize(
    "methods",
    [["tools/call"], ["tools/call", "tools/list"], ["tools/call", "tools/list", "initialize"]],
    ids=["call", "call and list", "every request"],
)
def test_401_that_requires_login_exits_4(cli_with_daemon, methods):
    with FaultyHttp() as server:
        cli_with_daemon.configure(s=server.entry)
        cli_with_daemon("call", "s", "work")
        for method in methods:
            server.set_fault(method, lambda request: request.reply(401, WWW_Authenticate="Bearer"))
        cli_with_daemon("call", "s", "work", exit_code=4, kind="login_required")
    assert server.execution_count == 1
    assert len(server.list_received("initialize")) <= 2
