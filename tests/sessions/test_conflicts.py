"""Instances that compete for a port, a lock or a DuckDB file."""

import json

import pytest
from harness import find_free_port, is_running
from sessions.helpers import (
    WRITE,
    BlockedCall,
    build_agent_env,
    build_note_store_entry,
    call_write,
    create_projects,
    expect_rejection,
    extend_args,
    list_running_pids,
    parse_printed_command,
)


@pytest.fixture
def duckdb_file(cli_with_daemon):
    path = cli_with_daemon.home / "warehouse.db"
    path.write_bytes(bytes(8) + b"DUCK" + bytes(20))
    return path


def test_unprotected_instance_is_terminated_to_free_its_port(cli_with_daemon, server):
    cli_with_daemon.configure(s=build_note_store_entry(server, NOTES_PORT=str(find_free_port())))
    first_project, second_project = create_projects(cli_with_daemon)
    call_write(cli_with_daemon, "note=lost", cwd=first_project)
    state = call_write(cli_with_daemon, cwd=second_project)
    assert list_running_pids(server) == [state["pid"]]
    assert str(second_project) in call_write(cli_with_daemon, cwd=first_project)["stderr"]


@pytest.mark.parametrize("resource", ["port", "duckdb"])
def test_conflict_hint_has_command_that_stops_protected_instance(cli_with_daemon, server, duckdb_file, resource):
    env = {"NOTES_PORT": str(find_free_port())} if resource == "port" else {"NOTES_LOCK": duckdb_file}
    cli_with_daemon.configure(s=build_note_store_entry(server, **env))
    first_project, second_project = create_projects(cli_with_daemon)
    pid = call_write(cli_with_daemon, "note=kept", cwd=first_project, env=build_agent_env("a"))["pid"]
    hint = expect_rejection(
        cli_with_daemon, server, kind="instance_conflict", cwd=second_project, env=build_agent_env("b")
    ).hint
    assert str(first_project) in hint
    assert call_write(cli_with_daemon, cwd=first_project, env=build_agent_env("a"))["notes"] == ["kept"]
    command = parse_printed_command(hint, "stop")
    assert command == ["session", "stop", "s", "--pid", str(pid)]
    cli_with_daemon(*command, cwd=second_project, env=build_agent_env("b"))
    assert [call_write(cli_with_daemon, cwd=second_project, env=build_agent_env("b"))["pid"]] == list_running_pids(
        server
    )
    rejection = expect_rejection(
        cli_with_daemon, server, kind="session_lost", cwd=first_project, env=build_agent_env("a")
    )
    assert "session stop" in rejection.message


def test_unprotected_instance_with_duckdb_lock_is_terminated_before_start(cli_with_daemon, server, duckdb_file):
    cli_with_daemon.configure(s=build_note_store_entry(server, NOTES_LOCK=duckdb_file))
    first_project, second_project = create_projects(cli_with_daemon)
    (link := cli_with_daemon.home / "link.db").symlink_to(duckdb_file)
    call_write(cli_with_daemon, cwd=first_project)
    call_write(cli_with_daemon, cwd=second_project)
    cli_with_daemon.configure(
        s=build_note_store_entry(server, NOTES_LOCK=duckdb_file), other=build_note_store_entry(server, NOTES_LOCK=link)
    )
    cli_with_daemon("call", "other", "echo")
    assert len(server.list_pids()) == 3
    assert list_running_pids(server) == server.list_pids()[-1:]


def test_busy_instance_is_not_terminated_after_a_failed_start(cli_with_daemon, server):
    cli_with_daemon.configure(s={**server.entry, "session": {"parallelWrites": True}})
    first_project, second_project = create_projects(cli_with_daemon)
    blocked_call = BlockedCall(cli_with_daemon, server, cwd=first_project)
    (server.directory / "fail").write_text("address already in use")
    hint = expect_rejection(cli_with_daemon, server, kind="instance_conflict", cwd=second_project).hint
    assert parse_printed_command(hint, "stop")[-1] == str(blocked_call.finish()["pid"])


def test_start_failure_from_variable_keeps_stateful_instance(cli_with_daemon, server):
    cli_with_daemon.configure(s=server.entry)
    first_state = call_write(cli_with_daemon, "note=kept")
    (server.directory / "fail").write_text("unknown profile")
    rejection = expect_rejection(cli_with_daemon, server, kind="instance_conflict", env={"AWS_PROFILE": "typo"})
    assert "unknown profile" in rejection.message
    assert call_write(cli_with_daemon) == first_state


def test_tool_error_about_a_lock_names_the_other_instance(cli_with_daemon, server):
    def call_failing_tool(text):
        result = {"isError": True, "content": [{"type": "text", "text": text}]}
        return cli_with_daemon(*WRITE[:3], f"result:={json.dumps(result)}", cwd=second_project, exit_code=1).stderr

    cli_with_daemon.configure(s=server.entry)
    first_project, second_project = create_projects(cli_with_daemon)
    pid = call_write(cli_with_daemon, cwd=first_project)["pid"]
    assert parse_printed_command(call_failing_tool("database is locked"), "stop")[-1] == str(pid)
    assert "--pid" not in call_failing_tool("no such block")


def test_stop_by_pid_selects_one_instance_of_that_server(cli_with_daemon, server):
    cli_with_daemon.configure(s=server.entry, other=extend_args(server, "other"))
    first_project, second_project = create_projects(cli_with_daemon)
    first_pid = call_write(cli_with_daemon, cwd=first_project)["pid"]
    second_pid = call_write(cli_with_daemon, cwd=second_project)["pid"]
    assert cli_with_daemon("session", "stop", "other", "--pid", second_pid, "--json").parse_json()["stopped"] == 0
    assert cli_with_daemon("session", "stop", "s", "--pid", second_pid, "--json").parse_json()["stopped"] == 1
    assert not is_running(second_pid)
    assert is_running(first_pid)
