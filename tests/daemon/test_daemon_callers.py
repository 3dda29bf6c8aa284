"""Callers that share one daemon are isolated: each has its own results, files and cancellation."""

import json
import os
import signal
import stat
import subprocess
import sys

import pytest
from daemon.helpers import get_daemon_status, get_resident_bytes, wait_for_exit, with_script
from harness import wait_until
from terminal import Terminal

from mcpc import ThreadPool

ECHO = ("call", "s", "echo", "--no-check")
# This caller pings the daemon every 0.05 s, and needs its working directory to compute the daemon's directory, as in
# some sandboxes. It releases the call after a ping that followed the removal of its working directory.
FREQUENT_PING_SCRIPT = """
import socket
release_path = sys.argv.pop(1)
working_directory = os.getcwd()
list_candidates = mcpc.list_daemon_directory_candidates
receive = mcpc.FramedSocket.receive
has_timed_out_after_removal = False
def receive_with_short_timeout(framed_socket):
    global has_timed_out_after_removal
    if has_timed_out_after_removal:
        open(release_path, "w").close()
    framed_socket.sock.settimeout(0.05)
    try:
        return receive(framed_socket)
    except socket.timeout:
        has_timed_out_after_removal = not os.path.exists(working_directory)
        raise
mcpc.list_daemon_directory_candidates = lambda *arguments: os.getcwd() and list_candidates(*arguments)
mcpc.FramedSocket.receive = receive_with_short_timeout
mcpc.delegate_to_daemon(mcpc.ClientProcessIO())
sys.exit("delegate_to_daemon returned, as if the command had not been sent")
"""
# Each caller is a fork, which avoids the startup time of an interpreter.
FORKED_CALLERS_SCRIPT = """
mcpc.exit_immediately = os._exit
for index in range(int(sys.argv[1])):
    sys.argv[1:] = ["call", "s", "echo", f"text={index}"]
    if not os.fork():
        mcpc.delegate_to_daemon(mcpc.ClientProcessIO())
        os._exit(99)
    assert os.wait()[1] == 0
"""


@pytest.fixture
def runner(cli_with_daemon, recorder):
    cli_with_daemon.configure(s={**recorder.entry, "session": {"parallelWrites": True}})
    return cli_with_daemon


def run_with_umask(umask, runner, *arguments):
    """Run mcpc with `arguments` under `umask`, and return its stdout."""
    options = {"env": runner.env, "cwd": runner.cwd, "stdin": subprocess.DEVNULL}
    return subprocess.check_output(runner.build_argv(*arguments), umask=umask, text=True, timeout=60, **options)


def get_mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def count_threads_and_descriptors(pid):
    if sys.platform == "linux":
        return [len(os.listdir(f"/proc/{pid}/{name}")) for name in ("task", "fd")]
    commands = (["ps", "-M", "-p", str(pid)], ["lsof", "-p", str(pid)])
    return [subprocess.check_output(command).count(b"\n") for command in commands]


def test_fifty_concurrent_callers_start_one_daemon_and_get_own_results(runner, recorder):
    callers = [runner.start(*ECHO, f"text={index}", stdin=subprocess.DEVNULL) for index in range(50)]
    outputs = [caller.communicate(timeout=180) for caller in callers]
    assert outputs == [(b'{"text": "%d"}\n' % index, b"") for index in range(50)]
    assert len(recorder.list_pids()) == 1
    assert len(recorder.list_calls()) == 50
    assert runner("daemon", "logs").stdout.count("started as process") == 1


def test_slow_call_does_not_block_other_callers(runner, recorder):
    slow_caller = runner.start(*ECHO, "sleep:=600", "-t", "600")
    wait_until(recorder.list_calls)
    assert runner(*ECHO, "text=quick").parse_json() == {"text": "quick"}
    assert slow_caller.poll() is None
    assert len(recorder.list_pids()) == 1


def test_slow_startup_does_not_block_other_servers(runner, recorder):
    script = "import sys; open('started', 'w'); sys.stdin.read()"
    runner.configure(s=recorder.entry, unresponsive={"command": sys.executable, "args": ["-ISc", script]})
    slow_caller = runner.start("call", "unresponsive", "echo", "{}")
    wait_until((runner.cwd / "started").exists)
    assert runner(*ECHO, "text=quick").parse_json() == {"text": "quick"}
    assert slow_caller.poll() is None


