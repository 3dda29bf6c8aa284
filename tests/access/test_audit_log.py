"""The audit log: two lines for each tool call, one for each denial, and no call without its first line."""

import collections
import json
import os
import pwd
import re
import signal

import pytest
from harness import wait_until
from servers.elicitation_setup import (
    CONFIRM_FORM,
    build_ask_arguments,
    build_form,
    build_work_arguments,
    configure_elicitation_server,
    parse_call_id,
)
from servers.faulty_peers import FaultyHttp

from mcpc import Client, ConfigError, UsageError, append_line

CALL = ("call", None, None)
SUCCESS = ("outcome", 0, None)


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "logs" / "audit.jsonl"


@pytest.fixture
def server():
    with FaultyHttp("modern") as server:
        yield server


def set_audit_log(config_path, value):
    config_path.write_text(json.dumps({**json.loads(config_path.read_text()), "auditLog": value}, default=str))


def configure_audited_server(cli, entry, log_path):
    cli.configure(s=entry)
    set_audit_log(cli.config, log_path)


def read_records(log_path):
    return [json.loads(line) for line in log_path.read_text().splitlines()]


def list_events(log_path):
    return [(record["event"], record.get("exit"), record.get("kind")) for record in read_records(log_path)]


# ---- Calls


def test_call_writes_two_lines_without_values(cli, server, log_path):
    configure_audited_server(cli, server.entry, log_path)
    events_at_arrival = []

    def record_arrival(request):
        events_at_arrival.extend(list_events(log_path))
        request.handle_default()

    server.set_fault("tools/call", record_arrival)
    cli("call", "s", "work", '{"text": "private", "a\\nb": {"inner": 1}}', env={"CLAUDECODE": "1", "USER": "other"})
    assert events_at_arrival == [CALL]
    call, outcome = read_records(log_path)
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", call.pop("time"))
    assert "CLAUDE" in call["agent"].upper()
    assert call == {
        "event": "call",
        "user": pwd.getpwuid(os.getuid()).pw_name,
        "agent": call["agent"],
        "project": str(cli.cwd),
        "server": "s",
        "tool": "work",
        "arguments": ["text", "a\nb"],
        "id": outcome["id"],
    }
    assert outcome.pop("time")
    assert outcome.pop("duration") >= 0
    assert outcome == {**call, "event": "outcome", "exit": 0, "kind": None}
    assert log_path.stat().st_mode & 0o777 == 0o600


def test_only_sent_tool_calls_are_recorded(cli_with_daemon, server, log_path):
    configure_audited_server(cli_with_daemon, server.entry, log_path)
    cli_with_daemon("list-tools", "s")
    cli_with_daemon("call", "s", "work", "--dry-run")
    assert not log_path.exists()
    cli_with_daemon("request", "s", "tools/call", "name=work")
    assert list_events(log_path) == [CALL, SUCCESS]


@pytest.mark.parametrize(
    "fault, exit_code, kind",
    [
        (lambda request: request.reply(200, request.build_response(result={"content": [], "isError": True})), 1, None),
        (
            lambda request: request.reply(200, request.build_response(error={"code": 1, "message": "private"})),
            1,
            "server_error",
        ),
        (lambda request: request.reply(500), 5, "http_error"),
    ],
    ids=["tool error", "JSON-RPC error", "HTTP 500"],
)
def test_outcome_has_exit_code_of_command(cli_without_daemon, server, log_path, fault, exit_code, kind):
    configure_audited_server(cli_without_daemon, server.entry, log_path)
    server.set_fault("tools/call", fault)
    cli_without_daemon("call", "s", "work", exit_code=exit_code)
    assert list_events(log_path) == [CALL, ("outcome", exit_code, kind)]
    assert "private" not in log_path.read_text()


def test_each_attempt_of_retry_has_its_own_lines(cli_without_daemon, server, log_path):
    configure_audited_server(cli_without_daemon, {**server.entry, "readTools": ["work"]}, log_path)
    server.set_fault_once("tools/call", lambda request: request.reply(500))
    cli_without_daemon("call", "s", "work", "--retry", 1)
    assert list_events(log_path) == [CALL, ("outcome", 5, "http_error"), CALL, SUCCESS]
    assert len({record["id"] for record in read_records(log_path)}) == 2


def test_credentials_in_url_target_are_masked(cli_without_daemon, server, log_path):
    configure_audited_server(cli_without_daemon, server.entry, log_path)
    server.path = "/mcp?token=private-123456"
    url = f"http://me:private-654321@{server.address}{server.path}"
    cli_without_daemon("call", url, "work")
    cli_without_daemon("--restricted", "call", url, "password=private", exit_code=2)
    assert list_events(log_path) == [CALL, SUCCESS, ("denied", 2, "access_denied")]
    assert log_path.read_text().count(server.address) == 3
    assert "private" not in log_path.read_text()


def test_inherited_credential_in_url_path_is_masked(cli_without_daemon, server, log_path):
    configure_audited_server(cli_without_daemon, server.entry, log_path)
    server.path = "/private-123456/mcp"
    cli_without_daemon("call", f"http://{server.address}{server.path}", "work", env={"API_KEY": "private-123456"})
    assert list_events(log_path) == [CALL, SUCCESS]
    assert "private" not in log_path.read_text()


