"""The report and the exit code of `doctor` for each server and for the installation."""

import json
import os
import sys

import pytest
from harness import Recorder, find_free_port, is_running, wait_until
from servers.oauth_mock import run_protected_server
from servers.oauth_user import install_mock_browser


@pytest.fixture
def run_doctor(cli_without_daemon):
    cli_without_daemon.env["PATH"] = str(cli_without_daemon.tmp)  # excludes any other mcpc executable
    return lambda *arguments, **options: cli_without_daemon("doctor", *arguments, **options)


def parse_reports(result):
    return {report["name"]: report for report in result.parse_json()["servers"]}


def test_valid_setup_passes_and_leaves_no_server_running(cli, recorder, tmp_path):
    modern_server = Recorder(tmp_path / "modern", {"a": {"type": "object"}, "b": {"type": "object"}}, "modern")
    modern_env = {**modern_server.entry["env"], "RECORDER_TTL": "0"}
    modern_entry = {**modern_server.entry, "env": modern_env, "persistent": True}
    cli.configure(old=recorder.entry, new=modern_entry, off={"command": "x", "enabled": False})
    env = {"PATH": cli.tmp}
    reports = parse_reports(cli("doctor", "--json", env=env))
    assert {name: (report["state"], report.get("era"), report.get("tools")) for name, report in reports.items()} == {
        "old": ("ok", "legacy", 1),
        "new": ("ok", "modern", 2),
        "off": ("disabled", None, None),
    }
    assert reports["old"]["startMs"] > 0
    stdout = cli("doctor", "old", env=env).stdout
    assert stdout.startswith("old: ok, 1 tool, started in ")
    assert "new:" not in stdout
    assert f"  source: {cli.config}\n  program: {sys.executable}\n" in stdout
    wait_until(lambda: not any(map(is_running, recorder.list_pids() + modern_server.list_pids())))
    assert recorder.list_calls() == []


def test_each_failure_has_reason_and_hint(cli_without_daemon, run_doctor, recorder):
    cli_without_daemon.configure(
        valid=recorder.entry,
        unset_variable={"command": "x", "env": {"K": "${API_KEY}"}},
        missing_executable={"command": "no-such-executable"},
        exits={"command": sys.executable, "args": ["-ISc", "raise SystemExit('no licence')"]},
        closed_port={"url": f"127.0.0.1:{find_free_port()}"},
        with_header={"url": f"127.0.0.1:{find_free_port()}", "headers": {"Authorization": "Bearer x"}},
        invalid_entry="npx server",
    )
    reports = parse_reports(run_doctor("--json", exit_code=1))
    errors = {name: "\n".join(report["problems"]) for name, report in reports.items()}
    assert errors["valid"] == ""
    assert reports["valid"]["state"] == "ok"
    assert errors["unset_variable"] == "variable 'API_KEY' is not set\nhint: in your shell, run: export API_KEY=..."
    assert reports["missing_executable"]["program"] == "not found"
    assert "\nhint: install it" in errors["missing_executable"]
    assert "no licence" in errors["exits"]
    assert "must be an object" in errors["invalid_entry"]
    assert "Connection refused" in errors["closed_port"]
    assert reports["closed_port"]["login"] == "none"
    assert reports["with_header"]["login"] == "by header"
    stdout = run_doctor("unset_variable", exit_code=1).stdout
    assert "  problem: variable 'API_KEY' is not set\n  hint: in your shell, run: export API_KEY=...\n" in stdout
    run_doctor("valid")


def test_login_state_is_reported_with_login_hint(cli_without_daemon, run_doctor):
    install_mock_browser(cli_without_daemon)
    with run_protected_server() as server:
        cli_without_daemon.configure(work={"url": server.url})
        stdout = run_doctor(exit_code=1).stdout
        assert "  login: none\n" in stdout
        assert "mcpc login work" in stdout
        cli_without_daemon("login", "work")
        assert "  login: yes\n" in run_doctor().stdout


