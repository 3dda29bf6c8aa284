"""Runs the other MCP clients, each with a temporary home directory and a config that names one server."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path

from bench.entries import ECHO_OUTPUT
from harness import ROOT, is_running, wait_until

NODE_MODULES = ROOT / ".bench" / "node_modules"


class PeerClient:
    """A client of the server `entry`. A subclass sets `name`, `package` and `executable`."""

    def __init__(self, home, entry):
        self.home = home
        self.config_path = home / "servers.json"
        self.config_path.write_text(json.dumps({"mcpServers": {"server": entry}, "imports": []}))
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "TMPDIR": str(home),
            "LANG": "C.UTF-8",
            "MCPORTER_DAEMON_DIR": str(home / "mcporter"),  # its default is the account's home, regardless of HOME
            "MCP_INSPECTOR_SECRET_STORE": "file",  # its default is the account's keychain
        }

    @classmethod
    @contextlib.contextmanager
    def open(cls, entry):
        """Yield a client of `entry`, and then terminate its daemons by pid."""
        with tempfile.TemporaryDirectory(prefix="peer") as home:
            client = cls(Path(home), entry)
            try:
                yield client
            finally:
                for pid in client.list_daemon_pids():
                    os.kill(pid, signal.SIGTERM)
                    wait_until(lambda pid=pid: not is_running(pid))

    @classmethod
    def get_label(cls):
        version = json.loads((NODE_MODULES / cls.package / "package.json").read_text())["version"]
        return f"{cls.name} {version}"

    def run_command(self, *arguments, check=True):
        argv = [NODE_MODULES / ".bin" / self.executable, *arguments]
        process = subprocess.run(argv, env=self.env, cwd=self.home, stdin=subprocess.DEVNULL, capture_output=True)
        assert process.returncode == 0 or not check, process
        return process.stdout

    def call_echo(self):
        output = self.run_command(*self.build_echo_arguments())
        assert ECHO_OUTPUT in output, output

    def call_echo_in_new_session(self):
        self.connect()
        self.call_echo()
        self.disconnect()


class Mcporter(PeerClient):
    """Uses its daemon only for an entry with `"lifecycle": "keep-alive"`."""

    name = package = executable = "mcporter"

    def build_echo_arguments(self):
        return "--config", self.config_path, "call", "server.echo", "message=hi"

    def list_daemon_pids(self):
        metadata_paths = self.home.glob("mcporter/daemon/user.json")
        return [json.loads(path.read_text())["pid"] for path in metadata_paths]


class ApifyMcpc(PeerClient):
    """Calls tools only through a session, which is a background process."""

    name = package = "@apify/mcpc"
    executable = "mcpc"

    def connect(self):
        self.run_command("connect", f"{self.config_path}:server", "@session")

    def disconnect(self):
        self.run_command("close", "@session")

    def build_echo_arguments(self):
        return "@session", "tools-call", "echo", "message:=hi"

    def list_daemon_pids(self):
        sessions = json.loads(self.run_command("--json"))["sessions"]
        return [session["pid"] for session in sessions if "pid" in session]


class Mcpdo(PeerClient):
    """Calls tools only through a connection of its daemon."""

    name = executable = "mcpdo"
    package = "@modelcontextprotocol/inspector"

    def connect(self):
        self.run_command("--config", self.config_path, "connect", "server", "--era", "auto")

    def disconnect(self):
        self.run_command("--config", self.config_path, "disconnect", "server")

    def build_echo_arguments(self):
        return "--config", self.config_path, "--connection", "server", "tools/call", "echo", "message:=hi"

    def list_daemon_pids(self):
        status = json.loads(self.run_command("--format", "json", "daemon", "status", check=False))
        return [status["pid"]] if "pid" in status else []
