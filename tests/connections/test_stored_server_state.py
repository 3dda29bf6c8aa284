"""Without the daemon, a remote call uses the era and the tool list that an earlier command cached."""

import contextlib
import functools
import json

import pytest
from harness import wait_until
from servers.faulty_peers import FaultyHttp, Request
from servers.oauth_mock import run_protected_server
from servers.oauth_user import log_in
from servers.rpc import build_handshake_response, build_text_result, describe_server, encode_message

CALL = ("call", "s", "work", "count=1")
parametrize_eras = pytest.mark.parametrize("era", ["modern", "legacy"])


def build_tool(name="work", count_type="integer", **fields):
    schema = {"type": "object", "properties": {"count": {"type": count_type}}, "additionalProperties": False}
    return {"name": name, "inputSchema": schema, **fields}


class ChangingServer(FaultyHttp):
    """A server whose `tools`, `ttl_ms` and `description` a test can change between commands."""

    def __init__(self, era):
        super().__init__(era)
        self.tools = [build_tool(annotations={"readOnlyHint": True})]
        self.ttl_ms = 600_000
        self.description = describe_server("changing")
        self.set_fault("tools/list", self._list_tools)
        self.set_fault("server/discover", self._discover)

    def _list_tools(self, request):
        request.reply(200, request.build_response(result={"tools": self.tools, "ttlMs": self.ttl_ms}))

    def _discover(self, request):
        response = build_handshake_response(request.message, self.era, self.description)
        request.reply(200, request.build_response(**response))

    def list_methods(self):
        """Return the methods received since `requests` was cleared, except those that race with others."""
        return [request.method for request in self.requests if request.method not in ("GET", "DELETE")]

    def get_last_arguments(self):
        return self.list_calls()[-1].message["params"]["arguments"]


@pytest.fixture
def era():
    return "modern"


@pytest.fixture
def server(era):
    with ChangingServer(era) as server:
        yield server


@pytest.fixture
def cli(cli_without_daemon, server):
    cli_without_daemon.configure(s=server.entry)
    return cli_without_daemon


def fill_cache(cli, server, *flags):
    """Run one call, and clear the server's records of it."""
    cli(*flags, *CALL)
    server.requests.clear()
    server.execution_count = 0


def get_cache_path(cli, cache_name):
    (path,) = (cli.home / ".cache" / "mcpc" / cache_name).glob("*.json")
    return path


@contextlib.contextmanager
def edit_cache_file(cli, cache_name):
    path = get_cache_path(cli, cache_name)
    record = json.loads(path.read_text())
    yield record
    path.write_text(json.dumps(record))


def backdate_cache(cli, seconds):
    """Move the timestamps of the cached route and tool list `seconds` into the past."""
    with edit_cache_file(cli, "routes") as record:
        record["at"] -= seconds
    with edit_cache_file(cli, "tools") as record:
        record["catalog"][1] -= seconds


def test_call_runs_once_after_legacy_server_becomes_modern(cli, server):
    server.era = "legacy"
    fill_cache(cli, server)
    server.era = "modern"
    cli(*CALL)
    assert len(server.list_calls()) == 1
    server.requests.clear()
    cli(*CALL)
    assert server.list_methods()[-1] == "tools/call"
    assert "initialize" not in server.list_methods()


@pytest.mark.parametrize(
    "status, body",
    [
        (400, b'{"jsonrpc":"2.0","id":null,"error":{"code":-32000,"message":"Server not initialized"}}'),
        (404, b"Invalid session ID"),
        (405, b""),
        (400, b"Bad Request: Unsupported protocol version"),
        (400, b""),
    ],
    ids=["json_rpc_error", "not_found", "method_not_allowed", "plain_text", "empty"],
)
def test_call_runs_once_after_modern_server_becomes_legacy(cli, server, status, body):
    fill_cache(cli, server)
    server.era = "legacy"
    server.set_fault_once("tools/call", lambda request: request.reply(status, body))
    assert cli(*CALL).stdout == "done\n"
    assert server.execution_count == 1


def test_call_runs_once_after_legacy_rejection_with_request_id(cli, server):
    fill_cache(cli, server)
    server.era = "legacy"
    error = {"code": -32000, "message": "Bad Request: No valid session ID provided"}
    server.set_fault_once("tools/call", lambda request: request.reply(400, request.build_response(error=error)))
    assert cli(*CALL).stdout == "done\n"
    assert server.execution_count == 1


@pytest.mark.parametrize("status", [200, 500])
def test_call_is_not_resent_after_legacy_server_fails_to_run_it(cli, server, status):
    fill_cache(cli, server)
    server.era = "legacy"
    error = {"code": -32000, "message": "the tool failed"}
    server.set_fault_once("tools/call", lambda request: request.reply(status, request.build_response(error=error)))
    assert "the tool failed" in cli(*CALL, exit_code=1).stderr
    assert server.execution_count == 0


