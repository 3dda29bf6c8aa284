"""Runs mcpc commands in this process, against real server processes in a temporary home directory.

The daemon is a real `mcpc.Daemon` that does not listen, so that a command costs about a millisecond.
"""

import json
import os
import shutil
import signal
from typing import NamedTuple

from harness import SERVERS, build_mock_entry, is_running, wait_until

import mcpc

MOCK_FILES = ("item_list.py", "stdio.py", "rpc.py", "fast_json.py")


class CommandOutput(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


class RecordingClientIO(mcpc.ClientProcessIO):
    """Collects the output of one command."""

    def __init__(self):
        super().__init__()
        self.streams = {1: bytearray(), 2: bytearray()}

    def write(self, fd, data, exit_code_if_closed=None):
        self.streams[fd] += data

    def restart_if_replaced(self):
        """Do nothing: the real method may replace this process."""


class SessionDriver:
    def __init__(self, directory, monkeypatch):
        self._directory = directory
        self._config_path = directory / "home" / ".config" / "mcpc" / "mcp_servers.json"
        self._config_write_count = 0
        self.projects = [str(directory / name) for name in ("first", "second")]
        for name in ("home/.config/mcpc", "tmp", "daemon", "first/.git", "first/sub", "second/.git", "second/sub"):
            (directory / name).mkdir(parents=True)
        self._env = {"HOME": str(directory / "home"), "TMPDIR": str(directory / "tmp"), "PATH": os.environ["PATH"]}
        monkeypatch.setattr(mcpc, "start_daemon", lambda *arguments: None)  # as in a sandbox
        self._sandbox_reaper = mcpc.Reaper()  # shared, to save one process for each sandboxed command
        self._start_daemon()

    def _start_daemon(self):
        self._daemon = mcpc.Daemon(str(self._directory / "daemon"), self._env, mcpc.do_nothing)
        self._daemon._liveness_lock.acquire()

    def close(self):
        self._daemon.pool.close("the test ended")
        self._daemon._liveness_lock.close()
        self._sandbox_reaper.close()

    # ---- Files ----

    def _get_source_directory(self, entry_name):
        return self._directory / entry_name / "servers"

    def _get_store_path(self, entry_name):
        return self._directory / f"{entry_name}.json"

    def install_mock(self, entry_name):
        """Copy the mock's source files to a directory of `entry_name`, so that they can be edited."""
        self._get_source_directory(entry_name).mkdir(parents=True)
        for name in MOCK_FILES:
            shutil.copy(SERVERS / name, self._get_source_directory(entry_name))
        self.edit_source(entry_name)

    def edit_source(self, entry_name):
        with open(self._get_source_directory(entry_name) / "unused.py", "a") as file:
            file.write("\n")

    def write_config(self, entries):
        servers = {}
        for name, entry in entries.items():
            store_arguments = [str(self._get_store_path(name))] if entry.has_store else []
            script_path = self._get_source_directory(name) / "item_list.py"
            servers[name] = build_mock_entry(script_path, str(entry.revision), *store_arguments)
            if entry.is_persistent:
                servers[name]["session"] = {"type": "persistent"}
        self._config_write_count += 1
        padding = " " * self._config_write_count  # two edits may fall within one tick of the file system's clock
        self._config_path.write_text(json.dumps({"mcpServers": servers}) + padding)

    def read_store(self, entry_name):
        return json.loads(self._get_store_path(entry_name).read_bytes())

    def write_store(self, entry_name, items):
        self._get_store_path(entry_name).write_text(json.dumps(items))

    # ---- Commands and processes ----

    def run_command(self, argv, cwd, variables, is_sandboxed=False):
        client_io = RecordingClientIO()
        env = {**self._env, **variables}
        invocation = mcpc.Invocation(argv, cwd, env, client_io=client_io)
        if is_sandboxed:
            pool = mcpc.InstancePool(env)
            pool.reaper = self._sandbox_reaper
            try:
                exit_code = mcpc.execute_command_line(invocation, client_io, pool)
            finally:
                pool.terminate(pool.list_instances(), "its command ended")
        else:
            exit_code = mcpc.execute_command_line(invocation, self._daemon, self._daemon.pool)
        return CommandOutput(exit_code, client_io.streams[1].decode(), client_io.streams[2].decode())

    def list_running_pids(self):
        """Return the process ids of the daemon's servers, after the terminations in progress have completed."""
        instances = self._daemon.pool.list_instances()
        for instance in instances:
            if instance.retirement:
                assert instance.terminated_event.wait(20)
        return {instance.pid for instance in instances if instance.pid and is_running(instance.pid)}

    def kill_server(self, pid):
        """Kill a server, and wait until the daemon has detected its exit."""
        (instance,) = [instance for instance in self._daemon.pool.list_instances() if instance.pid == pid]
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: instance.pid is None)
        instance.refresh()

    def kill_daemon(self):
        """Replace the daemon as after SIGKILL: its servers exit, its lock is released, and it records nothing."""
        self._daemon.pool.registry.save = mcpc.do_nothing
        self._daemon.pool.close("the daemon was killed")
        self._daemon._liveness_lock.close()
        self._start_daemon()

    def advance_clock(self, seconds):
        """Add `seconds` to the idle time of every instance, and retire those that exceed their idle timeout."""
        pool = self._daemon.pool
        for usage in list(pool._usage.values()):
            usage.last_used_at -= seconds
        pool.retire_idle_instances(mcpc.Timeouts())
