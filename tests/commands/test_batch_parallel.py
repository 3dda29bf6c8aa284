"""A blocked server does not delay the calls of `batch --parallel` to other servers."""

import json
import os

from harness import Recorder, wait_until


def block_on_startup(entry, fifo_path):
    script = f'cat "{fifo_path}" >/dev/null; exec "$0" "$@"'
    return {**entry, "command": "sh", "args": ["-c", script, entry["command"], *entry["args"]]}


def test_blocked_server_does_not_delay_other_server(cli, tmp_path):
    blocked_server = Recorder(tmp_path / "blocked")
    responsive_server = Recorder(tmp_path / "responsive")
    fifo_path = tmp_path / "fifo"
    os.mkfifo(fifo_path)
    cli.configure(blocked=block_on_startup(blocked_server.entry, fifo_path), responsive=responsive_server.entry)
    batch_lines = [json.dumps({"server": name, "tool": "echo"}) + "\n" for name in ("blocked", "blocked", "responsive")]
    process = cli.start("batch", "--parallel", "3")
    process.stdin.write("".join(batch_lines).encode())
    process.stdin.flush()

    wait_until(responsive_server.list_calls)
    assert blocked_server.list_calls() == []
    fifo_path.write_text("")
    stdout, _ = process.communicate(timeout=60)
    assert process.returncode == 0
    assert len(stdout.splitlines()) == 3