def test_stalled_reader_blocks_no_caller_and_loses_no_output(runner):
    large_text = "0123456789" * 400_000
    (runner.cwd / "large").write_text(large_text)
    stalled_caller = runner.start(*ECHO, "text@=large")
    first_byte = os.read(stalled_caller.stdout.fileno(), 1)
    assert runner(*ECHO, "text=quick").parse_json() == {"text": "quick"}
    assert stalled_caller.poll() is None
    assert json.loads(first_byte + stalled_caller.communicate(timeout=60)[0]) == {"text": large_text}


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_terminated_caller_cancels_only_its_own_call(runner, recorder, signal_number):
    other_caller = runner.start(*ECHO, "sleep:=600", "-t", "600")
    wait_until(recorder.list_calls)
    terminated_caller = runner.start(*ECHO, "sleep:=600", "-t", "600")
    wait_until(lambda: len(recorder.list_calls()) == 2)
    os.killpg(terminated_caller.pid, signal_number)
    assert terminated_caller.wait(60) == -signal_number
    wait_until(lambda: recorder.list_received("notifications/cancelled"))
    assert runner(*ECHO, "text=next").parse_json() == {"text": "next"}
    cancelled_ids = [message["params"]["requestId"] for message in recorder.list_received("notifications/cancelled")]
    assert cancelled_ids == [recorder.list_received("tools/call")[1]["id"]]
    assert other_caller.poll() is None
    assert len(recorder.list_pids()) == 1


def test_ctrl_c_on_terminal_releases_session(runner, recorder):
    runner.configure(s={**recorder.entry, "session": {"maxIdle": 0.1}})
    terminal = Terminal(runner, *ECHO, "sleep:=600")
    terminal.expect("connecting to s")
    wait_until(recorder.list_calls)
    terminal.type("\x03")
    assert terminal.finish() == -signal.SIGINT
    wait_for_exit(recorder.list_pids()[0])


def test_killed_batch_cancels_its_calls_and_releases_session(runner, recorder):
    recorder.set_tools({"echo": {"type": "object"}})
    runner.configure(s={**recorder.entry, "session": {"maxIdle": 0.1, "parallelWrites": True}})
    batch = runner.start("batch", "--parallel", "3")
    batch.stdin.write(b'{"server": "s", "tool": "echo", "arguments": {"sleep": 600}}\n' * 9)
    batch.stdin.flush()
    wait_until(lambda: len(recorder.list_calls()) == 3)
    batch.kill()
    wait_for_exit(recorder.list_pids()[0])
    assert recorder.list_received("notifications/cancelled")
    assert len(recorder.list_calls()) == 3


def test_ctrl_c_stops_batch_that_prints_nothing(runner, recorder):
    """Each call ends before a wait polls for the cancellation, and the batch has no write that could fail."""
    recorder.set_tools({"echo": {"type": "object"}})
    runner.configure(s={**recorder.entry, "session": {"maxIdle": 0.1}})
    batch = runner.start("batch", "--failures")
    batch.stdin.write(b'{"server": "s", "tool": "echo", "arguments": {"sleep": 0.02}}\n' * 200)
    batch.stdin.flush()
    wait_until(recorder.list_calls)
    batch.send_signal(signal.SIGINT)
    assert batch.wait(60) == -signal.SIGINT
    wait_for_exit(recorder.list_pids()[0])
    assert len(recorder.list_calls()) < 200


def test_pending_call_survives_removal_of_callers_cwd_and_runs_once(runner, recorder):
    runner("daemon", "start")
    release_path = runner.tmp / "release"
    working_directory = runner.cwd / "worktree"
    working_directory.mkdir()
    caller = with_script(runner, FREQUENT_PING_SCRIPT).start(
        release_path, *ECHO, f"until={release_path}", cwd=working_directory, stdin=subprocess.DEVNULL
    )
    wait_until(recorder.list_calls)
    working_directory.rmdir()
    stdout, stderr = caller.communicate(timeout=60)
    assert stderr == b""
    assert caller.returncode == 0
    assert json.loads(stdout) == {"until": str(release_path)}
    assert len(recorder.list_calls()) == 1