def test_outcome_of_detached_call_is_written_once_when_it_ends(cli_with_daemon, log_path, tmp_path):
    configure_elicitation_server(cli_with_daemon, "modern")
    set_audit_log(cli_with_daemon.config, log_path)
    release_path = tmp_path / "release"
    call_id = parse_call_id(cli_with_daemon(*build_work_arguments(until=release_path), "--detach"))
    assert list_events(log_path) == [CALL]
    release_path.touch()
    wait_until(lambda: '"outcome"' in log_path.read_text())
    cli_with_daemon("wait", call_id)
    assert list_events(log_path) == [CALL, SUCCESS]


def test_detached_elicitation_has_one_outcome_when_answered_or_cancelled(cli_with_daemon, log_path):
    configure_elicitation_server(cli_with_daemon, "modern")
    set_audit_log(cli_with_daemon.config, log_path)
    arguments = build_ask_arguments(CONFIRM_FORM)
    cli_with_daemon("answer", parse_call_id(cli_with_daemon(*arguments, exit_code=6)), "accept")
    cli_with_daemon("cancel", parse_call_id(cli_with_daemon(*arguments, exit_code=6)))
    assert list_events(log_path) == [CALL, SUCCESS, CALL, ("outcome", 5, "cancelled")]


@pytest.mark.parametrize("flags", [[], ["--no-daemon"]], ids=["with_daemon", "without_daemon"])
def test_sigint_writes_outcome(cli_with_daemon, server, log_path, flags):
    configure_audited_server(cli_with_daemon, server.entry, log_path)
    server.set_fault("tools/call", lambda request: request.wait_for_disconnect())
    process = cli_with_daemon.start("call", "s", "work", *flags)
    wait_until(server.list_calls)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    wait_until(lambda: '"outcome"' in log_path.read_text())
    assert list_events(log_path) == [CALL, ("outcome", 5, "cancelled")]


def test_daemon_stop_writes_outcome_of_each_detached_call(cli_with_daemon, log_path):
    configure_elicitation_server(cli_with_daemon, "modern")
    set_audit_log(cli_with_daemon.config, log_path)
    for index in range(3):
        cli_with_daemon(*build_ask_arguments(build_form(f"Question {index}?")), exit_code=6)
    cli_with_daemon("daemon", "stop")
    assert list_events(log_path) == [CALL] * 3 + [("outcome", 5, "cancelled")] * 3


def test_lines_of_parallel_processes_do_not_interleave(cli_without_daemon, server, log_path):
    configure_audited_server(cli_without_daemon, server.entry, log_path)
    arguments = {f"{index:0200}": 1 for index in range(100)}  # each line exceeds PIPE_BUF and Python's buffer size
    batch_path = cli_without_daemon.cwd / "calls.jsonl"
    batch_path.write_text((json.dumps({"server": "s", "tool": "work", "arguments": arguments}) + "\n") * 25)
    processes = [cli_without_daemon.start("batch", batch_path, "--parallel", 4) for _ in range(4)]
    for process in processes:
        _, stderr = process.communicate(timeout=60)
        assert process.returncode == 0, stderr
    events_by_id = collections.defaultdict(list)
    for record in read_records(log_path):
        events_by_id[record["id"]].append(record["event"])
    assert list(events_by_id.values()) == [["call", "outcome"]] * 100


# ---- Denials


def test_each_denial_writes_one_line(cli, server, log_path):
    configure_audited_server(cli, {**server.entry, "denyTools": ["wipe"]}, log_path)
    (cli.cwd / "mcpc.lock").write_text(json.dumps({"version": 1, "servers": {"s": {"tools": {}}}}))
    cli("call", "s", "wipe", "text=private", exit_code=2)
    cli("--restricted", "remove", "s", exit_code=2)
    requests = [{"server": name, "tool": "work"} for name in ("s", server.url)]
    cli("--restricted", "batch", input="\n".join(map(json.dumps, requests)), exit_code=1)
    assert [(record["event"], record["tool"], record["kind"]) for record in read_records(log_path)] == [
        ("denied", "wipe", "tool_denied"),
        ("denied", None, "access_denied"),
        ("denied", "work", "lock_mismatch"),
        ("denied", "work", "access_denied"),
    ]
    assert "private" not in log_path.read_text()


@pytest.mark.parametrize(
    "command, target, expected_server",
    [
        ("call", "http://private-123456@127.0.0.1:9/mcp", "http://127.0.0.1:9/mcp"),
        ("call", "http://127.0.0.1:9/private-654321/mcp", "http://127.0.0.1:9/${API_KEY}/mcp"),
        ("run", "server private-654321", "server ${API_KEY}"),
    ],
    ids=["username", "URL path", "argument"],
)
def test_credentials_in_denied_target_are_masked(cli_without_daemon, log_path, command, target, expected_server):
    cli_without_daemon.configure()
    set_audit_log(cli_without_daemon.config, log_path)
    cli_without_daemon("--restricted", command, target, "work", env={"API_KEY": "private-654321"}, exit_code=2)
    assert [record["server"] for record in read_records(log_path)] == [expected_server]


