"""`mcpc serve` as an MCP server: its startup, protocol, results and child processes."""

import json
import os
import shlex
import signal
import sys

import pytest
from harness import is_running, retry_with_longer_timeout, wait_until

import mcpc as library

PYTHON = shlex.quote(sys.executable) + " -IS"
ALLOW_ALL_ENV = {"ALLOWED_COMMANDS": "all", "ALLOWED_FLAGS": "all", "ALLOW_SHELL_OPERATORS": "true"}
MODERN_METADATA = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}
# A parent and a child process, both of which ignore SIGTERM.
PROCESS_GROUP_SCRIPT = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if child_pid := os.fork():
    print("partial output", flush=True)
    with open("pids", "w") as file:
        file.write(f"{os.getpid()} {child_pid}")
time.sleep(120)
"""


class ServeProcess:
    """Runs `mcpc serve .` with the variables `env`, and exchanges JSON-RPC messages with it."""

    def __init__(self, cli, **env):
        self.process = cli.start("serve", ".", env=env)

    def send_message(self, request_id, method, **params):
        """Send a request, or a notification if `request_id` is None."""
        message = {"jsonrpc": "2.0", "method": method, "params": params}
        if request_id is not None:
            message["id"] = request_id
        self.process.stdin.write(json.dumps(message).encode() + b"\n")
        self.process.stdin.flush()

    def receive_message(self):
        return json.loads(self.process.stdout.readline())

    def send_request(self, method, **params):
        """Send a request, and return its response."""
        self.send_message("request", method, **params)
        response = self.receive_message()
        assert response["id"] == "request"
        return response

    def run_command(self, command):
        """Return the result's `isError`, followed by the text of each content block."""
        result = self.send_request("tools/call", name="run_command", arguments={"command": command})["result"]
        return [result["isError"], *(block["text"] for block in result["content"])]


def encode_command_request(command):
    params = {"name": "run_command", "arguments": {"command": command}}
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})


def read_group_pids(cli):
    """Return the pids that `PROCESS_GROUP_SCRIPT` wrote; [] if it has not written them yet."""
    path = cli.cwd / "pids"
    return list(map(int, path.read_text().split())) if path.exists() else []


def start_process_group(cli, command_suffix=""):
    """Start a server, and run `PROCESS_GROUP_SCRIPT` as request 1. Return the server and the script's pids."""
    (cli.cwd / "group.py").write_text(PROCESS_GROUP_SCRIPT)
    server = ServeProcess(cli, **ALLOW_ALL_ENV, COMMAND_TIMEOUT="600")
    server.send_message(
        1, "tools/call", name="run_command", arguments={"command": f"{PYTHON} group.py{command_suffix}"}
    )
    return server, wait_until(lambda: read_group_pids(cli))


def test_mcpc_calls_its_built_in_server(cli):
    (cli.cwd / "note").write_text("hello\n")
    cli.configure(shell={"command": cli.mcpc_command[0], "args": cli.build_argv("serve", ".")[1:]})
    assert "shell: run_command show_security_rules" in cli().stdout
    result = cli("call", "shell", "run_command", "command=cat note")
    assert result.stdout == "hello\nCommand completed with return code: 0\n"
    assert "Security violation" in cli("call", "shell", "run_command", "command=rm note", exit_code=1).stderr
    assert cli("info", "shell", "--json").parse_json()["era"] == "modern"


def test_directory_argument_overrides_allowed_dir(cli_without_daemon):
    env = {"ALLOWED_DIR": cli_without_daemon.tmp}
    for arguments, expected_directory in (
        ([], cli_without_daemon.tmp),
        (["~"], cli_without_daemon.home),
        (["."], cli_without_daemon.cwd),
    ):
        response = cli_without_daemon("serve", *arguments, input=encode_command_request("pwd"), env=env).parse_json()
        assert response["result"]["content"][0]["text"] == f"{expected_directory}\n"


def test_proc_self_cwd_is_resolved_from_served_directory(cli_without_daemon):
    subdirectory = cli_without_daemon.cwd / "sub"
    subdirectory.mkdir()
    (cli_without_daemon.cwd.parent / "outside").touch()
    request = encode_command_request("cat /proc/self/cwd/../outside")
    assert "Security violation" in cli_without_daemon("serve", "..", input=request, cwd=subdirectory).stdout