def test_call_runs_once_after_server_switches_to_sse(cli, server):
    fill_cache(cli, server)
    server.era = "sse"
    server.faults.clear()
    assert cli(*CALL).stdout == "done\n"
    assert server.execution_count == 1


@parametrize_eras
def test_tool_list_is_fetched_before_rejection(cli, server):
    fill_cache(cli, server)
    server.tools = [build_tool(count_type="string")]
    cli("call", "s", "work", "count=many")
    assert server.get_last_arguments() == {"count": "many"}
    server.tools.append(build_tool("added"))
    cli("call", "s", "added")
    server.requests.clear()
    cli("call", "s", "work", "size=1", exit_code=2, kind="invalid_arguments")
    cli("call", "s", "absent", exit_code=2, kind="unknown_tool")
    assert len(server.list_received("tools/list")) == 2
    assert server.list_calls() == []


def test_cached_capabilities_do_not_hide_new_tools(cli, server):
    server.description["capabilities"] = {"resources": {}}
    cli(*CALL, exit_code=2, kind="unknown_tool")
    server.description["capabilities"]["tools"] = {}
    assert cli(*CALL).stdout == "done\n"


@pytest.mark.parametrize(
    "body",
    [{"error": {"code": -32602, "message": "invalid"}}, {"result": {**build_text_result("invalid"), "isError": True}}],
    ids=["protocol_error", "tool_error"],
)
def test_failed_call_is_not_resent_and_discards_cache(cli, server, body):
    fill_cache(cli, server)
    server.set_fault_once("tools/call", lambda request: request.reply(200, request.build_response(**body)))
    cli(*CALL, exit_code=1)
    cli(*CALL)
    assert server.list_methods() == ["tools/call", "server/discover", "tools/list", "tools/call"]


def test_output_schema_violation_discards_cache(cli, server):
    server.tools = [build_tool(outputSchema={"type": "object"})]
    fill_cache(cli, server)
    server.tools = [build_tool()]
    cli(*CALL)
    assert cli(*CALL, "--strict").stderr == ""


@parametrize_eras
def test_read_only_mode_uses_current_annotations(cli, server):
    fill_cache(cli, server, "--read-only")
    server.tools = [build_tool()]
    cli("--read-only", *CALL, exit_code=2, kind="tool_denied")
    assert server.list_calls() == []


@parametrize_eras
def test_lock_file_is_compared_with_current_definition(cli, server):
    cli("lock")
    fill_cache(cli, server)
    server.tools = [build_tool(description="Changed.")]
    assert "lock" in cli(*CALL, exit_code=2).stderr
    assert server.list_calls() == []


def test_retry_flag_uses_current_annotations(cli, server):
    """The daemon would have received this server's change notification."""
    server.description["capabilities"]["tools"]["listChanged"] = True
    server.ttl_ms = 0
    fill_cache(cli, server)
    server.tools = [build_tool()]
    server.set_fault_once("tools/call", Request.drop_connection)
    cli(*CALL, "--retry", 1, exit_code=5)
    assert len(server.list_calls()) == 1


@pytest.mark.parametrize(
    "ttl_ms, notifies_changes, age, expected_methods",
    [
        (0, False, 0, ["tools/list"]),
        (100_000, False, 101, ["tools/list"]),
        (0, True, 200, []),
        (0, True, 301, ["server/discover", "tools/list"]),
        (600_000, False, 301, ["server/discover"]),
        (600_000, True, -100, ["server/discover", "tools/list"]),
    ],
)
def test_modern_cache_expires(cli, server, ttl_ms, notifies_changes, age, expected_methods):
    server.ttl_ms = ttl_ms
    server.description["capabilities"]["tools"]["listChanged"] = notifies_changes
    fill_cache(cli, server)
    backdate_cache(cli, age)
    cli(*CALL)
    assert server.list_methods() == [*expected_methods, "tools/call"]


@pytest.mark.parametrize("era", ["legacy"])
def test_legacy_cache_expires_although_calls_use_it(cli, server):
    fill_cache(cli, server)
    for expected_count in (0, 1):
        backdate_cache(cli, 151)
        cli(*CALL)
        assert len(server.list_received("tools/list")) == expected_count


@pytest.mark.parametrize("era", ["legacy"])
def test_only_notification_that_follows_every_handshake_keeps_cache(cli, server):
    """As with server-everything, that notification arrives during the first request of each session."""

    def respond_after_notifications(request, notification_count, **body):
        for _ in range(notification_count):
            request.send_event(encode_message(method="notifications/tools/list_changed"))
        request.send_event(request.build_response(**body))
        request.send_chunks(b"")

    tool_list = {"tools": server.tools}
    server.set_fault(
        "tools/list", functools.partial(respond_after_notifications, notification_count=1, result=tool_list)
    )
    fill_cache(cli, server)
    for notification_count in (1, 2):
        server.set_fault_once(
            "tools/call", functools.partial(respond_after_notifications, notification_count=notification_count)
        )
        cli(*CALL)
    assert server.list_received("tools/list") == []
    cli(*CALL)
    assert len(server.list_received("tools/list")) == 1


