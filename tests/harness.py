"""Runs the real mcpc command in a temporary home directory."""

import contextlib
import itertools
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
import unittest.mock
from pathlib import Path

from fork_server import can_fork

ROOT = Path(__file__).resolve().parent.parent
SERVERS = ROOT / "tests" / "servers"
# Set MCPC_UNDER_TEST to test another copy of mcpc.py.
SOURCE = Path(os.environ.get("MCPC_UNDER_TEST") or ROOT / "mcpc.py")
INHERITED_VARIABLES = ("PATH", "SYSTEMROOT", "COMSPEC", "PATHEXT", "TEMP", "TMP", "NODE_COMPILE_CACHE")
# An internal error as text or as JSON, or a traceback.
INTERNAL_ERROR_PATTERN = re.compile(r'error: internal error|"kind": ?"internal_error"|mcpc\.py", line')


def wait_until(condition, timeout=20):
    """Poll `condition` and return its first truthy value. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition is still false after {timeout} s: {condition}"
        time.sleep(0.02)
    return value


def retry_with_longer_timeout(attempt, timeout=0.5):
    """Call `attempt(timeout)` with increasing timeouts, and return its first truthy value.

    For a test in which one of mcpc's timeouts must expire, but only after the setup is complete. No short timeout
    is reliable on a loaded machine, so `attempt` returns a falsy value if its timeout expired too early. It must
    scale its other waits with `timeout`, so that a defect in mcpc is detected at every scale.
    """
    while not (value := attempt(timeout)):
        assert timeout < 20, f"attempt still fails with a timeout of {timeout} s: {attempt}"
        timeout *= 4
    return value


def build_timers_env(**seconds):
    """Return an environment that sets MCPC_TIMERS to `seconds`, a duration for each timer name."""
    return {"MCPC_TIMERS": ",".join(f"{name}={value}" for name, value in seconds.items())}


def is_running(pid):
    if sys.platform == "linux":  # starting `ps` for each poll would dominate a test's run time
        try:
            return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] not in (b"Z", b"X", b"")
        except (FileNotFoundError, ProcessLookupError):
            return False
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def find_free_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]


def is_listening(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


def kill_process_group(process):
    """Kill `process`, which must be a process group leader, and its children."""
    if os.name == "nt":
        process.kill()
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@contextlib.contextmanager
def run_server(argv, port, **options):
    """Run the server `argv` for the duration of the block, which starts once the server listens on `port`."""
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **options}
    process = subprocess.Popen([str(argument) for argument in argv], start_new_session=True, **options)
    try:
        wait_until(lambda: is_listening(port) or process.poll() is not None, 60)
        assert process.poll() is None, f"{argv} exited with {process.returncode}"
        yield process
    finally:
        kill_process_group(process)


class CommandResult:
    """The exit code and output of a finished command. See also `assert_error_kind`."""

    def __init__(self, completed_process):
        self.exit_code = completed_process.returncode
        self.stdout_bytes = completed_process.stdout
        self.stdout = completed_process.stdout.decode(errors="replace")
        self.stderr = completed_process.stderr.decode(errors="replace")

    def parse_json(self):
        return json.loads(self.stdout)

    def assert_error_kind(self, kind):
        """Assert that stderr has one JSON error line, of `kind`. Set `error`, `message` and `hint` from it."""
        error_lines = [line for line in self.stderr.split("\n") if line.startswith('{"error":')]
        assert len(error_lines) == 1, self
        self.error = json.loads(error_lines[0])["error"]
        assert self.error["kind"] == kind, self
        self.message = self.error["message"]
        self.hint = self.error.get("fix") or ""

    def __repr__(self):
        return f"<exit {self.exit_code}, stdout {self.stdout[:2000]!r}, stderr {self.stderr[:2000]!r}>"


class CliRunner:
    """Runs `mcpc_command` with its own home, working directory and environment, all under `directory`."""

    def __init__(self, mcpc_command, directory, use_daemon, fork_server=None, forks_helpers=True):
        self.fork_server, self.forks_helpers = fork_server, forks_helpers
        self.mcpc_command, self.use_daemon = mcpc_command, use_daemon
        self.home, self.cwd, self.tmp = (directory.resolve() / name for name in ("home", "work", "tmp"))
        for path in (self.home, self.cwd, self.tmp):
            path.mkdir(parents=True)
        self.config = self.home / ".config" / "mcpc" / "mcp_servers.json"
        self.env = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
        self.env.update(HOME=str(self.home), USERPROFILE=str(self.home), TMPDIR=str(self.tmp), LANG="C.UTF-8")
        if not use_daemon:
            self.env["MCPC_NO_DAEMON"] = "1"
        self._processes, self._timers = [], {}
        self.set_timers(backoff=0.01)  # so that a permanent 503 or reset fails quickly

    def configure(self, **servers):
        """Overwrite the user config with the entries `servers`."""
        self.config.parent.mkdir(parents=True, exist_ok=True)
        self.config.write_text(json.dumps({"mcpServers": servers}, default=str))

    def set_timers(self, **seconds):
        """Set MCPC_TIMERS keys for all later commands. A command's own `env` can add to them."""
        self._timers.update(seconds)
        self.env.update(build_timers_env(**self._timers))

    def build_argv(self, *arguments):
        return [*self.mcpc_command, *map(str, arguments)]

    def _build_process_options(self, env, cwd):
        merged_env = {**self.env, **(env or {})}
        if env and env.get("MCPC_TIMERS") and "MCPC_TIMERS" in self.env:
            merged_env["MCPC_TIMERS"] = f"{self.env['MCPC_TIMERS']},{env['MCPC_TIMERS']}"
        return {
            "env": {name: str(value) for name, value in merged_env.items() if value is not None},
            "cwd": cwd or self.cwd,
        }

    def __call__(self, *arguments, exit_code=0, kind=None, input=None, env=None, cwd=None, timeout=60):
        """Run mcpc with `arguments`, assert its `exit_code` (None accepts any), and return a `CommandResult`.

        With `kind`, run it with --json and assert that it reports an error of that kind; the result then has
        `error`, `message` and `hint`. A value of None in `env` unsets the variable.
        """
        if kind is not None and "--json" not in itertools.takewhile(lambda argument: argument != "--", arguments):
            arguments = ("--json", *arguments)
        stdin_bytes = input.encode() if isinstance(input, str) else input
        options = self._build_process_options(env, cwd)
        result = CommandResult(self._run_process(self.build_argv(*arguments), stdin_bytes, timeout, **options))
        assert not INTERNAL_ERROR_PATTERN.search(result.stderr), result
        assert exit_code is None or result.exit_code == exit_code, result
        if kind is not None:
            result.assert_error_kind(kind)
        return result

    def _run_process(self, argv, stdin_bytes, timeout, env, cwd, **options):
        """Fork a command that would load all of mcpc. One that a daemon may serve always starts the executable."""
        server = self.fork_server
        is_forkable = server and self.mcpc_command == [server.executable_path] and can_fork(argv, env)
        is_forkable = is_forkable and not options and not (self.use_daemon and self._has_daemon_socket(env))
        if is_forkable and len(stdin_bytes or b"") <= select.PIPE_BUF and server.lock.acquire(blocking=False):
            try:
                return server.run(argv, env, cwd, stdin_bytes, timeout, self.forks_helpers)
            finally:
                server.lock.release()
        stdin_options = {"stdin": subprocess.DEVNULL} if stdin_bytes is None else {"input": stdin_bytes}
        return subprocess.run(argv, capture_output=True, timeout=timeout, env=env, cwd=cwd, **stdin_options, **options)

    def _has_daemon_socket(self, env):
        return any(os.path.exists(os.path.join(path, "socket")) for path in self.list_daemon_directories(env))

    def run_until_timeout(self, *arguments, timeout=0.5, **options):
        """Run a call that gets no response with `-t timeout`, and return the result with exit code 5.

        `-t` also applies to server startup (exit code 3, nothing sent), so that case is retried with a longer timeout.
        """

        def run_attempt(timeout):
            result = self(*arguments, "-t", timeout, exit_code=None, **options)
            assert result.exit_code in (3, 5), result
            return result.exit_code == 5 and result

        return retry_with_longer_timeout(run_attempt, timeout)

    def start(self, *arguments, env=None, cwd=None, **streams):
        """Start a command with piped streams and return its `Popen`. It is killed at the end of the test."""
        streams = {**dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE), **streams}
        process = subprocess.Popen(
            self.build_argv(*arguments), start_new_session=True, **streams, **self._build_process_options(env, cwd)
        )
        self._processes.append(process)
        return process

    def stop_daemon(self):
        self("daemon", "stop")

    def close(self):
        for process in self._processes:
            if process.poll() is None:
                kill_process_group(process)
        if self.use_daemon:
            with self._patch_install_id() as mcpc:
                was_running, _ = mcpc.stop_daemon(self.env)  # much faster than starting a command
            if not was_running:  # the daemon may be one that only the command can find
                self.stop_daemon()
            shutil.rmtree(self.list_daemon_directories()[-1], ignore_errors=True)  # under /tmp if HOME is long

    def list_daemon_directories(self, env=None):
        """Return the candidate directories of the daemon of `self.mcpc_command`."""
        with self._patch_install_id() as mcpc:
            return mcpc.list_daemon_directory_candidates(env or self.env)

    @contextlib.contextmanager
    def _patch_install_id(self):
        """Yield the module mcpc, identified as the install `self.mcpc_command`."""
        import mcpc

        install_id = mcpc.INSTALL_ID.replace(os.path.realpath(mcpc.__file__), os.path.realpath(self.mcpc_command[-1]))
        with unittest.mock.patch.object(mcpc, "INSTALL_ID", install_id):
            yield mcpc


