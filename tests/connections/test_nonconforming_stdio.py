"""Stdio servers that violate the protocol: other framings, unusual rejections, and logs that resemble errors."""

import pytest
from servers.faulty_peers import FaultyStdio

from mcpc import Timeouts

CALL = ("call", "s", "work")
LSP_FRAME = "Content-Length: SIZE\r\n\r\nJSON"


def configure_server(cli, **behavior):
    """Configure the server `s` with `behavior`, and return its `FaultyStdio`."""
    server = FaultyStdio(cli.home.parent / "server")
    server.set_behavior(**behavior)
    cli.configure(s={**server.entry, "timeout": 10, "session": {"timeout": 12}})
    return server


@pytest.mark.parametrize(
    "frame",
    ["JSON", "JSON\r\n", "\ufeffJSON\n", "[JSON]\n", LSP_FRAME, f"Content-Type: application/json\r\n{LSP_FRAME}\r\n"],
)
def test_unambiguous_framing_is_accepted(cli_without_daemon, frame):
    server = configure_server(cli_without_daemon, frame=frame)
    assert cli_without_daemon(*CALL, "{}").stdout == "done\n"
    assert len(server.list_calls()) == 1


def test_lsp_framed_server_survives_slow_call(cli_with_daemon):
    server = configure_server(cli_with_daemon, frame=LSP_FRAME)
    cli_with_daemon.set_timers(misframing=1)
    assert cli_with_daemon(*CALL, "{sleep: 1.6}").stdout == "done\n"  # outlasts the `misframing` timer
    assert cli_with_daemon(*CALL, "{}").stdout == "done\n"
    assert len(server.list_calls()) == 2
    assert len(server.list_pids()) == 1


@pytest.mark.parametrize(
    "behavior",
    [
        *(
            {"frame": frame}
            for frame in ("PRETTY\n", "PYTHON\n", "data: JSON\n\n", "JSON\r", "JSON\0", "\x1b[0mJSON\n")
        ),
        {"frame": "JSON\r\n", "codec": "utf-16-le"},
        {"frame": "SIZE:JSON,"},
        {"frame": "Working...JSON\n", "frame_method": "tools/call"},
        {"frame": "PRETTY\n", "frame_method": "tools/list"},
    ],
    ids=str,
)
def test_other_framing_is_accepted_or_reported_before_timeout(cli_without_daemon, behavior):
    server = configure_server(cli_without_daemon, **behavior)
    cli_without_daemon.set_timers(misframing=0.3, probe=0.1)
    result = cli_without_daemon(*CALL, "{}", "--json", exit_code=None)
    if result.exit_code == 0:
        assert result.parse_json()["content"] == [{"type": "text", "text": "done"}]
    else:
        result.assert_error_kind("invalid_response")
        assert "one line" in result.hint
    max_call_count = 0 if result.exit_code == 3 else 1  # exit code 3 guarantees that the tool did not run
    assert len(server.list_calls()) <= max_call_count


def test_probe_logged_to_stdout_is_not_framing_error(cli_without_daemon):
    log_line = '{"level": "warn", "error": "unknown method", "request": REQUEST}'
    configure_server(cli_without_daemon, discover_output=log_line)
    assert Timeouts().misframing > Timeouts().probe  # so that the response to `initialize` cancels the timer
    cli_without_daemon.set_timers(misframing=60, probe=0.1)
    assert cli_without_daemon(*CALL, "{}").stdout == "done\n"


def test_log_on_stdout_does_not_fail_slow_call(cli_without_daemon):
    configure_server(cli_without_daemon, call_output='got REQUEST\n{"level": "warn", "error": "busy, trying again"}\n')
    cli_without_daemon.set_timers(misframing=0.3)
    assert cli_without_daemon(*CALL, "{sleep: 0.9}").stdout == "done\n"  # outlasts the `misframing` timer


def test_slow_modern_server_that_logs_probe_is_not_restarted(cli_without_daemon):
    server = configure_server(cli_without_daemon, era="modern", probe="slow")
    assert cli_without_daemon(*CALL, "{}").stdout == "done\n"
    assert len(server.list_calls()) == 1
    assert len(server.list_pids()) == 1


@pytest.mark.parametrize("rejection", ["null id", "exit"])
def test_rejected_handshake_is_retried_with_fewer_capabilities(cli_without_daemon, rejection):
    server = configure_server(cli_without_daemon, capability_rejection=rejection)
    assert cli_without_daemon(*CALL, "{}").stdout == "done\n"
    assert len(server.list_calls()) == 1
