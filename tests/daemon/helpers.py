"""Helpers for the daemon tests."""

import copy
import os
import signal
import subprocess
import sys

from harness import SOURCE, is_running, wait_until

# Imports mcpc.py with the build id and install id of the packed executable, so that both use the same daemon.
IMPORT_MCPC_SCRIPT = """
import os, sys
sys.path.insert(0, sys.argv.pop(1))
import mcpc
executable = sys.argv.pop(1)
mcpc.BUILD = mcpc.compute_build_id(executable)
mcpc.INSTALL_ID = mcpc.INSTALL_ID.replace(os.path.realpath(mcpc.__file__), os.path.realpath(executable))
"""


def with_command(runner, command):
    """Return a runner that shares the environment and the processes of `runner`, and runs the argv prefix `command`."""
    derived_runner = copy.copy(runner)
    derived_runner.mcpc_command = command
    return derived_runner


def with_script(runner, script):
    """Return a runner that runs the Python source `script` in place of the executable, with `mcpc` imported."""
    argv = [sys.executable, "-ISc", IMPORT_MCPC_SCRIPT + script, str(SOURCE.parent), runner.mcpc_command[-1]]
    return with_command(runner, argv)


def set_home(runner, home):
    runner.home = home
    runner.env["HOME"] = str(home)
    runner.config = home / ".config" / "mcpc" / "mcp_servers.json"


def start_daemon(runner):
    """Start the daemon, and return its status."""
    return runner("daemon", "start", "--json").parse_json()


def get_daemon_status(runner, **options):
    return runner("daemon", "status", "--json", **options).parse_json()


def get_resident_bytes(pid):
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)]))


def wait_for_exit(*pids):
    wait_until(lambda: not any(map(is_running, pids)))


def kill_and_wait(pid):
    os.kill(pid, signal.SIGKILL)
    wait_for_exit(pid)
