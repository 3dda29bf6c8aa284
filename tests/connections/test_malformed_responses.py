"""A `ping` result that is not an object, and an error response with no usable id."""

import json

import pytest
from harness import build_timers_env
from servers.faulty_peers import FaultyHttp, FaultyStdio

import mcpc as library

UNUSABLE_IDS = {
    "null": {"id": None},
    "absent": {},
    "empty string": {"id": ""},
    "string": {"id": "server-error"},
    "zero": {"id": 0},
    "negative": {"id": -1},
}
parametrize_unusable_ids = pytest.mark.parametrize("id_field", UNUSABLE_IDS.values(), ids=list(UNUSABLE_IDS))


def encode_error(id_field, code):
    return json.dumps({"jsonrpc": "2.0", **id_field, "error": {"code": code, "message": "quota-4711"}})


@pytest.mark.parametrize("result", [None, True, "pong", [], 0, ""], ids=json.dumps)
@pytest.mark.parametrize("era", ["legacy", "sse"])
def test_non_object_ping_result_is_success(cli_environment, era, result):
    with FaultyHttp(era) as server, library.Client(server.url, timeout=10) as client:
        server.set_fault("ping", lambda request: request.reply(200, request.build_response(result=result)))
        assert client.request("ping") == {}


def test_non_object_ping_result_passes_health_check(cli_with_daemon):
    with FaultyHttp() as server:
        cli_with_daemon.configure(s={**server.entry, "session": {"healthCheck": True}})
        server.set_fault("ping", lambda request: request.reply(200, request.build_response(result="pong")))
        cli_with_daemon("call", "s", "work")
        cli_with_daemon("call", "s", "work")
    assert server.list_received("ping")
    assert len(server.list_received("initialize")) == 1


@parametrize_unusable_ids
@pytest.mark.parametrize("content_type", ["application/json", "text/event-stream"])
def test_http_error_without_usable_id_fails_its_own_request(cli_environment, id_field, content_type):
    template = "data: {}\n\n" if content_type == "text/event-stream" else "{}"
    body = template.format(encode_error(id_field, -32603)).encode()
    with FaultyHttp("modern") as server, library.Client(server.url, timeout=10) as client:
        server.set_fault("tools/call", lambda request: request.reply(200, body, content_type))
        with pytest.raises(library.ServerError, match="quota-4711") as error_info:
            client.call_tool("work", {})
    assert error_info.value.kind == "server_error"
    assert len(server.list_calls()) == 1


def test_error_without_id_in_response_to_sse_post_fails_its_own_request(cli_environment):
    with FaultyHttp("sse") as server, library.Client(server.url, timeout=3) as client:
        server.set_fault("tools/call", lambda request: request.reply(200, encode_error({"id": None}, -32603).encode()))
        with pytest.raises(library.ServerError, match="quota-4711") as error_info:
            client.call_tool("work", {})
    assert error_info.value.kind == "server_error"


@pytest.fixture
def stdio_server(cli_without_daemon, tmp_path):
    server = FaultyStdio(tmp_path / "server")
    cli_without_daemon.configure(s=server.entry)
    return server


@parametrize_unusable_ids
def test_stdio_parse_error_fails_the_only_pending_request(cli_without_daemon, stdio_server, id_field):
    arguments = json.dumps({"line": encode_error(id_field, -32700)})
    result = cli_without_daemon("call", "s", "verbatim", arguments, "-t", 20, exit_code=1, kind="server_error")
    assert "quota-4711" in result.message
    assert len(stdio_server.list_calls()) == 1


def test_stdio_error_without_id_does_not_replace_result(cli_without_daemon, stdio_server):
    stdio_server.set_behavior(call_output=encode_error({"id": None}, -32601) + "\n")
    assert cli_without_daemon("call", "s", "work").stdout == "done\n"


@pytest.mark.parametrize("code", [-32600, -32603])
def test_stdio_error_without_id_is_reported_when_no_response_follows(cli_without_daemon, stdio_server, code):
    arguments = json.dumps({"line": encode_error({"id": None}, code)})
    env = build_timers_env(silence=0.5)
    result = cli_without_daemon("call", "s", "verbatim", arguments, env=env, exit_code=5, kind="timeout")
    assert "quota-4711" in result.message
    assert len(stdio_server.list_calls()) == 1
