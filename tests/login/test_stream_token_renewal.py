"""The GET requests of a legacy server's event streams renew their access token."""

import json
import sys

import pytest
from harness import wait_until
from servers.faulty_peers import FaultyHttp
from servers.oauth_mock import RESOURCE_METADATA
from servers.oauth_user import expire_stored_tokens, log_in

import mcpc as library


def get_token(request):
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


@pytest.fixture
def legacy_server(cli_without_daemon, server):
    """A legacy server that requires a token of `server.provider`, configured as `work`, with stored credentials."""
    with FaultyHttp() as legacy_server:

        def require_token(handler):
            def handle_request(request):
                if get_token(request) in server.provider.access_tokens:
                    return handler(request)
                challenge = f'Bearer resource_metadata="{server.origin}{RESOURCE_METADATA}"'
                return request.reply(401, WWW_Authenticate=challenge)

            return handle_request

        legacy_server.require_token = require_token
        server.metadata["resource"] = legacy_server.url
        for method in ("server/discover", "initialize", "tools/list"):
            legacy_server.set_fault(method, require_token(lambda request: request.handle_default()))
        cli_without_daemon.configure(work=legacy_server.entry)
        log_in(cli_without_daemon, "work")
        yield legacy_server


def interrupt_call_stream(server, expire_token, require_token):
    """Call `expire_token()` during `tools/call`, and deliver the response on the resuming GET."""
    responses = []

    def handle_call(request):
        responses.append(request.build_response())
        expire_token()
        request.send_chunks(b"id: event-1\nretry: 20\ndata:\n\n", b"")

    resume_stream = require_token(lambda request: request.send_chunks(b"data: %s\n\n" % responses[0], b""))
    server.set_fault("tools/call", handle_call)
    server.set_fault(
        "GET", lambda request: resume_stream(request) if request.headers["Last-Event-ID"] else request.reply(405)
    )


@pytest.mark.parametrize("renewal_trigger", ["401", "expiry time"])
def test_resuming_get_renews_token(cli_without_daemon, server, legacy_server, renewal_trigger):
    expire_token = (
        server.provider.access_tokens.clear
        if renewal_trigger == "401"
        else lambda: expire_stored_tokens(cli_without_daemon)
    )
    interrupt_call_stream(legacy_server, expire_token, legacy_server.require_token)
    assert cli_without_daemon("call", "work", "work").stdout == "done\n"
    assert len(server.provider.list_token_requests("refresh_token")) == 1
    assert len(legacy_server.list_calls()) == 1


def test_resuming_get_with_revoked_login_exits_5(cli_without_daemon, server, legacy_server):
    def revoke_login():
        server.provider.access_tokens.clear()
        server.provider.refresh_tokens.clear()

    interrupt_call_stream(legacy_server, revoke_login, legacy_server.require_token)
    cli_without_daemon("call", "work", "work", exit_code=5, kind="connection_lost")
    assert len(legacy_server.list_calls()) == 1


def test_resuming_get_reruns_secret_command(cli_without_daemon):
    token_path = cli_without_daemon.tmp / "token"
    token_path.write_text("first-token")
    script_path = cli_without_daemon.tmp / "print_token.py"
    script_path.write_text(f"print(open({json.dumps(str(token_path))}).read())")

    def require_token(handler):
        return lambda request: handler(request) if get_token(request) == "second-token" else request.reply(401)

    with FaultyHttp() as server:
        headers = {"Authorization": f"Bearer ${{cmd:{sys.executable} -IS {script_path}}}"}
        cli_without_daemon.configure(work={**server.entry, "headers": headers})
        interrupt_call_stream(server, lambda: token_path.write_text("second-token"), require_token)
        assert cli_without_daemon("call", "work", "work").stdout == "done\n"
    assert len(server.list_calls()) == 1


def test_notification_stream_renews_token_on_reconnect(cli_environment, server, legacy_server):
    stream_tokens = []

    def serve_stream(request):
        stream_tokens.append(get_token(request))
        request.send_chunks(b": open\n\n")
        if len(stream_tokens) > 1:
            return request.wait_for_disconnect()
        wait_until(lambda: not server.provider.access_tokens)
        return request.send_chunks(b"")

    legacy_server.set_fault("GET", legacy_server.require_token(serve_stream))
    with library.Client("work") as client:
        client.call_tool("work", {})
        wait_until(lambda: stream_tokens)
        server.provider.access_tokens.clear()
        wait_until(lambda: len(stream_tokens) == 2)
    assert stream_tokens[1:] == list(server.provider.access_tokens)
