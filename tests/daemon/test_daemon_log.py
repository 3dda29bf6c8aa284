"""The daemon's log records starts and exits, has a bounded size, and contains no secret."""

import os
import re
import signal
import subprocess
from pathlib import Path

from daemon.helpers import get_daemon_status, start_daemon
from harness import wait_until

import mcpc as library

ECHO = ("call", "s", "echo", "text=hello")
SECRET = "s3cr3t-0f-the-test"


def kill_server(runner, pid):
    """Kill the server process `pid`, and wait until the daemon has detected its exit."""
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: runner("session", "list", "--json").parse_json()[0]["state"] == "ended")


def test_log_records_starts_and_exits_and_persists_after_stop(runner):
    runner(*ECHO)
    runner.stop_daemon()
    log_lines = runner("daemon", "logs", "--json").parse_json()
    assert all(re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ ", line) for line in log_lines)
    assert ["'s'" in line for line in log_lines] == [False, True, True, False]
    assert [line.endswith(library.SHUTDOWN_REASON_STOPPED) for line in log_lines] == [False, False, True, True]
    assert runner("daemon", "logs", "--tail", "2").stdout.splitlines() == log_lines[-2:]
    assert "--tail" in runner("daemon", "logs", "--tail", "0", exit_code=2, kind="invalid_usage").message


def test_log_size_is_bounded(runner):
    directory = Path(runner.list_daemon_directories()[0])
    directory.mkdir(0o700, parents=True)
    daemon = library.Daemon(str(directory), runner.env, library.do_nothing)
    daemon.log("y " * 100_000)
    for index in range(1, 3000):
        daemon.log(f"{index} {'x' * 300}")
    total_size = sum(path.stat().st_size for path in directory.iterdir())
    assert 0 < total_size < 2 * library.MAX_DAEMON_LOG_BYTES + 2000
    indexes = [int(line.split()[1]) for line in runner("daemon", "logs", "--tail", "5000").stdout.splitlines()]
    assert len(indexes) > 700
    assert indexes == list(range(3000 - len(indexes), 3000))
    assert len(runner("daemon", "logs").stdout.splitlines()) == 50


def test_full_log_is_rotated_and_remains_readable(runner):
    directory = Path(start_daemon(runner)["folder"])
    log_path = directory / "log"
    with open(log_path, "a") as log_file:
        log_file.write("an earlier line\n" * 100_000)
    runner("session", "start", "s")
    wait_until((directory / "log.old").exists)
    log_lines = runner("daemon", "logs", "--tail", 20).stdout.splitlines()
    assert log_lines[0] == "an earlier line"
    assert "'s'" in log_lines[-1]
    assert not log_path.exists() or log_path.stat().st_size < 10_000


def test_log_state_files_and_daemon_argv_contain_no_secret(runner, recorder):
    entry = {**recorder.entry, "env": {**recorder.entry["env"], "TOKEN": "${REFERENCED}"}, "persistent": True}
    script = f"""
import os, runpy, sys
print(os.environ["TOKEN"], os.environ["INHERITED_TOKEN"], file=sys.stderr, flush=True)
runpy.run_path({entry["args"][1]!r})
"""
    runner.configure(s={**entry, "args": ["-ISc", script, "legacy"]})
    runner.env.update(REFERENCED=f"{SECRET}-1", INHERITED_TOKEN=f"{SECRET}-2")
    runner("call", "s", "echo", f"text={SECRET}-3")
    kill_server(runner, recorder.list_pids()[0])
    runner(*ECHO, exit_code=3, kind="session_lost")
    runner(*ECHO)
    daemon_pid = get_daemon_status(runner)["pid"]
    command_line = subprocess.check_output(["ps", "-ww", "-o", "args=", "-p", str(daemon_pid)], text=True)
    assert command_line.split()[-2:] == ["daemon", "_run"]
    assert SECRET not in command_line
    kill_server(runner, recorder.list_pids()[1])
    runner.stop_daemon()
    assert "signal 9" in runner("daemon", "logs").stdout
    assert [path for path in runner.home.rglob("*") if path.is_file() and SECRET in path.read_text()] == []
