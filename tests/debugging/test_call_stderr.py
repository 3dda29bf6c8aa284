"""A server's stderr during a call: live under -v, and otherwise as an excerpt after a failure or a delay."""

import contextlib
import os
import re
import shlex

import pytest
from debugging.stderr_steps import (
    FAILURE_STEP,
    SECRET,
    build_numbered_lines,
    build_stderr_entry,
    build_write_arguments,
    build_write_request,
    encode_batch,
    read_until,
)


@pytest.fixture
def cli(cli):
    cli.configure(s=build_stderr_entry(STARTUP_TEXT="starting\n"))
    return cli


def list_excerpt_lines(text):
    return re.findall(r"(?m)^  \| (.*)$", text)


def run_in_terminal(cli, *arguments):
    """Run a command whose stderr is a pseudo-terminal, and return what it wrote there."""
    controller_fd, terminal_fd = os.openpty()
    process = cli.start(*arguments, stderr=terminal_fd, env={"TERM": "xterm"})
    os.close(terminal_fd)
    output = b""
    with open(controller_fd, "rb", 0) as controller, contextlib.suppress(OSError):  # Linux reports EOF as EIO
        while chunk := controller.read(4096):
            output += chunk
    process.communicate(timeout=30)
    return output.decode()


def test_verbose_prints_each_line_once_while_call_runs(cli):
    release_path = cli.tmp / "release"
    steps = [{"stderr": "key $API_KEY\n"}, {"until": str(release_path)}, {"stderr": "last"}, FAILURE_STEP]
    process = cli.start(*build_write_arguments(*steps), "-v", bufsize=0)
    output = read_until(process.stderr, "s | key")
    release_path.touch()
    output += process.communicate(timeout=30)[1].decode()
    assert re.findall(r"(?m)^s \| (\w+)", output) == ["starting", "key", "last"]
    assert list_excerpt_lines(output) == []
    assert SECRET not in output


def test_failure_shows_last_lines_and_command_for_all(cli):
    result = cli(*build_write_arguments({"stderr": build_numbered_lines(0, 30)}, FAILURE_STEP), exit_code=1)
    assert list_excerpt_lines(result.stderr) == build_numbered_lines(20, 30).splitlines()
    hint_arguments = shlex.split(re.search(r"run: mcpc (.*)", result.stderr)[1])
    assert cli(*hint_arguments).stdout == build_numbered_lines(0, 30)


def test_excerpt_has_only_output_of_failed_call(cli):
    successes = [build_write_request({"stderr": f"success {index}\n"}) for index in range(50)]
    failures = [build_write_request({"stderr": f"failure {index}\n"}, FAILURE_STEP) for index in range(50)]
    requests = [request for pair in zip(successes, failures) for request in pair]
    result = cli("batch", input=encode_batch(*requests), exit_code=1)
    assert list_excerpt_lines(result.stderr) == [f"failure {index}" for index in range(50)]


def test_excerpt_of_chained_python_traceback_has_original_exception(cli):
    frames = "Traceback (most recent call last):\n" + '  File "sdk.py", line 1, in run\n    call()\n' * 8
    separator = "\nThe above exception was the direct cause of the following exception:\n\n"
    text = f"{frames}KeyError: 'tea'\n{separator}{frames}ToolError: Error executing tool\n"
    result = cli(*build_write_arguments({"stderr": text}, FAILURE_STEP), exit_code=1)
    assert "KeyError: 'tea'" in list_excerpt_lines(result.stderr)


@pytest.mark.parametrize(
    ("last_step", "exit_code"), [({"error": {"code": -32603, "message": "failed"}}, 1), ({"exit": 1}, 5)]
)
def test_error_has_one_masked_excerpt(cli, last_step, exit_code):
    result = cli(*build_write_arguments({"stderr": "reason $API_KEY\n"}, last_step), exit_code=exit_code)
    assert result.stderr.count("| reason ") == 1
    assert SECRET not in result.stderr


def test_timeout_has_excerpt(cli):
    result = cli.run_until_timeout(*build_write_arguments({"stderr": "blocked\n"}, {"until": str(cli.tmp / "never")}))
    assert list_excerpt_lines(result.stderr) == ["blocked"]


def test_call_without_progress_reports_each_line_once(cli):
    cli.set_timers(stderr=0.05)
    release_path = cli.tmp / "release"
    steps = [{"stderr": "waiting\n"}, {"until": str(release_path)}, {"stderr": "resumed\n"}, FAILURE_STEP]
    process = cli.start(*build_write_arguments(*steps), bufsize=0)
    output = read_until(process.stderr, "| waiting")
    release_path.touch()
    output += process.communicate(timeout=30)[1].decode()
    assert list_excerpt_lines(output) == ["waiting", "resumed"]


def test_detached_call_reports_excerpt_to_wait(cli_with_daemon):
    cli = cli_with_daemon
    cli.configure(s=build_stderr_entry())
    call_id = cli(*build_write_arguments({"stderr": "reason\n"}, FAILURE_STEP), "--detach").stdout.strip()
    assert list_excerpt_lines(cli("wait", call_id, exit_code=1).stderr) == ["reason"]


@pytest.mark.parametrize("flags", [[], ["-v"], ["--trace"]], ids=["excerpt", "verbose", "trace"])
def test_server_output_cannot_control_terminal(cli, flags):
    text = "before \x1b]0;title\x07 \x1bc \x9b2J \x08 after\n"
    terminal_output = run_in_terminal(
        cli, *build_write_arguments({"stderr": text}, {"stdout": text}, FAILURE_STEP), *flags
    )
    assert "after" in terminal_output
    assert not re.search("\x1b[]c]|[\x07\x08\x9b]", terminal_output)
