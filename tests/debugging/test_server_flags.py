"""-e and --protocol-version, which start a temporary instance of a server."""

import shlex

from debugging.stderr_steps import build_stderr_entry
from servers.faulty_peers import FaultyHttp


def test_flags_leave_running_instance_unchanged(cli_with_daemon, recorder):
    cli = cli_with_daemon
    recorder.set_tools({"echo": {"type": "object"}})
    cli.configure(s=recorder.entry)
    shared_instance = cli("call", "s", "echo", "whoami:=true").parse_json()
    flags = ["-e", "MODE=a=b", "--protocol-version", "2025-03-26"]
    temporary_instance = cli("connect", *flags, "s", input="echo whoami:=true\n").parse_json()
    assert temporary_instance["env"]["MODE"] == "a=b"
    assert temporary_instance["pid"] != shared_instance["pid"]
    assert recorder.list_received("initialize")[-1]["params"]["protocolVersion"] == "2025-03-26"
    assert cli("call", "s", "echo", "whoami:=true").parse_json() == shared_instance


def test_run_masks_secret_of_env_flag(cli):
    entry = build_stderr_entry()
    command = shlex.join([entry["command"], *entry["args"]])
    flags = ["-e", "DB_PASSWORD=hunter2hunter2", "-e", "STARTUP_TEXT=password $DB_PASSWORD"]
    result = cli("run", command, "write", *flags, "-v")
    assert "| password ${DB_PASSWORD}\n" in result.stderr
    assert "hunter2" not in result.stderr


def test_modern_version_does_not_fall_back_to_legacy(cli, recorder):
    cli.configure(s=recorder.entry)
    cli("lint", "s", "--protocol-version", "2026-07-28", exit_code=3)
    assert recorder.list_received("tools/list") == []


def test_invalid_flags_send_nothing(cli):
    with FaultyHttp() as server:
        assert "-H" in cli("run", server.url, "-e", "A=b", exit_code=2).stderr
        assert "2025-11-25" in cli("lint", server.url, "--protocol-version", "2025", exit_code=2).stderr
    assert server.requests == []
