"""Detecting, caching and pinning a server's protocol era and version."""

import threading

import pytest
from connections.error_assertions import assert_short_json_error
from servers.faulty_peers import FaultyHttp, FaultyStdio, Request
from servers.rpc import MODERN_VERSION

PROBE = ["server/discover"]
HANDSHAKE = ["initialize", "notifications/initialized"]
TOOL_CALL = ["tools/list", "tools/call"]


@pytest.fixture
def cli(cli):
    """Sends `initialize` during the probe only if a test shortens the timers, even on a slow machine."""
    cli.set_timers(probe=60, choke=60)
    return cli


@pytest.fixture
def server(cli, tmp_path):
    server = FaultyStdio(tmp_path / "server")
    cli.configure(s=server.entry)
    return server


def record_cold_call(cli, server):
    """Start `server`, call one tool and stop it. Return the methods that it received."""
    start_index = len(server.list_methods())
    assert cli("call", "s", "echo").parse_json() == {}
    cli.stop_daemon()
    server.wait_until_exited()
    return [method for method in server.list_methods()[start_index:] if method != "started"]


def build_rejection(code, *supported_versions):
    return {"error": {"code": code, "message": "rejected", "data": {"supported": supported_versions}}}


# ---- The probe on stdio ----


@pytest.mark.parametrize("response", [build_rejection(-32602), {"result": {}}], ids=["any-error", "empty-result"])
def test_non_modern_probe_response_falls_back_to_handshake(cli, server, response):
    server.set_behavior(probe=response)
    assert record_cold_call(cli, server) == PROBE + HANDSHAKE + TOOL_CALL


@pytest.mark.parametrize(
    "probe_behavior, timers, expected_start_count",
    [("ignore", {"probe": 0.1}, 1), ("exit", {}, 2), ("hang", {"probe": 0.1, "choke": 1}, 2)],
    ids=["ignore", "exit", "hang"],
)
def test_legacy_server_that_fails_probe_is_not_probed_again(cli, server, probe_behavior, timers, expected_start_count):
    cli.set_timers(**timers)
    server.set_behavior(probe=probe_behavior)
    assert record_cold_call(cli, server) == PROBE + HANDSHAKE + TOOL_CALL
    assert len(server.list_pids()) == expected_start_count
    assert record_cold_call(cli, server) == HANDSHAKE + TOOL_CALL


def test_stdio_handshake_rejection_may_precede_probe_response(cli, server):
    cli.set_timers(probe=0.1)
    server.set_behavior("modern", probe="reordered", initialize_error_code=-32601)
    assert record_cold_call(cli, server) == [*PROBE, "initialize", *TOOL_CALL]


def test_stale_cached_era_is_detected_again(cli, server):
    assert record_cold_call(cli, server) == PROBE + HANDSHAKE + TOOL_CALL
    server.set_behavior("modern")
    assert record_cold_call(cli, server) == ["initialize", *PROBE, *TOOL_CALL]
    assert record_cold_call(cli, server) == PROBE + TOOL_CALL
    server.set_behavior("legacy")
    assert record_cold_call(cli, server) == PROBE + HANDSHAKE + TOOL_CALL


def test_version_is_selected_from_supported_versions(cli, server):
    server.set_behavior(probe=build_rejection(-32022, "2099-01-01", "2025-03-26"))
    assert "2025-03-26 (legacy)" in cli("info", "s").stdout


def test_server_without_common_version_is_unsupported(cli, server):
    server.set_behavior(probe=build_rejection(-32022, "2099-01-01"))
    assert_short_json_error(cli("call", "s", "echo", exit_code=3, kind="unsupported_protocol"), "2099-01-01")
    assert not server.list_received("initialize")
    server.set_behavior(version="2023-01-01")
    assert_short_json_error(cli("call", "s", "echo", exit_code=3, kind="unsupported_protocol"), "2023-01-01")
    assert not server.list_calls()
    server.wait_until_exited()


