"""The exit code stays accurate if the output cannot be written, or if a script fails after a tool has run."""

import json
import os
import shutil
import subprocess

import pytest
from harness import CommandResult, build_timers_env, wait_until
from servers.elicitation_setup import (
    CONFIRM_FORM,
    build_ask_arguments,
    build_work_arguments,
    configure_elicitation_server,
)

ERROR_OUTCOME = {"result": {"content": [{"type": "text", "text": "failed"}], "isError": True}}


def collect_result(process, stdin_bytes=b""):
    """Wait for `process` and return its `CommandResult`. A stream that is not captured is empty."""
    stdout, stderr = process.communicate(stdin_bytes, timeout=60)
    return CommandResult(subprocess.CompletedProcess(process.args, process.returncode, stdout or b"", stderr or b""))


def run_with_closed_pipe(cli, *arguments, streams=("stdout",), stdin_bytes=b"", env=None):
    """Run a command whose `streams` write to a pipe with no reader, and return its `CommandResult`."""
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    process = cli.start(*arguments, env=env, **dict.fromkeys(streams, write_fd))
    os.close(write_fd)
    return collect_result(process, stdin_bytes)


def test_closed_stdout_preserves_exit_code_and_prints_no_error(cli):
    configure_elicitation_server(cli, "modern")
    success_result = run_with_closed_pipe(cli, *build_work_arguments())
    assert success_result.exit_code == 0
    assert success_result.stderr == ""
    failure = run_with_closed_pipe(cli, *build_work_arguments(outcome=ERROR_OUTCOME), "--json")
    assert failure.exit_code == 1
    assert failure.stderr == ""


def test_closed_stderr_preserves_every_exit_code(cli, release_path):
    configure_elicitation_server(cli, "modern")
    arguments_by_exit_code = {
        1: build_work_arguments(outcome=ERROR_OUTCOME),
        2: ["call", "s", "wrok"],
        5: build_work_arguments(outcome={"result": {"resultType": "novel"}}),
        6: build_ask_arguments(CONFIRM_FORM),
    }
    for exit_code, arguments in arguments_by_exit_code.items():
        assert run_with_closed_pipe(cli, *arguments, streams=("stdout", "stderr")).exit_code == exit_code
    if cli.use_daemon:
        arguments = build_work_arguments(until=release_path)
        assert run_with_closed_pipe(cli, *arguments, streams=("stderr",), env=build_timers_env(wait=0.1)).exit_code == 7


@pytest.mark.parametrize(
    "arguments, line",
    [(["batch"], json.dumps({"server": "s", "tool": "work"})), (["connect", "s"], "work")],
    ids=["batch", "prompt"],
)
def test_closed_stdout_aborts_remaining_lines_with_exit_code_1(cli, arguments, line):
    server = configure_elicitation_server(cli, "modern")
    result = run_with_closed_pipe(cli, *arguments, stdin_bytes=f"{line}\n".encode() * 2000)
    assert result.exit_code == 1
    assert result.stderr == ""
    assert 0 < len(server.list_calls()) < 2000


@pytest.mark.parametrize("script", ["work\nwrok\n", "wrok\nwork\n"])
def test_script_with_usage_error_exits_1_if_any_tool_ran(cli_without_daemon, modern_server, script):
    cli_without_daemon("connect", "s", input=script, exit_code=1)
    assert len(modern_server.list_calls()) == 1


def test_failure_to_write_output_file_after_call_exits_1(cli, release_path):
    server = configure_elicitation_server(cli, "modern")
    output_path = cli.cwd / "out" / "result.json"
    output_path.parent.mkdir()
    process = cli.start(*build_work_arguments(until=release_path), "-o", output_path, "--json")
    wait_until(server.list_calls)
    shutil.rmtree(output_path.parent)
    release_path.touch()
    result = collect_result(process)
    assert result.exit_code == 1
    result.assert_error_kind("output_not_saved")
    assert str(output_path) in result.message
