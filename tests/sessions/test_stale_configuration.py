"""No call reaches a server with stale configuration, or another project's server."""

import json
import os
import shutil
import sys

import pytest
from harness import SOURCE, is_running, wait_until
from sessions.helpers import (
    WRITE,
    call_write,
    create_repository,
    expect_rejection,
    format_batch_line,
    list_sessions,
    write_server_script,
)

parametrize_session_types = pytest.mark.parametrize("session_type", ["hybrid", "persistent"])


@parametrize_session_types
@pytest.mark.parametrize("config_scope", ["project", "user"])
def test_same_server_name_in_two_projects_has_separate_instances(
    cli_with_daemon, recorder, tmp_path, session_type, config_scope
):
    entry = {**recorder.entry, "args": ["-IS", "server.py", "legacy"], "session": {"type": session_type}}
    projects = [tmp_path / "a", tmp_path / "b"]
    for project in projects:
        write_server_script(create_repository(project) / "server.py", project.name)
        if config_scope == "user":
            cli_with_daemon.configure(s=entry)
        else:
            (project / "mcp_servers.json").write_text(json.dumps({"mcpServers": {"s": entry}}))
            cli_with_daemon("trust", cwd=project)
    for project in projects * 2:
        state = cli_with_daemon(*WRITE, cwd=project).parse_json()
        assert state["cwd"] == str(project)
        assert state["argv"] == [project.name]
    assert len(recorder.list_pids()) == 2


@parametrize_session_types
def test_entry_edit_replaces_instance(cli_with_daemon, recorder, session_type):
    def configure_entry(argument):
        cli_with_daemon.configure(
            s={**recorder.entry, "args": [*recorder.entry["args"], argument], "session": {"type": session_type}}
        )

    configure_entry("one")
    old_state = cli_with_daemon(*WRITE).parse_json()
    old_stat = cli_with_daemon.config.stat()
    configure_entry("two")
    os.utime(cli_with_daemon.config, ns=(old_stat.st_atime_ns, old_stat.st_mtime_ns))
    result = cli_with_daemon(*WRITE)
    assert result.parse_json()["argv"] == ["two"]
    assert not is_running(old_state["pid"])
    assert ("new persistent instance" in result.stderr) == (session_type == "persistent")


def test_session_type_change_keeps_instance_unless_stateless(cli_with_daemon, recorder):
    cli_with_daemon.configure(s={**recorder.entry, "persistent": True})
    pid = call_write(cli_with_daemon)["pid"]
    cli_with_daemon.configure(s=recorder.entry)
    assert call_write(cli_with_daemon)["pid"] == pid
    assert [row["type"] for row in list_sessions(cli_with_daemon)] == ["hybrid"]
    cli_with_daemon.configure(s={**recorder.entry, "persistent": False})
    assert call_write(cli_with_daemon)["pid"] != pid
    wait_until(lambda: not is_running(pid))


