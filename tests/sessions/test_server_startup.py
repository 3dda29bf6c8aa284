"""Slow, unresponsive and failed server starts, and the callers that wait for them."""

import re
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import build_timers_env, retry_with_longer_timeout, wait_until
from sessions.helpers import WRITE, call_write, list_sessions


def start_waiting_calls(cli, call_count):
    """Start `call_count` calls. Return their processes once each has reported that the server is starting."""
    processes = [cli.start(*WRITE, env=build_timers_env(start=0)) for _ in range(call_count)]
    for process in processes:
        assert b"still starting" in process.stderr.readline()
    return processes


def test_server_continues_starting_after_caller_times_out(cli_with_daemon, recorder):
    (recorder.directory / "hold").write_text("Downloading packages")
    cli_with_daemon.configure(s=recorder.entry)
    wait_until(
        lambda: "Downloading packages" in cli_with_daemon(*WRITE, "-t", 0.5, exit_code=3, kind="start_timeout").message
    )
    assert [row["state"] for row in list_sessions(cli_with_daemon)] == ["starting"]
    (recorder.directory / "hold").unlink()
    assert [call_write(cli_with_daemon)["pid"]] == recorder.list_pids()
    assert len(recorder.list_calls()) == 1


def test_timeout_flag_applies_to_start_without_daemon(cli_without_daemon, recorder):
    (recorder.directory / "hold").touch()
    cli_without_daemon.configure(s=recorder.entry)
    assert "-t SECONDS" in cli_without_daemon(*WRITE, "-t", 0.5, exit_code=3, kind="start_timeout", timeout=30).hint


@pytest.mark.parametrize("location", ["local", "remote"])
def test_start_timeouts_of_concurrent_callers_overlap(cli_with_daemon, recorder, location):
    def measure_call_duration(_):
        started_at = time.monotonic()
        cli_with_daemon(*WRITE, "-t", 2, exit_code=3, kind="start_timeout")
        return time.monotonic() - started_at

    (recorder.directory / "hold").touch()
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_socket, ThreadPoolExecutor(8) as executor:
        remote_entry = {"url": f"http://127.0.0.1:{unresponsive_socket.getsockname()[1]}/mcp"}
        cli_with_daemon.configure(s=recorder.entry if location == "local" else remote_entry)
        cli_with_daemon("daemon", "start")
        durations = list(executor.map(measure_call_duration, range(8)))
    assert max(durations) < min(durations) + 8, "serialized callers would differ by 14 s"
    assert len(recorder.list_pids()) == (location == "local")


def test_callers_share_one_start(cli_with_daemon, recorder):
    (recorder.directory / "hold").touch()
    cli_with_daemon.configure(s=recorder.entry)
    first_process, *other_processes = start_waiting_calls(cli_with_daemon, 3)
    first_process.kill()
    (recorder.directory / "hold").unlink()
    assert [process.wait(60) for process in other_processes] == [0, 0]
    assert len(recorder.list_pids()) == 1


def test_callers_share_the_failure_of_one_start(cli_with_daemon, recorder):
    (recorder.directory / "hold").touch()
    (recorder.directory / "fail").write_text("no access token")
    cli_with_daemon.configure(s={**recorder.entry, "protocolVersion": "legacy"})
    processes = start_waiting_calls(cli_with_daemon, 3)
    (recorder.directory / "hold").unlink()
    for process in processes:
        assert process.wait(60) == 3
        assert b"no access token" in process.stderr.read()
    assert len(recorder.list_pids()) == 1


def test_slow_start_is_reported_with_server_output(cli, recorder):
    def run_attempt(seconds):
        (recorder.directory / "hold").write_text("Open \x1b[4mthe login page\x1b[0m to continue")
        process = cli.start(*WRITE, env=build_timers_env(start=seconds))
        assert re.fullmatch(
            rb"(warning|note): server 's' is still starting: .*handshake.*\n", process.stderr.readline()
        )
        (recorder.directory / "hold").unlink()
        assert process.wait(60) == 0
        return process.stderr.read()  # empty if the `start` timer expired before the server's output

    cli.configure(s={**recorder.entry, "persistent": False})
    assert retry_with_longer_timeout(run_attempt) == b"  | Open the login page to continue\n"


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_failed_start_shows_first_and_last_lines_without_color(cli_without_daemon, stream):
    print_arguments = "'\\x1b[31mError: no access token\\x1b[0m', *['a line of usage'] * 5000, 'the last line'"
    source = f"import sys; print({print_arguments}, sep='\\n', file=sys.{stream}); sys.exit(1)"
    cli_without_daemon.configure(s={"command": sys.executable, "args": ["-ISc", source]})
    cli_without_daemon(*WRITE, exit_code=3, kind="start_failed")
    stderr = cli_without_daemon(*WRITE, exit_code=3).stderr
    assert "| Error: no access token\n" in stderr
    assert "| the last line\n" in stderr
    assert "[31m" not in stderr
    assert len(stderr.splitlines()) < 25