def test_daemon_inherits_no_descriptor_from_its_first_caller(runner):
    read_fd, write_fd = os.pipe()
    caller = runner.start(*ECHO, "text=first", pass_fds=[write_fd])
    os.close(write_fd)
    # Neither read would reach EOF while the daemon had the write end open.
    assert caller.communicate(timeout=60) == (b'{"text": "first"}\n', b"")
    os.set_blocking(read_fd, False)
    assert os.read(read_fd, 1) == b""
    os.close(read_fd)
    assert get_daemon_status(runner)["sessions"] == 1


def test_dev_fd_paths_refer_to_callers_descriptors(cli, recorder):
    for text in ("starts the daemon", "uses the running daemon"):
        fds = []
        for content in (json.dumps({"mcpServers": {"s": recorder.entry}}), text):
            read_fd, write_fd = os.pipe()
            os.write(write_fd, content.encode())
            os.close(write_fd)
            fds.append(read_fd)
        caller = cli.start(*ECHO, "--config", f"/dev/fd/{fds[0]}", f"text@=/dev/fd/{fds[1]}", pass_fds=fds)
        assert caller.communicate(timeout=60) == (json.dumps({"text": text}).encode() + b"\n", b"")
        for fd in fds:
            os.close(fd)


def test_relative_paths_resolve_from_callers_cwd(runner):
    runner("daemon", "start", cwd=runner.home)
    (runner.cwd / "note").write_text("here")
    assert runner(*ECHO, "text@=note").parse_json() == {"text": "here"}
    assert runner(*ECHO, "text@=/dev/stdin", input="piped").parse_json() == {"text": "piped"}
    result = runner(*ECHO, "text@=absent", exit_code=2, kind="file_error")
    assert "'absent'" in result.message
    assert "No such file" in result.message


def test_output_directory_is_created_with_callers_umask(runner):
    run_with_umask(0o077, runner, "daemon", "start")
    image_result = {"content": [{"type": "image", "mimeType": "image/png", "data": "AAAA"}]}
    output = run_with_umask(0o002, runner, *ECHO, f"result:={json.dumps(image_result)}", "--output-dir", "out")
    [saved_path] = (runner.cwd / "out").iterdir()
    assert output.startswith(str(saved_path))
    assert get_mode(saved_path.parent) == 0o775
    assert get_mode(saved_path) == 0o600


def test_hybrid_server_has_callers_umask(runner):
    runner.configure(s={"command": runner.mcpc_command[0], "args": runner.build_argv("serve", ".")[1:]})
    runner.env["ALLOWED_COMMANDS"] = "touch"
    for umask in (0o002, 0o077):
        run_with_umask(umask, runner, "call", "s", "run_command", f"command=touch {umask}")
        assert get_mode(runner.cwd / str(umask)) == 0o666 & ~umask


def test_calls_leak_no_memory_threads_or_descriptors(runner, recorder):
    run_forked_callers = with_script(runner, FORKED_CALLERS_SCRIPT)
    runner(*ECHO)
    daemon_pid = get_daemon_status(runner)["pid"]
    run_forked_callers(100, timeout=None)
    initial_bytes = get_resident_bytes(daemon_pid)
    initial_thread_count, initial_descriptor_count = count_threads_and_descriptors(daemon_pid)
    run_forked_callers(400, timeout=None)
    assert len(recorder.list_calls()) == 501

    def has_released_resources():
        thread_count, descriptor_count = count_threads_and_descriptors(daemon_pid)
        max_thread_count = initial_thread_count + ThreadPool.MAX_IDLE_THREADS
        return thread_count <= max_thread_count and descriptor_count <= initial_descriptor_count

    wait_until(has_released_resources)
    assert get_resident_bytes(daemon_pid) - initial_bytes < 1500 * 1024
    assert initial_bytes < 40_000 * 1024  # includes the coverage tracer, if it is enabled
