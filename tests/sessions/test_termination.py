"""How and when an instance is terminated."""

import shutil
import time

import pytest
from harness import is_running, wait_until
from sessions.helpers import (
    build_agent_env,
    build_note_store_entry,
    call_read,
    call_write,
    create_projects,
    format_batch_line,
    list_running_pids,
    list_sessions,
    read_notes,
)

import mcpc


def test_eof_sigterm_and_sigkill_precede_next_start(cli_with_daemon, server):
    cli_with_daemon.configure(s=build_note_store_entry(server, "--never-exit"))
    pid = call_write(cli_with_daemon)["pid"]
    cli_with_daemon.configure(s=build_note_store_entry(server))
    started_at = time.time()
    call_write(cli_with_daemon)
    [eof] = server.list_received("eof")
    [sigterm] = server.list_received("sigterm")
    assert eof["time"] < sigterm["time"]
    assert sigterm["time"] - started_at >= 2
    assert server.list_received("initializing")[-1]["time"] - started_at >= 5
    assert not is_running(pid)


def test_next_instance_starts_after_previous_saves_on_exit(cli, server):
    store = cli.home / "notes.json"
    for note_count in range(1, 4):
        cli.configure(s=build_note_store_entry(server, "--save-on-exit", f"--revision={note_count}", NOTES_STORE=store))
        assert call_write(cli, f"note:={note_count}")["notes"] == list(range(1, note_count + 1))


@pytest.mark.parametrize("command", [("session", "stop", "s"), ("daemon", "stop"), ("call", "s", "read")], ids=" ".join)
def test_instance_is_killed_before_it_overwrites_external_change(cli_with_daemon, server, command):
    store = cli_with_daemon.home / "notes.json"
    cli_with_daemon.configure(s=build_note_store_entry(server, "--save-on-write", "--save-on-exit", NOTES_STORE=store))
    pid = call_write(cli_with_daemon, "note=own")["pid"]
    store.write_text('["own", "external"]')
    cli_with_daemon(*command)
    wait_until(lambda: not is_running(pid))
    assert read_notes(store) == ["own", "external"]


def test_instance_saves_on_exit_if_changed_file_is_not_its_store(cli_with_daemon, server):
    store = cli_with_daemon.home / "notes.json"
    rules = cli_with_daemon.home / "rules.yaml"
    cli_with_daemon.configure(s=build_note_store_entry(server, "--save-on-exit", rules, NOTES_STORE=store))
    pid = call_write(cli_with_daemon, "note=saved")["pid"]
    rules.write_text("edited")
    state = call_read(cli_with_daemon)
    assert state["pid"] != pid
    assert state["notes"] == ["saved"]


def test_idle_timeout_does_not_interrupt_a_call_or_reject_a_script(cli_with_daemon, server):
    cli_with_daemon.configure(s={**server.entry, "session": {"type": "persistent", "maxIdle": 0.2}}, other=server.entry)
    cli_with_daemon("call", "other", "echo")
    pid = call_write(cli_with_daemon, "sleep:=0.8")["pid"]
    wait_until(lambda: not is_running(pid))
    assert [row["server"] for row in list_sessions(cli_with_daemon)] == ["other"]
    assert "maxIdle" in call_write(cli_with_daemon)["stderr"]


def test_default_idle_timeout_is_10_minutes_or_8_hours_if_stateful(cli_without_daemon, cli_environment, server):
    cli_without_daemon.configure(s=server.entry)
    invocation = mcpc.Invocation(
        [], str(cli_without_daemon.cwd), dict(cli_without_daemon.env), client_io=mcpc.ClientProcessIO()
    )
    pool = mcpc.InstancePool(invocation.env)
    options, _ = mcpc.parse_argv([])
    command_context = mcpc.CommandContext(invocation, options, invocation.client_io, pool, mcpc.AccessPolicy())
    try:
        for tool_name, expected_timeout in (("read", 600), ("echo", 8 * 3600)):
            mcpc.call_tool(command_context, "s", tool_name, lambda tool: {})
            assert command_context.leases.get_instance("s").get_idle_timeout() == expected_timeout
    finally:
        pool.terminate(pool.list_instances(), "the test ended")
        pool.reaper.close()


def test_instance_ends_when_its_entry_or_project_is_removed(cli_with_daemon, server):
    cli_with_daemon.configure(s=server.entry, removed=server.entry)
    first_project, second_project = create_projects(cli_with_daemon)
    kept_state = call_write(cli_with_daemon, cwd=first_project, env=build_agent_env("a"))
    call_write(cli_with_daemon, cwd=second_project, env=build_agent_env("b"))
    cli_with_daemon("session", "start", "removed")
    cli_with_daemon.configure(s=server.entry)
    shutil.rmtree(second_project)
    wait_until(lambda: list_running_pids(server) == [kept_state["pid"]])
    assert call_write(cli_with_daemon, cwd=first_project, env=build_agent_env("a")) == kept_state


def test_invalid_config_file_terminates_no_instance(cli_with_daemon, server):
    cli_with_daemon.configure(s=server.entry)
    first_project, second_project = create_projects(cli_with_daemon)
    kept_state = call_write(cli_with_daemon, cwd=first_project, env=build_agent_env("a"))
    orphan_pid = call_write(cli_with_daemon, cwd=second_project)["pid"]
    cli_with_daemon.config.write_text('{"mcpServers": {')
    shutil.rmtree(second_project)
    wait_until(lambda: not is_running(orphan_pid))  # shows that the daemon has checked every instance
    cli_with_daemon.configure(s=server.entry)
    assert call_write(cli_with_daemon, cwd=first_project, env=build_agent_env("a")) == kept_state


def test_per_key_limit_evicts_by_state_and_protection(cli_with_daemon, server):
    cli_with_daemon.configure(s=server.entry)
    protected_pid = call_write(cli_with_daemon, env=build_agent_env("a", REGION="0"))["pid"]
    stateful_pids = [call_write(cli_with_daemon, env={"REGION": region})["pid"] for region in "12"]
    call_read(cli_with_daemon, env=build_agent_env("b", REGION="3"))
    for region in "45":
        stateful_pids.append(call_write(cli_with_daemon, env={"REGION": region})["pid"])
        assert [row["pid"] for row in list_sessions(cli_with_daemon)] == [protected_pid, *stateful_pids[-3:]]
    wait_until(lambda: list_running_pids(server) == [protected_pid, *stateful_pids[-3:]])


def test_global_limit_evicts_lru_instance_without_state(cli_with_daemon, server):
    names = [f"s{index}" for index in range(31)]
    cli_with_daemon.configure(**dict.fromkeys(["s", *names, "last"], server.entry))
    call_write(cli_with_daemon)
    cli_with_daemon("batch", input="".join(format_batch_line(name, "read") for name in names[:2]))
    evicted_pid = server.list_pids()[-1]
    cli_with_daemon("batch", "--parallel", 4, input="".join(format_batch_line(name, "read") for name in names[2:]))
    assert len(list_sessions(cli_with_daemon)) == 32
    cli_with_daemon("call", "s0", "read")
    cli_with_daemon("call", "last", "read")
    assert {row["server"] for row in list_sessions(cli_with_daemon)} == {"s", *names, "last"} - {"s1"}
    wait_until(lambda: not is_running(evicted_pid))