def test_denied_answer_is_recorded(cli_with_daemon, log_path):
    configure_elicitation_server(cli_with_daemon, "modern")
    set_audit_log(cli_with_daemon.config, log_path)
    call_id = parse_call_id(cli_with_daemon(*build_ask_arguments(CONFIRM_FORM), exit_code=6))
    cli_with_daemon("--read-only", "answer", call_id, "accept", exit_code=2, kind="tool_denied")
    assert list_events(log_path) == [CALL, ("denied", 2, "tool_denied")]


def test_library_records_calls_and_denials(cli_without_daemon, cli_environment, server, log_path):
    configure_audited_server(cli_without_daemon, {**server.entry, "denyTools": ["wipe"]}, log_path)
    with Client("s") as client:
        client.call_tool("work")
        with pytest.raises(UsageError):
            client.call_tool("wipe")
    assert list_events(log_path) == [CALL, SUCCESS, ("denied", 2, "tool_denied")]


# ---- Unwritable logs


@pytest.mark.parametrize("log_name", ["directory", "fifo", "file/audit.jsonl", os.devnull])
def test_unwritable_log_blocks_library_call(cli_without_daemon, cli_environment, server, tmp_path, log_name):
    (tmp_path / "directory").mkdir()
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "file").touch()
    configure_audited_server(cli_without_daemon, server.entry, tmp_path / log_name)
    with Client("s") as client, pytest.raises(ConfigError) as error_info:
        client.call_tool("work")
    assert error_info.value.kind == "audit_log_failed"
    assert server.list_calls() == []


def test_unwritable_log_blocks_each_form_of_call(cli_with_daemon, server, log_path):
    cli = cli_with_daemon
    log_path.mkdir(parents=True)
    configure_audited_server(cli, server.entry, log_path)
    cli("call", "s", "work", "--retry", 2, exit_code=2, kind="audit_log_failed")
    cli("call", "s", "work", "--detach", exit_code=2, kind="audit_log_failed")
    batch_result = cli("batch", input='{"server": "s", "tool": "work"}', exit_code=1)
    assert batch_result.parse_json()["error"]["kind"] == "audit_log_failed"
    assert server.list_calls() == []
    assert f"the audit log {log_path} is not a writable file" in cli("doctor", exit_code=1).stdout


def test_unwritable_outcome_does_not_discard_result(cli_without_daemon, server, log_path):
    def replace_log_with_directory(request):
        log_path.unlink()
        log_path.mkdir()
        request.handle_default()

    configure_audited_server(cli_without_daemon, server.entry, log_path)
    server.set_fault("tools/call", replace_log_with_directory)
    result = cli_without_daemon("call", "s", "work")
    assert result.stdout == "done\n"
    assert "outcome was not recorded" in result.stderr


# ---- Configuration


def test_logs_of_user_config_and_config_flag_both_apply(cli_without_daemon, server):
    cli = cli_without_daemon
    configure_audited_server(cli, server.entry, "~/user.jsonl")
    config_path = cli.tmp / "servers.json"
    config_path.write_text(json.dumps({"mcpServers": {"s": server.entry}, "auditLog": "job.jsonl"}))
    cli("call", "s", "work", "--config", config_path)
    assert list_events(cli.home / "user.jsonl") == [CALL, SUCCESS]
    assert list_events(cli.tmp / "job.jsonl") == [CALL, SUCCESS]


def test_log_of_piped_config_applies(cli_without_daemon, server, log_path):
    config_text = json.dumps({"mcpServers": {"s": server.entry}, "auditLog": str(log_path)})
    cli_without_daemon("call", "s", "work", "--config", "/dev/stdin", input=config_text)
    assert list_events(log_path) == [CALL, SUCCESS]


def test_log_of_project_file_is_ignored(cli_without_daemon, server, log_path):
    cli = cli_without_daemon
    config_text = json.dumps({"mcpServers": {"s": server.entry}, "auditLog": str(log_path)})
    (cli.cwd / "mcp_servers.json").write_text(config_text)
    cli("trust")
    cli("call", "s", "work")
    assert not log_path.exists()
    assert "'auditLog' has no effect in the project file" in cli("doctor", exit_code=1).stdout


@pytest.mark.parametrize("value", [True, "", "${HOME}/audit.jsonl"])
def test_invalid_log_path_is_rejected(cli_without_daemon, cli_environment, server, value):
    configure_audited_server(cli_without_daemon, server.entry, value)
    with pytest.raises(ConfigError, match="key 'auditLog' must be a path"):
        Client("s")


def test_line_after_short_write_is_complete(tmp_path, monkeypatch):
    path = tmp_path / "audit.jsonl"
    write = os.write
    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk is full"):
        patch.setattr(os, "write", lambda descriptor, data: write(descriptor, data[:5]))
        append_line(str(path), b'{"id":1}\n')
    append_line(str(path), b'{"id":2}\n')
    assert path.read_text().splitlines() == ['{"id', '{"id":2}']
