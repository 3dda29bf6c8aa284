"""`mcpc serve` on Windows."""

import subprocess
import sys

import pytest
from harness import wait_until
from windows.native import UNICODE_TEXT, is_running


@pytest.fixture
def run_command(cli_without_daemon):
    """A function that runs one command through `mcpc serve`. Its `directory` attribute is the served directory."""
    directory = cli_without_daemon.cwd / "served directory"
    (directory / "sub").mkdir(parents=True)
    (directory / "sub" / "a b.txt").write_bytes(UNICODE_TEXT.encode())
    (directory / "cat.py").write_text(
        "import sys\nsys.stdout.buffer.write((open(sys.argv[1], 'rb') if sys.argv[1:] else sys.stdin.buffer).read())"
    )
    (cli_without_daemon.cwd / "secret.txt").write_text("secret")
    bin_directory = cli_without_daemon.home / "tools"
    bin_directory.mkdir()
    (bin_directory / "cat.cmd").write_text(f'@"{sys.executable}" cat.py %*\n')
    server_env = {
        "ALLOWED_COMMANDS": "cat,python",
        "ALLOW_SHELL_OPERATORS": "1",
        "PATH": f"{bin_directory};{sys.base_prefix}",
    }

    def call_server(command, exit_code=0, **env):
        server_command = subprocess.list2cmdline(cli_without_daemon.build_argv("serve", directory))
        arguments = ["run", server_command, "run_command", f"command={command}", "--text"]
        return cli_without_daemon(*arguments, exit_code=exit_code, env={**server_env, **env})

    call_server.directory = directory
    return call_server


def test_pipes_and_redirects_accept_both_path_separators(run_command):
    pipeline = 'python cat.py "sub\\a b.txt" | python cat.py'
    result = run_command(f"{pipeline} > sub\\output && {pipeline} >> sub/output && cat sub\\output")
    assert UNICODE_TEXT * 2 in result.stdout
    assert (run_command.directory / "sub" / "output").read_bytes() == UNICODE_TEXT.encode() * 2


def test_served_directory_is_case_insensitive(run_command):
    assert UNICODE_TEXT in run_command(f'cat "{str(run_command.directory).swapcase()}\\sub\\a b.txt"').stdout


def test_every_form_of_outside_path_is_rejected(run_command):
    secret_path = run_command.directory.parent / "secret.txt"
    without_drive = str(secret_path)[len(secret_path.drive) :]
    drive_relative = f"{secret_path.drive}..\\secret.txt"
    extended_length = f"\\\\?\\{secret_path}"
    for path in (
        "..\\secret.txt",
        "sub/..\\../secret.txt",
        secret_path,
        without_drive,
        drive_relative,
        extended_length,
    ):
        result = run_command(f'cat "{path}"', exit_code=1)
        assert "secret.txt' is outside" in result.stdout + result.stderr, path


def test_cmd_file_receives_quoted_operator_literally(run_command):
    (run_command.directory / "a&echo b").write_text("file content")
    assert "file content" in run_command('cat "a&echo b"').stdout


def test_command_is_terminated_after_timeout(run_command):
    (run_command.directory / "slow.py").write_text(
        "import os, time\nopen('pid', 'w').write(str(os.getpid()))\ntime.sleep(300)"
    )
    result = run_command("python slow.py", exit_code=1, COMMAND_TIMEOUT="4")
    assert "timed out after 4 " in result.stdout + result.stderr
    wait_until(lambda: not is_running(int((run_command.directory / "pid").read_text())))
