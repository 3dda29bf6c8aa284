"""The daemon starts and exits: by the `daemon` commands, on a signal, and when it is idle."""

import json
import re
import signal
import time

import pytest
from daemon.helpers import get_daemon_status, start_daemon, wait_for_exit
from harness import build_timers_env, is_running

import mcpc as library

ECHO = ("call", "s", "echo", "text=hello")
IDLE_TIMEOUT = 1  # seconds


def start_daemon_with_idle_timeout(runner, *arguments):
    """Run the command `arguments`, which starts a daemon with `IDLE_TIMEOUT`. Return the daemon's pid."""
    runner(*arguments, env=build_timers_env(idle=IDLE_TIMEOUT))
    return get_daemon_status(runner)["pid"]


def is_running_after_idle_timeout(pid):
    time.sleep(IDLE_TIMEOUT + 0.6)  # outlasts the `idle` timer and two of the daemon's 0.25 s maintenance intervals
    return is_running(pid)


def test_start_status_restart_and_stop_print_json(runner):
    assert get_daemon_status(runner) == {"running": False}
    initial_status = start_daemon(runner)
    assert set(initial_status) == {"running", "pid", "version", "uptime", "sessions", "commands", "folder"}
    assert initial_status["running"] is True
    assert initial_status["version"] == library.__version__
    assert initial_status["sessions"] == 0
    assert start_daemon(runner)["pid"] == initial_status["pid"]
    runner(*ECHO)
    assert runner("--json", "daemon", "status").parse_json()["sessions"] == 1
    restart_status = runner("daemon", "restart", "--json").parse_json()
    assert restart_status["pid"] != initial_status["pid"]
    assert restart_status["sessions"] == 0
    assert runner("--json", "daemon", "stop").parse_json() == {"running": False, "stopped": True}
    assert runner("daemon", "stop", "--json").parse_json() == {"running": False, "stopped": False}
    wait_for_exit(initial_status["pid"], restart_status["pid"])


def test_daemon_commands_print_text(runner):
    assert runner("daemon", "status").stdout == "The daemon is not running.\n"
    assert runner("daemon", "stop").stdout == "The daemon is not running.\n"
    assert runner("daemon", "logs").stdout == ""
    restart_output = runner("daemon", "restart").stdout
    assert re.fullmatch(r"The daemon is running: process \d+, up \d+ s, sessions: 0\.\n", restart_output)
    assert runner("daemon", "stop").stdout == "Stopped the daemon.\n"
    result = runner("daemon", "begin", exit_code=2, kind="invalid_usage")
    assert "'begin'" in result.message
    assert "start, stop, status, restart, logs" in result.message


def test_commands_that_need_no_server_start_no_daemon(runner):
    for command in ("version", "list-servers", "--help"):
        runner(command)
    runner("call", "absent", "echo", exit_code=2, kind="unknown_server")
    assert get_daemon_status(runner) == {"running": False}


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_foreground_daemon_prints_log_and_exits_on_signal(runner, recorder, signal_number):
    runner.configure(s={**recorder.entry, "session": {"autoStart": True}})
    daemon = runner.start("daemon", "start", "--foreground")
    assert daemon.stdout.readline().endswith(b"started as process %d\n" % daemon.pid)
    assert b"'s'" in daemon.stdout.readline()
    runner(*ECHO)
    result = runner("daemon", "start", "--foreground", "--json", exit_code=2, kind="already_exists")
    assert "mcpc daemon stop" in result.hint
    daemon.send_signal(signal_number)
    assert daemon.communicate(timeout=60)[0].endswith(b"daemon exited: the daemon was stopped\n")
    assert daemon.returncode == 0
    [server_pid] = recorder.list_pids()
    assert not is_running(server_pid)


def test_foreground_daemon_prints_json_lines(runner):
    daemon = runner.start("daemon", "start", "--foreground", "--json")
    assert f"process {daemon.pid}" in json.loads(daemon.stdout.readline())
    runner.stop_daemon()
    assert daemon.wait(60) == 0


def test_daemon_exits_when_it_has_no_session_and_no_command(runner):
    daemon_pid = start_daemon_with_idle_timeout(runner, *ECHO)
    assert is_running_after_idle_timeout(daemon_pid)
    batch = runner.start("batch")
    batch.stdin.write(b"{}\n")
    batch.stdin.flush()
    assert json.loads(batch.stdout.readline())["error"]["kind"] == "invalid_batch_line"
    runner("session", "stop", "s")
    assert is_running_after_idle_timeout(daemon_pid)
    batch.communicate(timeout=60)
    wait_for_exit(daemon_pid)
    assert runner("daemon", "logs", "--tail", "1").stdout.endswith("daemon exited: the daemon was idle\n")
    assert get_daemon_status(runner) == {"running": False}


def test_daemon_start_disables_idle_timeout(runner):
    daemon_pid = start_daemon_with_idle_timeout(runner, "daemon", "start")
    assert is_running_after_idle_timeout(daemon_pid)
    runner.stop_daemon()
    wait_for_exit(daemon_pid)
