"""The location, permissions and removal of the directory that contains the daemon's socket."""

import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from daemon.helpers import get_daemon_status, kill_and_wait, set_home, start_daemon, with_command
from harness import is_running, wait_until

ECHO = ("call", "s", "echo", "text=hello")
ECHO_OUTPUT = '{"text": "hello"}\n'
CONNECT_AS_NOBODY_SCRIPT = """
import os, pwd, socket, sys
sock = socket.socket(socket.AF_UNIX)
nobody = pwd.getpwnam("nobody")
os.setgroups([])
os.setgid(nobody.pw_gid)
os.setuid(nobody.pw_uid)
os.lstat(sys.argv[1])
print(os.strerror(sock.connect_ex(sys.argv[1] + "/socket")))
"""


@pytest.fixture
def state_directory(cli_with_daemon):
    """The parent of the daemon directories, under an XDG_STATE_HOME that is short enough for a socket path."""
    with tempfile.TemporaryDirectory(dir="/tmp") as state_home:
        cli_with_daemon.env["XDG_STATE_HOME"] = state_home
        yield Path(state_home, "mcpc")
        cli_with_daemon.stop_daemon()


def test_directory_depends_on_state_home_and_not_on_tmpdir(runner, tmp_path):
    status = start_daemon(runner)
    assert Path(status["folder"]).parent == runner.home / ".local" / "state" / "mcpc"
    assert get_daemon_status(runner, env={"TMPDIR": tmp_path})["pid"] == status["pid"]
    assert get_daemon_status(runner, env={"XDG_STATE_HOME": runner.home}) == {"running": False}


def test_daemon_runs_with_long_home_path(cli_with_daemon, recorder):
    set_home(cli_with_daemon, cli_with_daemon.home / ("long" * 50) / ("é" * 100))
    cli_with_daemon.configure(s={**recorder.entry, "persistent": True})
    for _ in range(2):
        assert cli_with_daemon(*ECHO).stdout == ECHO_OUTPUT
    assert len(recorder.list_pids()) == 1
    assert len(os.fsencode(get_daemon_status(cli_with_daemon)["folder"] + "/socket")) < 104  # the limit on macOS


def test_daemon_runs_with_unwritable_home(runner, recorder):
    # Root ignores permissions, but no user can create a directory under a regular file.
    for name in (".local", ".cache"):
        (runner.home / name).touch()
    runner("session", "start", "s")
    assert runner(*ECHO).stderr == ""
    assert "CHANGED" in runner(*ECHO, env={"CHANGED": "1"}, exit_code=3, kind="session_changed").message
    assert "echo" in runner().stdout
    assert len(recorder.list_pids()) == 1
    assert len(recorder.list_received("tools/list")) == 1


def test_socket_is_accessible_only_to_owner(runner):
    with_command(runner, ["sh", "-c", 'umask 0; exec "$@"', "sh", *runner.mcpc_command])(*ECHO)
    directory = Path(get_daemon_status(runner)["folder"])
    assert directory.stat().st_uid == os.getuid()
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in directory.iterdir() if path.is_file()} == {0o600}
    if os.getuid() == 0:
        directory.parent.chmod(0o755)  # so that only the mode of the daemon's own directory can deny access
        output = subprocess.check_output([sys.executable, "-ISc", CONNECT_AS_NOBODY_SCRIPT, directory], text=True)
        assert output == "Permission denied\n"


@pytest.mark.parametrize("fault", ["world_readable", "symlink"])
def test_non_private_directory_is_not_used(runner, fault):
    first_status = start_daemon(runner)
    directory = Path(first_status["folder"])
    try:
        if fault == "world_readable":
            directory.chmod(0o755)
        else:
            directory.symlink_to(directory.rename(runner.home / "moved"))
        runner(*ECHO)
        second_status = get_daemon_status(runner)
        assert second_status["pid"] != first_status["pid"]
        assert second_status["folder"] != first_status["folder"]
    finally:
        if is_running(first_status["pid"]):
            kill_and_wait(first_status["pid"])


def test_without_private_directory_hybrid_is_stateless_and_session_fails(runner, recorder):
    directories = list(map(Path, runner.list_daemon_directories()))
    for directory in directories:
        directory.mkdir(parents=True)
        directory.chmod(0o755)
    for _ in range(2):
        assert runner(*ECHO).stdout == ECHO_OUTPUT
    assert "requires the daemon" in runner(*ECHO, "--session", "a", exit_code=3, kind="daemon_unavailable").message
    assert len(recorder.list_pids()) == 2
    assert "mcpc daemon start --foreground" in runner("daemon", "start", exit_code=3, kind="daemon_unavailable").hint
    assert "directory" in runner("daemon", "start", "--foreground", exit_code=3, kind="daemon_unavailable").message
    assert [list(directory.iterdir()) for directory in directories] == [[], []]


def test_daemon_directory_unused_for_a_week_is_removed(cli_with_daemon, state_directory):
    stale_directory = state_directory / "run-1a"
    recent_directory = state_directory / "run-2b"
    unrelated_directory = state_directory / "notes"
    for directory in (stale_directory, recent_directory, unrelated_directory):
        directory.mkdir(0o700, parents=True)
    for directory in (stale_directory, unrelated_directory):
        os.utime(directory, (0, 0))
    assert Path(start_daemon(cli_with_daemon)["folder"]).parent == state_directory
    wait_until(lambda: not stale_directory.exists())
    assert recent_directory.exists()
    assert unrelated_directory.exists()