@pytest.mark.parametrize(
    ("arguments", "env", "expected_kind", "expected_values"),
    [
        ([], {}, "invalid_usage", ["ALLOWED_DIR"]),
        ([], {"ALLOWED_DIR": ""}, "invalid_usage", ["ALLOWED_DIR"]),
        (["absent"], {}, "file_error", ["absent'", "directory"]),
        (["."], {"COMMAND_TIMEOUT": "soon"}, "invalid_variable", ["COMMAND_TIMEOUT", "'soon'"]),
        (["."], {"MAX_COMMAND_LENGTH": "0"}, "invalid_variable", ["MAX_COMMAND_LENGTH", "'0'"]),
    ],
    ids=["no_directory", "empty_allowed_dir", "absent_directory", "invalid_timeout", "zero_length"],
)
def test_invalid_directory_or_setting_fails_startup(cli_without_daemon, arguments, env, expected_kind, expected_values):
    result = cli_without_daemon("serve", *arguments, env=env, exit_code=2, kind=expected_kind)
    for value in expected_values:
        assert value in result.message + result.hint
    assert result.stdout == ""


def test_show_security_rules_lists_defaults_and_settings(cli_without_daemon):
    def list_rules(**env):
        response = ServeProcess(cli_without_daemon, **env).send_request("tools/call", name="show_security_rules")
        return response["result"]["content"][0]["text"].splitlines()

    assert list_rules()[:6] == [
        f"Directory: {cli_without_daemon.cwd}",
        "Allowed commands: ls, cat, pwd",
        "Allowed flags: -l, -a, --help",
        "Operators (&& || | ; > >> <): not allowed",
        "Maximum command length: 1024 characters",
        "Timeout: 30 seconds",
    ]
    assert list_rules(**ALLOW_ALL_ENV, MAX_COMMAND_LENGTH="9", COMMAND_TIMEOUT="0.5")[1:6] == [
        "Allowed commands: all",
        "Allowed flags: all",
        "Operators (&& || | ; > >> <): allowed",
        "Maximum command length: 9 characters",
        "Timeout: 0.5 seconds",
    ]


def test_server_supports_both_eras(cli_without_daemon):
    server = ServeProcess(cli_without_daemon)
    for requested_version, expected_version in (
        ("2024-11-05", "2024-11-05"),
        ("1999-01-01", library.LEGACY_VERSIONS[0]),
    ):
        response = server.send_request("initialize", protocolVersion=requested_version)
        assert response["result"]["protocolVersion"] == expected_version
    server.send_message(None, "notifications/initialized")
    assert server.send_request("ping")["result"] == {}
    assert server.send_request("server/discover", _meta=MODERN_METADATA)["result"]["supportedVersions"] == [
        "2026-07-28"
    ]
    legacy_result = server.send_request("tools/list")["result"]
    modern_result = server.send_request("tools/list", _meta=MODERN_METADATA)["result"]
    assert legacy_result == {"tools": modern_result["tools"]}
    assert modern_result["resultType"] == "complete"
    assert modern_result["ttlMs"] > 0
    error = server.send_request("tools/list", _meta={"io.modelcontextprotocol/protocolVersion": "2099-01-01"})["error"]
    assert error["code"] == -32022
    assert "2026-07-28" in error["data"]["supported"]


def test_invalid_requests_get_errors_and_server_continues(cli_without_daemon):
    server = ServeProcess(cli_without_daemon)
    for line in (b"\n\nnot json\n", b"[" * 5000 + b"\n", b'{"jsonrpc": "2.0", "id": [], "method": "tools/call"}\n'):
        server.process.stdin.write(line)
        server.process.stdin.flush()
        assert "error" in server.receive_message()
    assert server.send_request("resources/list")["error"]["code"] == -32601
    assert server.send_request("tools/call", name="other")["error"]["code"] == -32602
    assert server.run_command(7) == [True, "Invalid command: argument 'command' must be a string"]
    _, status_line = server.run_command("cat 'open")
    assert status_line.startswith("Invalid command: ")
    assert "quote" in status_line
    assert server.process.communicate(timeout=60) == (b"", b"")
    assert server.process.returncode == 0