# ---- Pinned versions ----


@pytest.mark.parametrize("pinned_version, expected_version", [("2024-11-05", "2024-11-05"), ("legacy", "2025-11-25")])
def test_pinned_legacy_version_skips_probe(cli, server, pinned_version, expected_version):
    cli.configure(s={**server.entry, "protocolVersion": pinned_version})
    assert record_cold_call(cli, server) == HANDSHAKE + TOOL_CALL
    assert server.list_received("initialize")[0]["params"]["protocolVersion"] == expected_version


@pytest.mark.parametrize(
    "pinned_version, era, expected_method, kind, code",
    [
        (MODERN_VERSION, "legacy", "server/discover", "start_failed", "-32601"),
        ("2025-11-25", "modern", "initialize", "unsupported_protocol", "-32022"),
    ],
)
def test_pinned_era_has_no_fallback(cli, server, pinned_version, era, expected_method, kind, code):
    server.set_behavior(era)
    cli.configure(s={**server.entry, "protocolVersion": pinned_version})
    assert_short_json_error(cli("call", "s", "echo", exit_code=3, kind=kind), code)
    assert set(server.list_methods()) == {"started", expected_method}


def test_pinned_version_is_sent_in_header_after_handshake(cli):
    with FaultyHttp() as server:
        cli.configure(s={**server.entry, "protocolVersion": "2025-06-18"})
        cli("call", "s", "work")
    assert server.requests[0].method == "initialize"
    assert {request.headers["MCP-Protocol-Version"] for request in server.requests[1:]} == {"2025-06-18"}


# ---- The probe on HTTP ----


def test_era_change_between_commands_is_detected(cli):
    with FaultyHttp() as server:
        cli.configure(s=server.entry)
        for call_count, era in enumerate(("legacy", "modern", "legacy"), 1):
            server.era = era
            assert cli("call", "s", "work").stdout == "done\n"
            assert server.execution_count == call_count
            is_modern_call = server.list_calls()[-1].headers["MCP-Protocol-Version"] == MODERN_VERSION
            assert is_modern_call == (era == "modern")


def test_disconnect_or_500_during_probe_falls_back_to_handshake(cli):
    faults = {"disconnect": Request.drop_connection, "crash": lambda request: request.reply(500)}
    with FaultyHttp() as server:
        for name, fault in faults.items():
            cli.configure(**{name: server.entry})
            server.set_fault_once("server/discover", fault)
            assert cli("call", name, "work").stdout == "done\n"
            assert not server.faults


def test_rejection_that_lists_modern_version_repeats_probe(cli):
    rejection = build_rejection(-32022, MODERN_VERSION)
    with FaultyHttp("modern") as server:
        cli.configure(s=server.entry)
        server.set_fault_once(
            "server/discover", lambda request: request.reply(400, request.build_response(**rejection))
        )
        cli("call", "s", "work")
    assert [request.method for request in server.requests] == PROBE + PROBE + TOOL_CALL


def test_http_handshake_rejection_may_precede_probe_response(cli):
    handshake_rejected = threading.Event()
    cli.set_timers(probe=0.1)

    def reject_handshake(request):
        request.reply(400, request.build_response(**build_rejection(-32020)))
        # The responses use separate connections, so only a delay orders their arrival.
        threading.Timer(0.1, handshake_rejected.set).start()

    def delay_probe_response(request):
        handshake_rejected.wait(20)
        request.handle_default()

    with FaultyHttp("modern") as server:
        cli.configure(s=server.entry)
        server.set_fault("initialize", reject_handshake)
        server.set_fault("server/discover", delay_probe_response)
        assert cli("call", "s", "work").stdout == "done\n"
    methods = [request.method for request in server.requests]
    assert sorted(methods[:2]) == ["initialize", *PROBE]
    assert methods[2:] == TOOL_CALL