def build_mock_entry(script, *arguments):
    """Return the config entry that runs the stdio mock `script` of tests/servers with `arguments`."""
    return {"command": sys.executable, "args": ["-IS", str(SERVERS / script), *arguments]}


class Recorder:
    """A stdio mock that lists `tools`, echoes their arguments, and logs each message it receives."""

    def __init__(self, directory, tools=None, era="legacy"):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.set_tools(tools or {"echo": {"type": "object", "properties": {"text": {"type": "string"}}}})
        # mcpc would watch a plain path, and restart the server after each write to the log.
        self.url = f"file://{directory}"
        self.entry = {**build_mock_entry("recorder.py", era), "env": {"RECORDER_DIRECTORY": self.url}}

    def set_tools(self, tools):
        """Set the tool list. `tools` maps a name to an input schema, or to a definition with `inputSchema`."""
        definitions = [
            {"name": name, **(tool if "inputSchema" in tool else {"inputSchema": tool})} for name, tool in tools.items()
        ]
        (self.directory / "tools.json").write_text(json.dumps(definitions))

    def list_received(self, method=None):
        log_path = self.directory / "log"
        messages = [json.loads(line) for line in log_path.read_text().splitlines()] if log_path.exists() else []
        return [message for message in messages if method in (None, message.get("method"))]

    def list_calls(self):
        return [message["params"] for message in self.list_received("tools/call")]

    def list_pids(self):
        """Return the pid of each server process, in start order."""
        return [message["pid"] for message in self.list_received("started")]
