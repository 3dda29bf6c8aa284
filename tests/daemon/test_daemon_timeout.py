"""`-t` bounds the wait for a daemon that is suspended or CPU-bound."""

import contextlib
import json
import os
import signal
import subprocess

import pytest
from daemon.helpers import get_daemon_status, with_script
from harness import is_running, wait_until

import mcpc as library

ECHO = ("call", "s", "echo", "--no-check")
# On SIGUSR1 this daemon holds the GIL and uses the CPU until it is killed.
CPU_BOUND_DAEMON_SCRIPT = """
import signal
def hold_gil(*_):
    open("spinning", "w").close()
    sys.setswitchinterval(1000)
    while True:
        pass
signal.signal(signal.SIGUSR1, hold_gil)
mcpc.main()
"""


@contextlib.contextmanager
def suspend_daemon(runner):
    pid = get_daemon_status(runner)["pid"]
    os.kill(pid, signal.SIGSTOP)
    try:
        yield pid
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def test_timeout_with_suspended_daemon_exits_3_and_sends_nothing(cli_with_daemon, recorder):
    cli_with_daemon.configure(s={**recorder.entry, "persistent": True})
    cli_with_daemon(*ECHO, "text=before")
    cli_with_daemon.set_timers(greeting=100)
    with suspend_daemon(cli_with_daemon) as pid:
        commands = [(*ECHO, "text=unsent", "--json"), ("list-tools", "s", "--json"), ("--json",)]
        callers = [cli_with_daemon.start(*arguments, "-t", 1) for arguments in commands]
        for caller in callers:
            stdout, stderr = caller.communicate(timeout=20)
            assert caller.returncode == 3
            assert stdout == b""
            error = json.loads(stderr)["error"]
            assert error["exit"] == 3
            assert error["kind"] == "daemon_unavailable"
        assert is_running(pid)
    cli_with_daemon(*ECHO, "text=after")
    assert [call["arguments"]["text"] for call in recorder.list_calls()] == ["before", "after"]
    assert len(recorder.list_pids()) == 1


def test_timeout_bounds_sum_of_handshakes_with_suspended_daemon(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    cli_with_daemon("session", "start", "s")
    cli_with_daemon.set_timers(greeting=2)
    with suspend_daemon(cli_with_daemon) as pid:
        # Each of the two handshakes takes 2.6 s, so only their sum exceeds the timeout.
        cli_with_daemon(*ECHO, "text=unsent", "-t", 4, exit_code=3, kind="daemon_unavailable")
        assert is_running(pid)
    assert recorder.list_calls() == []


def test_timeout_with_daemon_suspended_during_call_exits_5(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    cli_with_daemon("session", "start", "s")
    cli_with_daemon.set_timers(greeting=100)
    caller = cli_with_daemon.start(*ECHO, "sleep:=600", "-t", 1.5)
    wait_until(recorder.list_calls)
    with suspend_daemon(cli_with_daemon):
        assert caller.wait(20) == 5


def test_timeout_with_cpu_bound_daemon_exits_3_and_stop_terminates_it(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    script_runner = with_script(cli_with_daemon, CPU_BOUND_DAEMON_SCRIPT)
    daemon = script_runner.start("daemon", "start", "--foreground", stderr=subprocess.DEVNULL)
    assert daemon.stdout.readline()
    daemon.send_signal(signal.SIGUSR1)
    wait_until((cli_with_daemon.cwd / "spinning").exists)
    cli_with_daemon.set_timers(greeting=0.2)
    cli_with_daemon(*ECHO, "text=unsent", "-t", 1, exit_code=3, kind="daemon_unavailable", timeout=20)
    cli_with_daemon("doctor", "-t", 1, exit_code=None, timeout=20)
    assert daemon.poll() is None
    assert cli_with_daemon("daemon", "stop", "--json").parse_json()["stopped"]
    assert daemon.wait(20) == -signal.SIGKILL
    assert recorder.list_calls() == []


@pytest.mark.parametrize(
    ("arguments", "expected_timeout"),
    [
        ("call s t", library.NO_TIMEOUT),
        ("call s t -t 7", 7),
        ("-t7 call s t", 7),
        ("--timeout 7.5", 7.5),
        ("--timeout=7", 7),
        ("-t 7 -t 9", 9),
        ("-t 0.01", 1),
        ("-t 0", 3600),
        ("-t", library.NO_TIMEOUT),
        ("-t invalid", library.NO_TIMEOUT),
        ("run -- server -t 7", library.NO_TIMEOUT),
        ("call s t text=-t 7", library.NO_TIMEOUT),
    ],
)
def test_daemon_timeout_is_parsed_from_arguments(arguments, expected_timeout):
    assert library.parse_daemon_timeout(arguments.split()) == expected_timeout