def test_token_is_refreshed_after_401_and_logout_hides_cached_list(cli_without_daemon):
    cli = cli_without_daemon
    call = ("call", "s", "echo", "text=hello")
    with run_protected_server() as server:
        cli.configure(s={"url": server.url})
        log_in(cli, "s")
        cli(*call)
        server.provider.access_tokens.clear()
        server.requests.clear()
        assert cli(*call).stdout == "hello\n"
        assert [request.form["method"] for request in server.list_received("/mcp")] == ["tools/call"] * 2
        assert len(server.provider.list_token_requests("refresh_token")) == 1
        cli("logout", "s")
        server.requests.clear()
        cli(*call, exit_code=4)
        assert server.list_calls() == []


@parametrize_eras
@pytest.mark.parametrize("fault", [Request.drop_connection, lambda request: request.reply(500)], ids=["drop", "500"])
def test_call_with_unknown_outcome_is_not_resent(cli, server, fault):
    fill_cache(cli, server)
    server.set_fault("tools/call", fault)
    cli(*CALL, exit_code=5)
    assert len(server.list_calls()) == 1


def test_call_is_not_resent_after_400_from_server_that_is_still_modern(cli, server):
    fill_cache(cli, server)
    server.set_fault("tools/call", lambda request: request.reply(400, b"the upstream API failed"))
    cli(*CALL, exit_code=5)
    assert len(server.list_calls()) == 1


@pytest.mark.parametrize("era", ["legacy"])
def test_command_exits_while_delete_has_no_response(cli, server):
    server.set_fault("DELETE", Request.wait_for_disconnect)
    assert cli(*CALL).stderr == ""
    assert wait_until(lambda: server.disconnected_methods) == ["DELETE"]


@pytest.mark.parametrize("era", ["legacy"])
def test_event_stream_is_reopened_if_rejected_during_handshake(cli, server):
    fill_cache(cli, server)
    server.set_fault_once("GET", lambda request: request.reply(400))
    cli(*CALL)
    assert len(server.list_received("GET")) == 2


@pytest.mark.parametrize("source", ["variable", "command", "flag"])
def test_different_credentials_do_not_share_tool_list(cli, server, source):
    token_path = cli.tmp / "token"
    header_values = {"variable": "${TOKEN}", "command": f"${{cmd:cat {token_path}}}", "flag": "unused"}
    cli.configure(s={**server.entry, "headers": {"X-Token": header_values[source]}})

    def call_with_token(token):
        token_path.write_text(token)
        target = [server.url, "-H", f"X-Token: {token}"] if source == "flag" else ["s"]
        cli("call", *target, "work", "count=1", env={"TOKEN": token})

    call_with_token("first-token")
    server.requests.clear()
    call_with_token("first-token")
    assert server.list_methods() == ["tools/call"]
    server.tools = [build_tool(count_type="string")]
    call_with_token("second-token")
    assert server.get_last_arguments() == {"count": "1"}


@pytest.mark.parametrize(
    "cache_name, changes",
    [
        ("routes", None),
        ("routes", {"route": ["http", 1], "handshake": []}),
        ("routes", {"handshake": {"capabilities": 1, "serverInfo": []}}),
        ("tools", None),
        ("tools", {"tools": {"work": "{"}}),
        ("tools", {"catalog": ["600", "now", None, []]}),
        ("tools", {"sources": []}),
    ],
    ids=["truncated_route", "route", "handshake", "truncated_list", "definition", "catalog", "sources"],
)
def test_corrupt_cache_file_is_ignored(cli, server, cache_name, changes):
    fill_cache(cli, server)
    path = get_cache_path(cli, cache_name)
    text = path.read_text()
    path.write_text(json.dumps({**json.loads(text), **changes}) if changes else text[:50])
    assert cli(*CALL).stdout == "done\n"
    assert server.execution_count == 1


def test_refresh_flag_bypasses_cache(cli, server):
    fill_cache(cli, server)
    cli(*CALL, "--refresh")
    assert server.list_methods() == ["server/discover", "tools/list", "tools/call"]
    server.tools.append(build_tool("added"))
    assert "added" in cli("list-tools", "s", "--refresh").stdout


def test_listing_commands_keep_cache_usable(cli, server):
    fill_cache(cli, server)
    assert "work" in cli("list-tools", "s").stdout
    assert "count" in cli("info", "s", "work").stdout
    cli(*CALL)
    assert server.list_methods() == ["tools/call"]


def test_doctor_does_not_use_cached_handshake(cli, server):
    fill_cache(cli, server)
    cli("doctor", "s", exit_code=None)  # the mock has lint findings
    assert server.list_methods()[:2] == ["server/discover", "tools/list"]