def test_unresponsive_server_times_out(cli_without_daemon, run_doctor):
    cli_without_daemon.configure(s={"command": sys.executable, "args": ["-ISc", "import sys; sys.stdin.read()"]})
    assert parse_reports(run_doctor("--json", "-t", "0.3", exit_code=1))["s"]["state"] == "failed"


def test_misspelled_keys_are_reported(cli_without_daemon, run_doctor, recorder):
    cli_without_daemon.configure(
        s={**recorder.entry, "timout": 5, "session": {"maxIdel": 1}, "qqq": 1, "_note": "a comment"}
    )
    errors = parse_reports(run_doctor("--json", exit_code=1))["s"]["problems"]
    assert [error.split()[2] for error in errors] == ["'timout'", "'session.maxIdel'", "'qqq'"]
    assert "did you mean timeout" in errors[0]
    assert "did you mean session.maxIdle" in errors[1]


def test_only_typos_are_reported_in_config_of_other_app(cli_without_daemon, run_doctor, recorder):
    app_fields = {"trust": True, "authProviderType": "x", "oauth": {"tokenUrl": "x", "authorizationUrl": "x"}}
    servers = {"valid": {**recorder.entry, **app_fields}, "typo": {**recorder.entry, "arsg": []}}
    (cli_without_daemon.cwd / "settings.json").write_text(json.dumps({"mcpServers": servers}))
    reports = parse_reports(run_doctor("--json", "--config", "settings.json", exit_code=1))
    assert reports["valid"]["problems"] == []
    assert "did you mean args" in reports["typo"]["problems"][0]


def test_shadowed_entry_is_reported(cli_without_daemon, run_doctor, recorder):
    cli_without_daemon.configure(s=recorder.entry)
    shadowed_config = cli_without_daemon.home / ".config/mcp-cli-ent/mcp_servers.json"
    shadowed_config.parent.mkdir()
    shadowed_config.write_text(json.dumps({"mcpServers": {"s": {"command": "x"}}}))
    assert f"  shadows another definition in {shadowed_config}\n" in run_doctor().stdout


def test_invalid_and_untrusted_config_files_are_reported(cli_without_daemon, run_doctor):
    assert "No servers are configured" in run_doctor().stdout
    (cli_without_daemon.cwd / ".mcp.json").write_text("{oops")
    assert "No servers are configured" not in run_doctor(exit_code=1).stdout
    (cli_without_daemon.cwd / "mcp_servers.json").write_text(json.dumps({"mcpServers": {"s": {"command": "x"}}}))
    syntax_error, trust_error = run_doctor("--json", exit_code=1).parse_json()["problems"]
    assert ".mcp.json:1:6: " in syntax_error
    assert "not trusted\nhint: " in trust_error
    assert trust_error.endswith("mcpc trust")


def test_unknown_server_is_usage_error(cli_without_daemon, run_doctor):
    cli_without_daemon.configure(files={"command": "x"})
    assert "did you mean files?" in run_doctor("file", exit_code=2, kind="unknown_server").message


def test_daemon_state_is_reported(cli_with_daemon):
    env = {"PATH": cli_with_daemon.tmp}
    assert "daemon: not running\n" in cli_with_daemon("doctor", env=env).stdout
    cli_with_daemon("daemon", "start")
    assert "daemon: running\n" in cli_with_daemon("doctor", env=env).stdout


def test_other_mcpc_executable_earlier_on_path_is_reported(cli_without_daemon, run_doctor):
    (cli_without_daemon.tmp / "mcpc").symlink_to(cli_without_daemon.mcpc_command[-1])
    other_executable = cli_without_daemon.home / "mcpc"
    other_executable.write_text("#!/bin/sh\necho another\n")
    other_executable.chmod(0o755)
    run_doctor(env={"PATH": f"{cli_without_daemon.tmp}{os.pathsep}{cli_without_daemon.home}"})
    result = run_doctor(env={"PATH": f"{cli_without_daemon.home}{os.pathsep}{cli_without_daemon.tmp}"}, exit_code=1)
    assert f"first on PATH: {other_executable}" in result.stdout
