"""A detached call keeps its server and the daemon running, until its result is read or expires."""

import contextlib
import os
import shutil
import signal
import sys
import time

import pytest
from harness import build_timers_env, is_running, wait_until
from servers.elicitation_setup import (
    CONFIRM_FORM,
    build_ask_arguments,
    build_work_arguments,
    configure_elicitation_server,
    get_call_states,
    parse_call_id,
)


def get_daemon_pid(cli):
    return cli("daemon", "status", "--json").parse_json()["pid"]


@pytest.fixture
def record_daemon_pid(cli_with_daemon):
    """Return a function that records the current daemon's pid. Each recorded daemon is terminated at teardown."""
    pids = []
    yield lambda: pids.append(get_daemon_pid(cli_with_daemon))
    for pid in filter(is_running, pids):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    wait_until(lambda: not any(map(is_running, pids)))


def test_server_of_detached_call_survives_max_idle_and_env_change(cli_with_daemon, release_path):
    server = configure_elicitation_server(cli_with_daemon, "modern", session={"maxIdle": 0.1, "parallelWrites": True})
    call_id = parse_call_id(cli_with_daemon(*build_work_arguments(until=release_path), "--detach"))
    cli_with_daemon(*build_work_arguments(), env={"API_TOKEN": "another"})
    busy_pid, idle_pid = server.list_pids()
    wait_until(lambda: not is_running(idle_pid))
    release_path.touch()
    assert cli_with_daemon("wait", call_id).parse_json() == "done"
    wait_until(lambda: not is_running(busy_pid))


def test_daemon_does_not_exit_while_result_is_unread(cli_with_daemon):
    server = configure_elicitation_server(cli_with_daemon, "modern", session={"type": "stateless"})
    call_id = parse_call_id(cli_with_daemon(*build_work_arguments(), "--detach", env=build_timers_env(idle=1)))
    wait_until(server.list_pids)
    daemon_pid = get_daemon_pid(cli_with_daemon)
    wait_until(lambda: not is_running(server.list_pids()[0]))
    time.sleep(1.6)  # outlasts the daemon's `idle` timer of 1 s
    assert cli_with_daemon("wait", call_id).parse_json() == "done"
    wait_until(lambda: not is_running(daemon_pid))


def test_detached_calls_survive_upgrade(cli_with_daemon, release_path, record_daemon_pid):
    server = configure_elicitation_server(cli_with_daemon, "legacy", session={"parallelWrites": True})
    installed_path = cli_with_daemon.tmp / "installed"  # replaced, since each install path has its own daemon
    shutil.copy(cli_with_daemon.mcpc_command[-1], installed_path)
    cli_with_daemon.mcpc_command = [sys.executable, "-IS", str(installed_path)]
    eliciting_call_id = parse_call_id(cli_with_daemon(*build_ask_arguments(CONFIRM_FORM), exit_code=6))
    running_call_id = parse_call_id(cli_with_daemon(*build_work_arguments(until=release_path), "--detach"))
    record_daemon_pid()
    os.replace(shutil.copy(installed_path, cli_with_daemon.tmp / "upgraded"), installed_path)
    cli_with_daemon(*build_work_arguments())
    record_daemon_pid()
    assert len(server.list_pids()) == 2
    release_path.touch()
    assert cli_with_daemon("wait", running_call_id).parse_json() == "done"
    assert cli_with_daemon("answer", eliciting_call_id, "decline").parse_json() == [{"action": "decline"}]
    wait_until(lambda: not is_running(server.list_pids()[0]))


def test_expired_result_is_reported(cli_with_daemon):
    configure_elicitation_server(cli_with_daemon, "modern")
    call_id = parse_call_id(cli_with_daemon(*build_work_arguments(), "--detach", env=build_timers_env(result=0.1)))
    wait_until(lambda: get_call_states(cli_with_daemon) == {})
    warning = cli_with_daemon("calls").stderr
    assert warning.startswith("warning: ")
    assert "1 unread result" in warning
    assert call_id in cli_with_daemon("daemon", "logs").stdout
    result = cli_with_daemon("wait", call_id, exit_code=5, kind="result_expired")
    assert "kept for" in result.message  # the cause is the retention time, not the count or size limit