def test_removed_or_disabled_entry_receives_no_call(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    cli_with_daemon(*WRITE)
    cli_with_daemon.configure(s={**recorder.entry, "enabled": False})
    cli_with_daemon(*WRITE, exit_code=2, kind="server_disabled")
    cli_with_daemon.configure(other=recorder.entry)
    cli_with_daemon(*WRITE, exit_code=2, kind="unknown_server")
    assert len(recorder.list_calls()) == 1
    cli_with_daemon("session", "stop", "s", exit_code=None)  # the daemon may have terminated it already
    assert list_sessions(cli_with_daemon) == []


def test_editing_another_entry_keeps_instance(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    cli_with_daemon(*WRITE)
    cli_with_daemon.configure(other=recorder.entry, s=recorder.entry)
    cli_with_daemon(*WRITE)
    assert len(recorder.list_pids()) == 1


def test_new_value_of_referenced_variable_reaches_server(cli_with_daemon, recorder):
    cli_with_daemon.configure(s={**recorder.entry, "env": {**recorder.entry["env"], "TOKEN": "${ROTATED}"}})
    for value in ("first-value", "second-value", "first-value"):
        assert call_write(cli_with_daemon, env={"ROTATED": value})["env"]["TOKEN"] == value


@parametrize_session_types
def test_env_file_edit_reaches_server(cli_with_daemon, recorder, session_type):
    cli_with_daemon.configure(
        s={**recorder.entry, "envFile": cli_with_daemon.cwd / ".env", "session": {"type": session_type}}
    )
    for value in ("one", "two"):
        (cli_with_daemon.cwd / ".env").write_text(f"TOKEN={value}\n")
        if (session_type, value) == ("persistent", "two"):
            assert "envFile" in expect_rejection(cli_with_daemon, recorder, kind="session_changed").message
            cli_with_daemon("session", "restart", "s")
        assert cli_with_daemon(*WRITE).parse_json()["env"]["TOKEN"] == value


def test_hybrid_instance_inherits_environment_of_caller(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    for value in ("one", "two", None):
        assert cli_with_daemon(*WRITE, env={"INHERITED": value}).parse_json()["env"].get("INHERITED") == value


def test_variables_that_shells_change_per_command_are_ignored(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    cli_with_daemon(*WRITE)
    names = ("_", "PWD", "OLDPWD", "SHLVL", "COLUMNS", "HYPERFINE_RANDOMIZED_ENVIRONMENT_OFFSET", "MCPC_MAX_BYTES")
    cli_with_daemon(*WRITE, env=dict.fromkeys(names, "100000"))
    assert len(recorder.list_pids()) == 1


def test_script_edit_replaces_hybrid_instance(cli_with_daemon, recorder):
    path = write_server_script(cli_with_daemon.cwd / "server.py")
    cli_with_daemon.configure(s={**recorder.entry, "args": ["-IS", path, "legacy"]})
    old_state = cli_with_daemon(*WRITE).parse_json()
    write_server_script(path, "edited")
    assert cli_with_daemon(*WRITE).parse_json()["argv"] == ["edited"]
    assert not is_running(old_state["pid"])


@pytest.mark.parametrize("python_arguments", [["app/__main__.py"], ["-m", "app"]])
def test_module_edit_replaces_hybrid_instance(cli_with_daemon, recorder, python_arguments):
    module = write_server_script(cli_with_daemon.cwd / "app" / "parts" / "tools.py")
    (cli_with_daemon.cwd / "app" / "__main__.py").write_text(f"exec(open({str(module)!r}).read())")
    cli_with_daemon.configure(s={**recorder.entry, "args": ["-S", *python_arguments, "legacy"]})
    assert cli_with_daemon(*WRITE).parse_json() == cli_with_daemon(*WRITE).parse_json()
    write_server_script(module, "edited")
    assert cli_with_daemon(*WRITE).parse_json()["argv"] == ["edited"]


def test_new_executable_earlier_on_path_serves_next_call(cli_with_daemon, recorder):
    def install_executable(directory):
        path = write_server_script(cli_with_daemon.home / directory / "server", directory)
        path.chmod(0o755)

    cli_with_daemon.env["PATH"] = f"{cli_with_daemon.home / 'first'}{os.pathsep}{cli_with_daemon.home / 'second'}"
    cli_with_daemon.configure(s={**recorder.entry, "command": "server", "args": ["legacy"]})
    for directory in ("second", "first"):
        install_executable(directory)
        assert cli_with_daemon(*WRITE).parse_json()["argv"] == [directory]


def test_script_edit_rejects_persistent_calls_until_restart(cli_with_daemon, recorder):
    path = write_server_script(cli_with_daemon.cwd / "server.py")
    cli_with_daemon.configure(s={**recorder.entry, "args": ["-IS", path, "legacy"], "persistent": True})
    cli_with_daemon(*WRITE)
    write_server_script(path, "edited")
    assert "server.py" in expect_rejection(cli_with_daemon, recorder, kind="session_changed").message
    cli_with_daemon("session", "restart", "s")
    assert cli_with_daemon(*WRITE).parse_json()["argv"] == ["edited"]


def test_entry_edit_does_not_interrupt_a_running_call(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    running_call = cli_with_daemon.start(*WRITE, "sleep:=600")
    wait_until(recorder.list_calls)
    cli_with_daemon.configure(s={**recorder.entry, "args": [*recorder.entry["args"], "edited"]})
    assert cli_with_daemon(*WRITE, "--no-lock").parse_json()["argv"] == ["edited"]
    assert running_call.poll() is None
    assert is_running(recorder.list_pids()[0])


def test_upgrade_replaces_daemon_and_rejects_one_call(cli_with_daemon, recorder, tmp_path):
    installed_path = tmp_path / "installed"
    shutil.copy(cli_with_daemon.mcpc_command[-1], installed_path)
    cli_with_daemon.mcpc_command = [sys.executable, "-IS", str(installed_path)]
    cli_with_daemon.configure(s=recorder.entry)
    [old_state] = cli_with_daemon("session", "start", "s", "--json").parse_json()
    daemon_status = cli_with_daemon("daemon", "status", "--json").parse_json()
    installed_path.write_text(
        SOURCE.read_text().replace(f'__version__ = "{daemon_status["version"]}"', '__version__ = "99.0"')
    )
    assert cli_with_daemon("daemon", "status", "--json").parse_json() == {
        "running": True,
        "pid": daemon_status["pid"],
        "problem": "is from another build",
    }
    assert "upgraded" in expect_rejection(cli_with_daemon, recorder, kind="session_lost").message
    assert call_write(cli_with_daemon)["pid"] != old_state["pid"]
    assert cli_with_daemon("daemon", "status", "--json").parse_json()["version"] == "99.0"
    wait_until(lambda: not is_running(daemon_status["pid"]) and not is_running(old_state["pid"]))


def test_upgrade_lets_a_running_batch_finish(cli_with_daemon, recorder, tmp_path):
    installed_path = tmp_path / "installed"
    shutil.copy(cli_with_daemon.mcpc_command[-1], installed_path)
    cli_with_daemon.mcpc_command = [sys.executable, "-IS", str(installed_path)]
    recorder.set_tools({"echo": {}})
    cli_with_daemon.configure(s=recorder.entry)
    batch = cli_with_daemon.start("batch")
    line = format_batch_line(whoami=True).encode()
    batch.stdin.write(line)
    batch.stdin.flush()
    response = batch.stdout.readline()
    old_daemon_pid = cli_with_daemon("daemon", "status", "--json").parse_json()["pid"]
    os.replace(shutil.copy(installed_path, tmp_path / "upgraded"), installed_path)
    assert cli_with_daemon(*WRITE).parse_json()["pid"] != recorder.list_pids()[0]
    stdout, stderr = batch.communicate(line, timeout=60)
    assert stdout == response
    assert stderr == b""
    wait_until(lambda: not is_running(old_daemon_pid) and not is_running(recorder.list_pids()[0]))
