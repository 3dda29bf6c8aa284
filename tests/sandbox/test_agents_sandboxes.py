"""mcpc in the real sandboxes of Claude Code (`srt`) and Codex."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import Recorder
from interop.real_servers import (
    INSTALL_DIRECTORY,
    NODE,
    SDK_SERVER,
    build_claude_env,
    build_duckdb_entry,
    build_entity_json,
    build_memory_entry,
    read_entity_numbers,
)
from sandbox.sandboxes import build_shell_entry, get_daemon_status, wrap_command
from servers.notifying_setup import build_notifying_entry
from servers.oauth_mock import PublicServer
from sessions.helpers import assert_one_warning

EXECUTABLE_DIRECTORY = INSTALL_DIRECTORY / "sandbox" / "node_modules" / ".bin"
CODEX_PROFILES = """
default_permissions = ":workspace"
[permissions.network]
extends = ":workspace"
network.enabled = true
"""
IS_PROJECT_WRITABLE_BY_MODE = {
    "srt": False,
    "srt-project": True,
    "srt-sockets": True,
    "codex": False,
    "codex-project": True,
    "codex-network": True,
}
parametrize_modes = pytest.mark.parametrize("mode", IS_PROJECT_WRITABLE_BY_MODE)
IMAGE_RESULT = {"content": [{"type": "image", "mimeType": "image/png", "data": "AAAA"}]}


def wrap_in_agent_sandbox(host_cli, mode):
    host_cli.env["PATH"] += ":/usr/bin"
    if mode == "srt":
        return wrap_command(host_cli, NODE, EXECUTABLE_DIRECTORY / "srt", "--")
    if mode.startswith("srt"):
        network = {"allowedDomains": [], "deniedDomains": [], "allowAllUnixSockets": mode == "srt-sockets"}
        filesystem = {"denyRead": [], "allowWrite": [".", str(host_cli.tmp)], "denyWrite": []}
        (settings_path := host_cli.home / "srt.json").write_text(
            json.dumps({"network": network, "filesystem": filesystem})
        )
        host_cli.env["CLAUDE_CODE_TMPDIR"] = str(host_cli.tmp)  # srt passes this to the command as TMPDIR
        return wrap_command(host_cli, NODE, EXECUTABLE_DIRECTORY / "srt", "-s", settings_path, "--")
    (host_cli.home / ".codex").mkdir()
    if mode == "codex-network":
        (host_cli.home / ".codex" / "config.toml").write_text(CODEX_PROFILES)
    profile = {"codex": [], "codex-project": ["-P", ":workspace"], "codex-network": ["-P", "network"]}[mode]
    return wrap_command(host_cli, NODE, EXECUTABLE_DIRECTORY / "codex", "sandbox", *profile, "--")


@parametrize_modes
def test_listings_and_calls_work_without_host_daemon(host_cli, mode):
    host_cli.configure(shell=build_shell_entry(host_cli), modern=build_notifying_entry("modern"))
    (host_cli.cwd / "note").write_text("hello\n")
    sandboxed_cli = wrap_in_agent_sandbox(host_cli, mode)
    overview_result = sandboxed_cli()
    assert "run_command" in overview_result.stdout
    assert "end-subscriptions" in overview_result.stdout
    assert overview_result.stderr == ""
    result = sandboxed_cli("--restricted", "call", "shell", "run_command", "command=cat note")
    assert result.stdout.startswith("hello\n")
    assert_one_warning(result.stderr, "temporary instance")
    assert get_daemon_status(host_cli) == {"running": False}


@parametrize_modes
def test_host_daemon_does_not_serve_sandboxed_caller(host_cli, mode):
    host_cli.configure(shell={**build_shell_entry(host_cli), "cwd": str(host_cli.home)})
    host_cli("call", "shell", "run_command", "command=touch from-outside")
    status_before = get_daemon_status(host_cli)
    sandboxed_cli = wrap_in_agent_sandbox(host_cli, mode)
    assert sandboxed_cli("--version").stdout.startswith("mcpc ")
    result = sandboxed_cli("call", "shell", "run_command", "command=touch from-inside", exit_code=None)
    assert "Read-only file system" in result.stdout + result.stderr
    assert [path.name for path in host_cli.home.glob("from-*")] == ["from-outside"]
    assert sandboxed_cli("daemon", "stop", "--json").parse_json() == {"running": False, "stopped": False}
    status_after = get_daemon_status(host_cli)
    assert status_after["pid"] == status_before["pid"]
    assert status_after["commands"] == status_before["commands"] + 1  # the second `daemon status`


@parametrize_modes
def test_daemon_required_error_names_sandbox_and_has_hint(host_cli, mode):
    host_cli.configure(browser=build_notifying_entry(persistent=True), s=build_notifying_entry())
    sandboxed_cli = wrap_in_agent_sandbox(host_cli, mode)
    for arguments in (["call", "browser", "pid"], ["call", "s", "pid", "--detach"], ["daemon", "start"]):
        result = sandboxed_cli(*arguments, exit_code=3, kind="daemon_unavailable")
        assert "this sandbox" in result.message
        assert "mcpc --restricted" in result.hint


@pytest.mark.parametrize("mode", [mode for mode, is_writable in IS_PROJECT_WRITABLE_BY_MODE.items() if is_writable])
def test_cache_and_saved_files_persist_across_commands(host_cli, mode):
    recorder = Recorder(host_cli.cwd / "recorder", {"echo": {"type": "object"}})
    host_cli.configure(s=recorder.entry)
    sandboxed_cli = wrap_in_agent_sandbox(host_cli, mode)
    assert sandboxed_cli("list-tools", "s").stdout == sandboxed_cli("list-tools", "s").stdout
    assert len(recorder.list_pids()) == 1
    saved_path = Path(sandboxed_cli("call", "s", "echo", json.dumps({"result": IMAGE_RESULT})).stdout.split()[0])
    assert saved_path.parent == host_cli.tmp
    assert saved_path.read_bytes() == bytes(3)


@pytest.mark.parametrize("mode", ["srt", "codex", "codex-network"])
def test_doctor_reports_sandbox_restrictions(host_cli, mode):
    host_cli.configure(s=build_notifying_entry())
    stdout = wrap_in_agent_sandbox(host_cli, mode)("doctor").stdout
    assert stdout.startswith("s: ok")
    assert "note: the daemon cannot run: this sandbox" in stdout
    assert "note: the home directory is read-only" in stdout
    assert "note: OAuth credentials cannot be stored" in stdout
    assert ("set MCPC_OUTPUT_DIR" in stdout) == (not IS_PROJECT_WRITABLE_BY_MODE[mode])
    assert ("Python servers" in stdout) == (mode == "codex")


@pytest.mark.parametrize("mode, exit_code", [("srt-sockets", 3), ("codex-project", 3), ("codex-network", 0)])
def test_host_http_server_is_reachable_only_with_network_access(host_cli, mode, exit_code):
    with PublicServer() as server:
        host_cli.configure(web={"url": server.url})
        host_cli("call", "web", "echo", "text=outside")
        result = wrap_in_agent_sandbox(host_cli, mode)("call", "web", "echo", "text=inside", exit_code=exit_code)
        assert len(server.list_calls()) == (1 if exit_code else 2)
    assert result.stdout == ("" if exit_code else "inside\n")


def test_python_server_timeout_in_codex_names_sandbox(host_cli):
    host_cli.configure(sdk=SDK_SERVER)
    sandboxed_cli = wrap_in_agent_sandbox(host_cli, "codex-project")
    result = sandboxed_cli("list-tools", "sdk", "-t", 2, exit_code=3, kind="start_timeout")
    assert "sandbox" in result.message
    assert "Python servers" in result.message
    assert "mcpc --restricted" in result.hint


def test_host_session_is_not_replaced_in_sandbox(host_cli):
    host_cli.configure(s=build_notifying_entry())
    host_cli("session", "start", "s")
    pid = host_cli("call", "s", "pid").stdout
    sandboxed_cli = wrap_in_agent_sandbox(host_cli, "srt-project")
    assert "this sandbox" in sandboxed_cli("call", "s", "pid", exit_code=3, kind="daemon_unavailable").message
    result = host_cli("call", "s", "pid")
    assert result.stdout == pid
    assert result.stderr == ""


def test_only_agent_with_duckdb_state_on_host_is_rejected(host_cli):
    def run_query(cli, agent_id, sql, *flags, **options):
        arguments = ["--restricted", "call", "db", "execute_query", f"sql={sql}", *flags]
        return cli(*arguments, env=build_claude_env(agent_id), timeout=180, **options)

    host_cli.configure(db=build_duckdb_entry(":memory:"))
    sandboxed_cli = wrap_in_agent_sandbox(host_cli, "srt-project")
    count_tables_sql = "select count(*) from duckdb_tables()"
    run_query(host_cli, "a", "create table t as select 7")

    rejection = run_query(sandboxed_cli, "a", "drop table t", exit_code=3, kind="session_hidden")
    assert rejection.stdout == ""
    assert "no pipe" in rejection.hint
    assert "--no-daemon" in rejection.hint
    [session] = sandboxed_cli("--restricted", "session", "list", "--json", env=build_claude_env("a")).parse_json()
    assert session["state"] == "unreachable"
    assert run_query(sandboxed_cli, "a", count_tables_sql, "--no-daemon").parse_json()["rows"] == [[0]]

    other_agent_result = run_query(sandboxed_cli, "b", count_tables_sql)
    assert other_agent_result.parse_json()["rows"] == [[0]]
    assert "temporary instance" in other_agent_result.stderr

    host_result = run_query(host_cli, "a", "from t")
    assert host_result.parse_json()["rows"] == [[7]]
    assert host_result.stderr == ""


def test_hidden_persistent_instance_hint_suggests_plain_command(host_cli):
    host_cli.configure(s=build_notifying_entry(persistent=True))
    host_cli.env.update(build_claude_env("a"))
    host_cli("--restricted", "call", "s", "pid")
    sandboxed_cli = wrap_in_agent_sandbox(host_cli, "srt-project")
    assert "no pipe" in sandboxed_cli("--restricted", "call", "s", "pid", exit_code=3, kind="daemon_unavailable").hint


def test_parallel_writes_from_sandbox_and_host_are_all_saved(host_cli):
    def create_entity(entity_number):
        cli = sandboxed_cli if entity_number % 2 else host_cli
        return cli("--restricted", "call", "memory", "create_entities", build_entity_json(entity_number)).stderr

    host_cli.configure(memory=build_memory_entry(host_cli.cwd / "memory.jsonl"))
    host_cli.env.update(build_claude_env("a"))
    sandboxed_cli = wrap_in_agent_sandbox(host_cli, "srt-project")
    assert create_entity(0) == ""
    assert create_entity(1) == ""
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(create_entity, range(2, 10)))
    assert read_entity_numbers(host_cli) == list(range(10))
    assert read_entity_numbers(sandboxed_cli) == list(range(10))