def test_result_contains_stdout_stderr_and_exit_code(cli_without_daemon):
    server = ServeProcess(cli_without_daemon, **ALLOW_ALL_ENV)
    directory = cli_without_daemon.cwd
    (directory / "job.py").write_text("import os; os.write(1, b'out \\xff'); os.write(2, b'err'); os._exit(3)")
    (directory / "script").write_text("touch ran")
    (directory / "script").chmod(0o755)
    assert server.run_command(f"{PYTHON} job.py") == [True, "out \ufffd", "err", "Command failed with return code: 3"]
    assert server.run_command("true") == [False, "Command completed with return code: 0"]
    assert server.run_command("absent") == [True, "absent: command not found\n", "Command failed with return code: 127"]
    # A shell would execute a file that has no shebang line.
    assert server.run_command("./script")[:2] == [True, "./script: Exec format error\n"]
    assert not (directory / "ran").exists()


def test_output_over_limit_is_truncated_with_notice(cli_without_daemon):
    server = ServeProcess(cli_without_daemon, **ALLOW_ALL_ENV)
    max_output_bytes = library.MAX_COMMAND_OUTPUT_BYTES
    (cli_without_daemon.cwd / "full").write_text("x" * max_output_bytes)
    (cli_without_daemon.cwd / "job.py").write_text(
        f"import sys; print('x' * {3 * max_output_bytes}); sys.exit('y' * {max_output_bytes})"
    )
    assert server.run_command("cat full")[1] == "x" * max_output_bytes
    assert server.run_command(f"{PYTHON} job.py")[1:3] == [
        "x" * max_output_bytes + f"\n[stdout was truncated to {max_output_bytes} bytes]",
        "y" * max_output_bytes + f"\n[stderr was truncated to {max_output_bytes} bytes]",
    ]


def test_command_cannot_read_servers_stdin(cli_without_daemon):
    assert ServeProcess(cli_without_daemon).run_command("cat -") == [False, "Command completed with return code: 0"]


def test_timeout_kills_process_group_and_keeps_output(cli_without_daemon):
    (cli_without_daemon.cwd / "group.py").write_text(PROCESS_GROUP_SCRIPT)

    def run_attempt(timeout):
        server = ServeProcess(cli_without_daemon, **ALLOW_ALL_ENV, COMMAND_TIMEOUT=timeout)
        result = server.run_command(f"{PYTHON} group.py ; touch after")
        return (result, timeout) if read_group_pids(cli_without_daemon) else None

    result, timeout = retry_with_longer_timeout(run_attempt)
    assert result == [True, "partial output\n", f"Command timed out after {timeout:g} seconds"]
    wait_until(lambda: not any(map(is_running, read_group_pids(cli_without_daemon))))
    assert not (cli_without_daemon.cwd / "after").exists()


def test_cancellation_kills_process_group_and_sends_no_response(cli_without_daemon):
    server, pids = start_process_group(cli_without_daemon, " | cat ; touch after")
    server.send_message(None, "notifications/cancelled", requestId="another")
    assert server.run_command("echo concurrent")[1] == "concurrent\n"
    assert all(map(is_running, pids))
    server.send_message(None, "notifications/cancelled", requestId=1)
    wait_until(lambda: not any(map(is_running, pids)))
    assert server.process.communicate(timeout=60) == (b"", b"")
    assert not (cli_without_daemon.cwd / "after").exists()


def test_commands_are_terminated_when_server_is_killed(cli_without_daemon):
    server, pids = start_process_group(cli_without_daemon)
    server.run_command("true")
    os.kill(server.process.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, pids)))


def test_background_process_is_terminated_when_command_exits(cli_without_daemon):
    script = "import os, time; child_pid = os.fork(); print(child_pid) if child_pid else time.sleep(120)"
    (cli_without_daemon.cwd / "job.py").write_text(script)
    is_error, child_pid, _ = ServeProcess(cli_without_daemon, **ALLOW_ALL_ENV).run_command(f"{PYTHON} job.py")
    assert not is_error
    wait_until(lambda: not is_running(int(child_pid)))
