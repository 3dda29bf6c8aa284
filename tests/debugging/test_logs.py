"""The stderr log of a local server, and the command `logs`."""

import json
import re
import subprocess

import pytest
from debugging.stderr_steps import (
    FAILURE_STEP,
    SECRET,
    build_numbered_lines,
    build_stderr_entry,
    build_write_arguments,
    list_log_files,
    read_until,
)

MIB = 1024 * 1024


def test_log_keeps_each_line_once_after_process_exit(cli):
    cli.configure(s=build_stderr_entry(STARTUP_TEXT="starting\n"))
    cli(*build_write_arguments({"stderr": build_numbered_lines(0, 60) + "no newline"}, {"exit": 3}), exit_code=5)
    heading, *lines = cli("logs", "s", "--tail", 100, "--json").parse_json()
    assert re.fullmatch(r"\[process \d+, started \d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ\]", heading)
    assert lines == ["starting", *build_numbered_lines(0, 60).splitlines(), "no newline"]
    assert cli("logs", "s").stdout == build_numbered_lines(11, 60) + "no newline\n"


def test_log_is_private_masked_and_escaped(cli):
    cli.configure(s=build_stderr_entry())
    text = "key $API_KEY\npostgres://me:hunter22@db/x\n\x1b[31mred\x1b[0m \x1b]0;title\x07 \x9b2J \udcff\n"
    cli(*build_write_arguments({"stderr": text}))
    output = cli("logs", "s").stdout
    [log_path] = list_log_files(cli)
    assert log_path.stat().st_mode & 0o777 == 0o600
    assert SECRET.encode() not in log_path.read_bytes()
    assert b"hunter22" not in log_path.read_bytes()
    assert "\nred " in output
    assert not re.search("[\x1b\x07\x9b]", output)


def test_log_is_separate_for_each_project_and_session(cli_with_daemon, tmp_path):
    cli = cli_with_daemon
    cli.configure(s=build_stderr_entry())
    other_project = tmp_path / "other"
    other_project.mkdir()
    cli(*build_write_arguments({"stderr": "default\n"}))
    cli(*build_write_arguments({"stderr": "named\n"}), "--session", "second")
    assert cli("logs", "s").stdout.splitlines()[1:] == ["default"]
    assert cli("logs", "s", "--session", "second").stdout.splitlines()[1:] == ["named"]
    assert cli("logs", "s", cwd=other_project).stdout == ""


def test_logs_starts_no_server_and_rejects_remote_server(cli, recorder):
    cli.configure(s=recorder.entry, remote={"url": "http://127.0.0.1:1/mcp"})
    assert "has written nothing to stderr" in cli("logs", "s").stderr
    assert recorder.list_pids() == []
    assert "mcpc watch remote" in cli("logs", "remote", exit_code=2, kind="unsupported_feature").hint


def test_follow_prints_each_new_line_once_across_restart(cli):
    cli.configure(s=build_stderr_entry())
    cli(*build_write_arguments({"stderr": "first\n"}))
    process = cli.start("logs", "s", "--follow", "--json")
    output = read_until(process.stdout, "first")
    cli(*build_write_arguments({"stderr": "second\n"}, {"exit": 1}), exit_code=5)
    cli(*build_write_arguments({"stderr": "third\n"}))
    output += read_until(process.stdout, "third")
    lines = [json.loads(line) for line in output.splitlines()]
    assert [line for line in lines if not line.startswith("[process")] == ["first", "second", "third"]


def get_resident_bytes(pid):
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) * 1024


@pytest.mark.parametrize("line_terminator", ["\n", ""], ids=["lines", "no_newline"])
def test_flood_has_bounded_memory_and_disk_use(cli_with_daemon, line_terminator):
    cli = cli_with_daemon
    cli.configure(s=build_stderr_entry(KILOBYTE="x" * 1000 + line_terminator))
    cli(*build_write_arguments())
    daemon_pid = cli("daemon", "status", "--json").parse_json()["pid"]
    initial_size = get_resident_bytes(daemon_pid)
    cli(*build_write_arguments(*[{"stderr": "$KILOBYTE" * 100}] * 120, {"stderr": "\nend\n"}))  # 12 MB
    assert get_resident_bytes(daemon_pid) - initial_size < 8 * MIB
    assert cli("logs", "s", "--tail", 1).stdout == "end\n"
    assert sum(path.stat().st_size for path in list_log_files(cli)) < 1.1 * MIB


def test_secret_written_in_two_parts_is_masked_in_every_output(cli_with_daemon):
    cli = cli_with_daemon
    cli.configure(s=build_stderr_entry())
    first_part, second_part = SECRET[:13], SECRET[13:]
    results = [
        cli(*build_write_arguments({"stderr": f"key {first_part}"}, FAILURE_STEP), exit_code=1),
        cli("logs", "s"),
        cli(*build_write_arguments({"stderr": f"{second_part} again {first_part}"}), "-v"),
        cli(*build_write_arguments({"stderr": f"{second_part} last {first_part}"}, {"exit": 3}), exit_code=5),
        cli("logs", "s"),
    ]
    output = "".join(result.stdout + result.stderr for result in results)
    assert "half" not in output
    assert "last …" in results[-1].stdout
