"""Process management on Windows: the daemon's loopback socket, job objects and Ctrl-C."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest
from harness import SERVERS, wait_until
from servers.faulty_peers import FaultyStdio
from windows.native import get_daemon_file_path, get_process_info, is_running, read_daemon_pid

# Starts an orphan process that ignores stdin, then runs the recorder.
START_ORPHAN_SCRIPT = f"""
import runpy, subprocess, sys
orphan_script = "import os, time; open('orphan', 'w').write(str(os.getpid())); time.sleep(300)"
parent_script = "import subprocess, sys; subprocess.Popen([sys.executable, '-c', sys.argv[1]], creationflags=8)"
subprocess.run([sys.executable, "-c", parent_script, orphan_script], stdin=subprocess.DEVNULL)
while not open("orphan", "a").tell():
    pass
runpy.run_path({str(SERVERS / "recorder.py")!r})
"""
# Runs a command in its own console, sends Ctrl-C after reading a line from stdin, and prints the exit code.
SEND_CTRL_C_SCRIPT = """
import ctypes, signal, subprocess, sys
ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
signal.signal(signal.SIGINT, lambda *_: None)
process = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
input()
ctypes.windll.kernel32.GenerateConsoleCtrlEvent(signal.CTRL_C_EVENT, 0)
print(process.wait())
"""


@pytest.fixture
def entry_with_orphan(recorder):
    return {**recorder.entry, "args": ["-ISc", START_ORPHAN_SCRIPT, "legacy"]}


def has_process_tree_exited(cli, recorder):
    """Return whether both the server and its orphan have exited."""
    pids = [*recorder.list_pids(), int((cli.cwd / "orphan").read_text())]
    return len(pids) == 2 and not any(map(is_running, pids))


def test_stopping_server_terminates_its_descendants(cli, recorder, entry_with_orphan):
    cli.configure(s=entry_with_orphan)
    cli("call", "s", "echo")
    if cli.use_daemon:
        assert is_running(int((cli.cwd / "orphan").read_text()))
        cli("session", "stop", "s")
    wait_until(lambda: has_process_tree_exited(cli, recorder))


def test_killing_mcpc_terminates_server_and_descendants(cli, recorder, entry_with_orphan):
    cli.configure(s=entry_with_orphan)
    call_process = cli.start("call", "s", "echo", "sleep:=300", "--no-check")
    wait_until(recorder.list_calls, 60)
    os.kill(read_daemon_pid(cli) if cli.use_daemon else call_process.pid, signal.SIGTERM)
    wait_until(lambda: has_process_tree_exited(cli, recorder))
    assert call_process.wait(60) == (5 if cli.use_daemon else signal.SIGTERM)


def test_server_that_stops_reading_times_out_and_is_terminated(cli):
    server = FaultyStdio(cli.tmp / "server")
    server.set_behavior(stall_after_listing=1)
    cli.configure(s=server.entry)
    cli.run_until_timeout("call", "s", "echo", "-", input=json.dumps({"text": "a" * 2_000_000}), timeout=2)
    cli("daemon", "stop")
    wait_until(lambda: not any(map(is_running, server.list_pids())))


def test_ctrl_c_cancels_call(cli, recorder):
    cli.configure(s=recorder.entry)
    argv = [sys.executable, "-c", SEND_CTRL_C_SCRIPT, *cli.build_argv("call", "s", "echo", "sleep:=300", "--no-check")]
    process_options = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "creationflags": subprocess.CREATE_NO_WINDOW,
    }
    with subprocess.Popen(argv, env=cli.env, cwd=cli.cwd, **process_options) as console_process:
        wait_until(recorder.list_calls, 60)
        # On Windows, Ctrl-C does not interrupt a blocking socket read. 7 s is less than the relay's 10 s ping interval.
        assert console_process.communicate(b"\n", timeout=7)[0].strip() == b"130"
    wait_until(lambda: recorder.list_received("notifications/cancelled"))


def test_concurrent_callers_share_one_daemon_and_one_server(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    processes = [cli_with_daemon.start("call", "s", "echo", f"text={index}") for index in range(6)]
    results = [json.loads(process.communicate(timeout=120)[0]) for process in processes]
    assert results == [{"text": str(index)} for index in range(6)]
    assert len(recorder.list_pids()) == 1
    daemon_pid = read_daemon_pid(cli_with_daemon)
    assert is_running(daemon_pid)
    cli_with_daemon("daemon", "stop")
    wait_until(lambda: not is_running(daemon_pid))
    wait_until(lambda: not is_running(recorder.list_pids()[0]))


def test_daemon_does_not_lock_its_start_directory(cli_with_daemon):
    directory = cli_with_daemon.cwd / "temporary"
    directory.mkdir()
    cli_with_daemon("daemon", "start", cwd=directory)
    directory.rmdir()
    assert is_running(read_daemon_pid(cli_with_daemon))


def test_daemon_responds_only_to_correct_client_secret(cli_with_daemon):
    cli_with_daemon("daemon", "start")
    port, client_secret, daemon_secret = get_daemon_file_path(cli_with_daemon, "socket").read_bytes().split()

    def send_handshake(handshake):
        with socket.create_connection(("127.0.0.1", int(port)), 30) as sock:
            sock.sendall(len(handshake).to_bytes(4, "big") + handshake)
            return sock.recv(256)

    assert send_handshake(b"0" * len(client_secret) + b" stop any") == b""
    assert daemon_secret in send_handshake(client_secret + b" ping any")


def test_client_sends_no_request_without_correct_daemon_secret(cli_with_daemon):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        get_daemon_file_path(cli_with_daemon, "socket").parent.mkdir(parents=True)
        get_daemon_file_path(cli_with_daemon, "socket").write_text(
            f"{listener.getsockname()[1]} client-secret daemon-secret"
        )
        version_process = cli_with_daemon.start("version")
        listener.settimeout(60)
        with listener.accept()[0] as sock:
            assert b"client-secret run" in sock.recv(256)
            sock.sendall(b"\0\0\0\x0bwrong ready")
            assert sock.recv(256) == b""
    assert version_process.communicate(timeout=60)[0].startswith(b"mcpc ")


@pytest.mark.parametrize("is_corrupted", [False, True])
def test_stale_socket_file_is_replaced_after_crash(cli_with_daemon, recorder, is_corrupted):
    cli_with_daemon.configure(s=recorder.entry)
    first_pid = get_process_info(cli_with_daemon)["pid"]
    os.kill(read_daemon_pid(cli_with_daemon), signal.SIGTERM)
    wait_until(lambda: not is_running(first_pid))
    if is_corrupted:
        get_daemon_file_path(cli_with_daemon, "socket").write_bytes(bytes(70))
    second_pid = get_process_info(cli_with_daemon)["pid"]
    assert second_pid != first_pid
    assert get_process_info(cli_with_daemon)["pid"] == second_pid
