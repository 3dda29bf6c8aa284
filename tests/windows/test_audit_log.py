"""The audit log on Windows, where O_APPEND is not atomic and writers need a lock."""

import json
import os
import subprocess
import sys

from harness import SOURCE

# Appends 200 lines to the file argv[1] after stdin is closed. Each has 1,000 times the letter argv[2].
APPEND_SCRIPT = """
import mcpc, sys
print(flush=True)
sys.stdin.read()
for _ in range(200):
    mcpc.append_line(sys.argv[1], sys.argv[2].encode() * 1000 + b"\\n")
"""


def configure_audit_log(cli, recorder, log_path):
    cli.config.parent.mkdir(parents=True)
    cli.config.write_text(json.dumps({"mcpServers": {"s": recorder.entry}, "auditLog": str(log_path)}))


def test_call_is_recorded_with_account_name_while_log_is_open(cli, recorder):
    log_path = cli.home / "audit é.jsonl"
    log_path.touch()
    configure_audit_log(cli, recorder, log_path)
    with log_path.open("rb") as log_file:
        cli("call", "s", "echo", "text=a", env={"USERNAME": "another"})
        content = log_file.read()
    events = [json.loads(line) for line in content.splitlines()]
    assert [event["event"] for event in events] == ["call", "outcome"]
    assert events[0]["user"] == os.getlogin()
    assert events[0]["project"] == str(cli.cwd)
    assert b"\r" not in content


def test_log_needs_no_other_file_in_its_directory(cli_without_daemon, recorder):
    """Users may be unable to create a file beside a shared log, or to open one that another user created."""
    log_path = cli_without_daemon.home / "logs" / "audit.jsonl"
    configure_audit_log(cli_without_daemon, recorder, log_path)
    cli_without_daemon("call", "s", "echo")
    assert list(log_path.parent.iterdir()) == [log_path]


def test_null_device_as_log_blocks_call(cli_without_daemon, recorder):
    configure_audit_log(cli_without_daemon, recorder, "\\\\.\\NUL")
    cli_without_daemon("call", "s", "echo", exit_code=2, kind="audit_log_failed")
    assert recorder.list_calls() == []


def test_parallel_writers_lose_no_line(tmp_path):
    log_path = tmp_path / "audit.jsonl"
    options = {"cwd": SOURCE.parent, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [
        subprocess.Popen([sys.executable, "-c", APPEND_SCRIPT, log_path, letter], **options) for letter in "abcd"
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait(120) for writer in writers] == [0] * 4
    assert sorted(log_path.read_text().splitlines()) == [letter * 1000 for letter in "abcd" for _ in range(200)]
