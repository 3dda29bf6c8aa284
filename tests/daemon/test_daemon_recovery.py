"""After a crash of the daemon or a server, the next command works, reports lost state, and repeats no call."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from daemon.helpers import get_daemon_status, kill_and_wait, start_daemon, wait_for_exit
from harness import SERVERS, build_timers_env, is_running, wait_until

ECHO = ("call", "s", "echo", "--no-check")
# The text that identifies each killed process in a warning or an error.
TERMINATION_REASONS = {"server": "signal 9", "daemon": "daemon"}
# A server and its child process, both of which ignore EOF on stdin and SIGTERM.
IGNORE_SHUTDOWN_SCRIPT = f"""
import os, runpy, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if child_pid := os.fork():
    with open("child_pid", "w") as file:
        file.write(str(child_pid))
    runpy.run_path({str(SERVERS / "recorder.py")!r})
time.sleep(120)
"""


@pytest.fixture
def runner(cli_with_daemon, recorder):
    cli_with_daemon.configure(s={**recorder.entry, "persistent": True})
    return cli_with_daemon


def kill_server_or_daemon(runner, recorder, killed_process):
    kill_and_wait(recorder.list_pids()[0] if killed_process == "server" else get_daemon_status(runner)["pid"])


def list_sent_texts(recorder):
    return [call["arguments"]["text"] for call in recorder.list_calls()]


def assert_session_lost(runner, expected_reason, **options):
    result = runner(*ECHO, "text=rejected", exit_code=3, kind="session_lost", **options)
    assert "'s'" in result.message
    assert expected_reason in result.message


def start_server_that_ignores_shutdown(runner, recorder):
    """Start `IGNORE_SHUTDOWN_SCRIPT` in the daemon, and return the pids of the server and its child."""
    runner.configure(
        s={**recorder.entry, "command": sys.executable, "args": ["-ISc", IGNORE_SHUTDOWN_SCRIPT, "legacy"]}
    )
    runner(*ECHO)
    return [*recorder.list_pids(), int((runner.cwd / "child_pid").read_text())]


def list_reaper_pids(daemon_pid):
    process_lines = subprocess.check_output(["ps", "-A", "-ww", "-o", "ppid=,pid=,args="], text=True).splitlines()
    return [
        int(line.split()[1]) for line in process_lines if line.split()[0] == str(daemon_pid) and "mcpc's reaper" in line
    ]


@pytest.mark.parametrize("session_type", ["hybrid", "persistent"])
@pytest.mark.parametrize("killed_process", TERMINATION_REASONS)
def test_call_after_kill_reports_lost_state_and_recovers(runner, recorder, session_type, killed_process):
    runner.configure(s={**recorder.entry, "session": {"type": session_type}})
    runner(*ECHO, "text=before")
    kill_server_or_daemon(runner, recorder, killed_process)
    if session_type == "persistent":
        assert_session_lost(runner, TERMINATION_REASONS[killed_process])
        runner(*ECHO, "text=after")
    else:
        [warning] = runner(*ECHO, "text=after").stderr.splitlines()
        assert warning.startswith("warning: server 's'")
        assert TERMINATION_REASONS[killed_process] in warning
    assert list_sent_texts(recorder) == ["before", "after"]
    wait_for_exit(recorder.list_pids()[0])


@pytest.mark.parametrize("killed_process", TERMINATION_REASONS)
@pytest.mark.parametrize("flags", [[], ["--json"]], ids=["text", "json"])
def test_call_interrupted_by_kill_exits_5_and_is_not_retried(runner, recorder, killed_process, flags):
    caller = runner.start(*ECHO, "text=interrupted", "sleep:=600", *flags)
    wait_until(recorder.list_calls)
    kill_server_or_daemon(runner, recorder, killed_process)
    stdout, stderr = caller.communicate(timeout=60)
    assert caller.returncode == 5
    assert stdout == b""
    if flags:
        error = json.loads(stderr.splitlines()[-1])["error"]
        assert error["exit"] == 5
        assert error["kind"] == "connection_lost"
    else:
        [error_line] = [line for line in stderr.splitlines() if line.startswith(b"error: ")]
        assert b"may have run" in error_line
    assert_session_lost(runner, TERMINATION_REASONS[killed_process])
    runner(*ECHO, "text=after")
    assert list_sent_texts(recorder) == ["interrupted", "after"]


def test_stale_socket_is_not_reported_as_running_daemon(runner):
    status = start_daemon(runner)
    kill_and_wait(status["pid"])
    assert Path(status["folder"], "socket").is_socket()
    assert get_daemon_status(runner) == {"running": False}
    assert runner("daemon", "stop", "--json").parse_json() == {"running": False, "stopped": False}
    assert start_daemon(runner)["pid"] != status["pid"]


def test_process_named_by_stale_pid_file_is_not_killed(runner):
    status = start_daemon(runner)
    kill_and_wait(status["pid"])
    unrelated_process = runner.start("serve", ".")
    Path(status["folder"], "pid").write_text(str(unrelated_process.pid))
    runner.stop_daemon()
    runner(*ECHO, "text=after")
    assert unrelated_process.poll() is None


def test_hung_daemon_is_replaced(runner, recorder):
    runner(*ECHO, "text=before")
    daemon_pid = get_daemon_status(runner)["pid"]
    os.kill(daemon_pid, signal.SIGSTOP)
    assert_session_lost(runner, "daemon", env=build_timers_env(greeting=1))
    runner(*ECHO, "text=after")
    assert list_sent_texts(recorder) == ["before", "after"]
    wait_for_exit(daemon_pid, recorder.list_pids()[0])


def test_caller_exits_5_when_daemon_hangs_during_call(runner, recorder):
    runner("session", "start", "s")
    caller = runner.start(*ECHO, "text=interrupted", "sleep:=600", "--json", env=build_timers_env(greeting=0.5))
    wait_until(recorder.list_calls)
    daemon_pid = get_daemon_status(runner)["pid"]
    os.kill(daemon_pid, signal.SIGSTOP)
    error = json.loads(caller.communicate(timeout=90)[1])["error"]
    assert error["kind"] == "connection_lost"
    assert "may have run" in error["message"]
    assert caller.returncode == 5
    kill_and_wait(daemon_pid)
    assert list_sent_texts(recorder) == ["interrupted"]


def test_status_reports_hung_daemon_and_stop_kills_it(runner):
    daemon_pid = start_daemon(runner)["pid"]
    os.kill(daemon_pid, signal.SIGSTOP)
    runner.set_timers(greeting=0.1)
    assert get_daemon_status(runner) == {"running": True, "pid": daemon_pid, "problem": "does not respond"}
    assert runner("daemon", "stop", "--json").parse_json()["stopped"]
    wait_for_exit(daemon_pid)


def test_hung_daemon_with_deleted_socket_is_replaced(runner):
    status = start_daemon(runner)
    os.kill(status["pid"], signal.SIGSTOP)
    try:
        Path(status["folder"], "socket").unlink()
        assert runner(*ECHO, "text=after", env=build_timers_env(greeting=1)).parse_json() == {"text": "after"}
        wait_for_exit(status["pid"])
    finally:
        if is_running(status["pid"]):
            kill_and_wait(status["pid"])


def test_daemon_and_servers_exit_when_daemon_directory_is_deleted(runner, recorder):
    runner(*ECHO, "text=before")
    status = get_daemon_status(runner)
    shutil.rmtree(status["folder"])
    wait_for_exit(status["pid"], recorder.list_pids()[0])
    result = runner(*ECHO, "text=rejected", exit_code=3, kind="session_lost")
    assert "daemon" in result.message
    runner(*ECHO, "text=after")
    assert runner(*ECHO, "text=again").stderr == ""
    assert list_sent_texts(recorder) == ["before", "after", "again"]


def test_started_session_stays_persistent_after_daemon_is_killed(runner, recorder):
    runner.configure(s=recorder.entry)
    runner("session", "start", "s")
    kill_and_wait(get_daemon_status(runner)["pid"])
    assert_session_lost(runner, "daemon")
    runner(*ECHO)
    assert [row["type"] for row in runner("session", "list", "--json").parse_json()] == ["persistent"]


@pytest.mark.parametrize("action", ["stop", "kill"])
def test_no_server_process_outlives_daemon(runner, recorder, action):
    server_pids = start_server_that_ignores_shutdown(runner, recorder)
    daemon_pid = get_daemon_status(runner)["pid"]
    assert all(map(is_running, server_pids))
    if action == "stop":
        runner.stop_daemon()
        assert not is_running(server_pids[0])
    else:
        kill_and_wait(daemon_pid)
    wait_for_exit(daemon_pid, *server_pids)


def test_killed_reaper_is_replaced(runner, recorder):
    server_pids = start_server_that_ignores_shutdown(runner, recorder)
    daemon_pid = get_daemon_status(runner)["pid"]
    [reaper_pid] = list_reaper_pids(daemon_pid)
    kill_and_wait(reaper_pid)
    wait_until(lambda: list_reaper_pids(daemon_pid))
    runner(*ECHO)
    kill_and_wait(daemon_pid)
    wait_for_exit(*server_pids)


def test_daemon_stop_aborts_pending_calls_and_startups(runner, recorder):
    script = "import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(120)"
    runner.configure(s=recorder.entry, unresponsive={"command": sys.executable, "args": ["-ISc", script]})
    waiting_caller = runner.start(*ECHO, "sleep:=600")
    connecting_caller = runner.start("call", "unresponsive", "echo", "{}")
    wait_until(recorder.list_calls)
    wait_until((runner.cwd / "pid").exists)
    unresponsive_pid = int(wait_until((runner.cwd / "pid").read_text))
    runner.stop_daemon()
    assert not is_running(recorder.list_pids()[0])
    assert not is_running(unresponsive_pid)
    assert waiting_caller.wait(60) == 5
    assert connecting_caller.wait(60) in (3, 5)
    assert get_daemon_status(runner) == {"running": False}
