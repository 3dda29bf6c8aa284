"""If a server is too busy to respond to a ping, a command waits for it or reports it, and does not kill it."""

import pytest
from harness import build_timers_env, is_running, retry_with_longer_timeout, wait_until
from servers.elicitation_setup import parametrize_eras, parse_call_id
from servers.faulty_peers import FaultyStdio

SHORT_BUSY_TIMEOUT = build_timers_env(busy=0.3)
SHORT_BUSY_AND_STUCK_TIMEOUTS = build_timers_env(busy=0.3, stuck=0.01)
ECHO_ARGUMENTS = ("call", "s", "echo")


def start_server(cli, era="legacy", **session_settings):
    server = FaultyStdio(cli.tmp / "server")
    server.set_behavior(era)
    cli.configure(s={**server.entry, "session": session_settings})
    cli(*ECHO_ARGUMENTS)
    return server


def run_blocking_call_until_timeout(cli, release_path):
    cli.run_until_timeout("call", "s", "block", f"until={release_path}")


def detach_blocking_call(cli, release_path):
    return parse_call_id(cli("call", "s", "block", f"until={release_path}", "--detach"))


def list_called_tools(server):
    """Return the tool name of each call after the one that `start_server` made."""
    return [call["name"] for call in server.list_calls()[1:]]


@parametrize_eras
def test_ping_after_timeout_does_not_kill_busy_server(cli_with_daemon, release_path, era):
    server = start_server(cli_with_daemon, era)
    run_blocking_call_until_timeout(cli_with_daemon, release_path)
    result = cli_with_daemon(*ECHO_ARGUMENTS, exit_code=3, kind="server_busy", env=SHORT_BUSY_TIMEOUT)
    assert "block" in result.message
    assert "cancelled" in result.message
    assert "nothing was sent" in result.message
    assert "mcpc session restart s" in result.hint
    release_path.touch()
    cli_with_daemon(*ECHO_ARGUMENTS)
    assert release_path.with_suffix(".passed").exists()
    assert list_called_tools(server) == ["block", "echo"]
    assert len(server.list_pids()) == 1


def test_waiting_command_reports_blocking_call_then_runs(cli_with_daemon, release_path):
    server = start_server(cli_with_daemon)
    call_id = detach_blocking_call(cli_with_daemon, release_path)
    waiting_process = cli_with_daemon.start(*ECHO_ARGUMENTS, "n=2")
    busy_note = waiting_process.stderr.readline().decode()
    assert busy_note.startswith("note: ")
    assert call_id in busy_note
    assert "block" in busy_note
    release_path.touch()
    stdout, _ = waiting_process.communicate(timeout=60)
    assert stdout == b'{"n": "2"}\n'
    assert waiting_process.returncode == 0
    assert cli_with_daemon("wait", call_id).stdout == "done\n"
    assert len(server.list_pids()) == 1


@pytest.mark.parametrize("session_settings", [{}, {"healthCheck": True}], ids=["default", "healthCheck"])
def test_server_busy_with_detached_call_is_not_restarted(cli_with_daemon, release_path, session_settings):
    server = start_server(cli_with_daemon, **session_settings)
    call_id = detach_blocking_call(cli_with_daemon, release_path)
    result = cli_with_daemon(*ECHO_ARGUMENTS, exit_code=3, kind="server_busy", env=SHORT_BUSY_AND_STUCK_TIMEOUTS)
    assert f"mcpc wait {call_id}" in result.hint
    assert f"mcpc cancel {call_id}" in result.hint
    assert "mcpc session restart s" in result.hint
    release_path.touch()
    assert cli_with_daemon("wait", call_id).stdout == "done\n"
    assert list_called_tools(server) == ["block"]
    assert len(server.list_pids()) == 1


def test_server_blocked_on_elicitation_hints_answer_command(cli_with_daemon):
    server = start_server(cli_with_daemon)
    call_id = parse_call_id(cli_with_daemon("call", "s", "confirm", exit_code=6))
    result = cli_with_daemon(*ECHO_ARGUMENTS, exit_code=3, kind="server_busy", env=SHORT_BUSY_TIMEOUT)
    assert f"mcpc answer {call_id}" in result.hint
    assert cli_with_daemon("answer", call_id, "accept").stdout == "accept\n"
    assert list_called_tools(server) == ["confirm"]


def test_listing_commands_and_max_idle_do_not_stop_busy_server(cli_with_daemon, release_path):
    server = start_server(cli_with_daemon, maxIdle=0.5)
    run_blocking_call_until_timeout(cli_with_daemon, release_path)
    busy_pid = server.list_pids()[-1]
    for arguments in (["list-tools", "s", "--refresh"], ["info", "s"], ["--refresh"], ["doctor"], ["session", "list"]):
        cli_with_daemon(*arguments, "-t", "1", exit_code=None, env=SHORT_BUSY_TIMEOUT)
    cli_with_daemon(*ECHO_ARGUMENTS, env={"API_TOKEN": "another"})
    assert is_running(busy_pid)
    release_path.touch()
    wait_until(release_path.with_suffix(".passed").exists)


def test_session_restart_terminates_busy_server_and_its_call(cli_with_daemon, release_path):
    server = start_server(cli_with_daemon)
    call_id = detach_blocking_call(cli_with_daemon, release_path)
    cli_with_daemon("session", "restart", "s")
    cli_with_daemon("wait", call_id, exit_code=5, kind="connection_lost")
    assert "may have run" in cli_with_daemon("wait", call_id, exit_code=5).stderr
    cli_with_daemon(*ECHO_ARGUMENTS)
    assert not is_running(server.list_pids()[0])
    assert list_called_tools(server).count("block") <= 1


def test_health_check_restarts_server_unresponsive_after_cancellation(cli_with_daemon, release_path):
    server = start_server(cli_with_daemon, healthCheck=True)
    run_blocking_call_until_timeout(cli_with_daemon, release_path)
    retry_with_longer_timeout(
        lambda timeout: cli_with_daemon(*ECHO_ARGUMENTS, "-t", timeout, exit_code=None).exit_code == 0, 1
    )
    assert not is_running(server.list_pids()[0])


def test_unresponsive_hybrid_server_is_restarted_after_stuck_timeout(cli_with_daemon, release_path):
    server = start_server(cli_with_daemon, type="hybrid")
    run_blocking_call_until_timeout(cli_with_daemon, release_path)
    result = cli_with_daemon(*ECHO_ARGUMENTS, env=SHORT_BUSY_AND_STUCK_TIMEOUTS)
    assert result.stderr.startswith("warning: ")
    assert "block" in result.stderr
    assert len(server.list_pids()) == 2
    assert not is_running(server.list_pids()[0])


def test_unresponsive_persistent_server_is_not_restarted(cli_with_daemon, release_path):
    server = start_server(cli_with_daemon, type="persistent")
    run_blocking_call_until_timeout(cli_with_daemon, release_path)
    result = cli_with_daemon(*ECHO_ARGUMENTS, exit_code=3, kind="server_busy", env=SHORT_BUSY_AND_STUCK_TIMEOUTS)
    assert "block" in result.message
    assert len(server.list_pids()) == 1
    assert is_running(server.list_pids()[0])
