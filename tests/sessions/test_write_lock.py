"""Writes to a local server run one at a time."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import build_timers_env, wait_until
from servers.elicitation_setup import parse_call_id
from sessions.helpers import (
    WRITE,
    BlockedCall,
    assert_one_warning,
    build_agent_env,
    build_note_store_entry,
    call_read,
    call_write,
    configure_store,
    create_projects,
    expect_rejection,
    extend_args,
    format_batch_line,
    read_notes,
)

import mcpc


def detach_write(cli, server, *arguments):
    """Return the id of a detached write, and the file whose creation lets the server respond to it."""
    release_file = server.directory / "release"
    detached_id = parse_call_id(cli(*WRITE, f"until={release_file}", *arguments, "--detach"))
    wait_until(server.list_calls)
    return detached_id, release_file


def expect_lock_rejection(cli, server, *arguments, **options):
    """Assert that a write is not sent because another holds the write lock. Return the `CommandResult`."""
    rejection = expect_rejection(cli, server, *arguments, kind="server_busy", **options)
    assert "write lock" in rejection.message
    return rejection


def test_write_waits_for_lock_with_warning_and_read_does_not(cli, server):
    store = configure_store(cli, server)
    blocked_call = BlockedCall(cli, server, "note:=1")
    waiting_process = cli.start(*WRITE, "note:=2", env=build_timers_env(busy=0.2))
    assert call_read(cli)["notes"] == []
    assert_one_warning(waiting_process.stderr.readline().decode(), "'s'", "write")
    hint = waiting_process.stderr.readline().decode()
    assert hint.startswith("hint: ")
    assert "--no-lock" in hint
    assert "session.parallelWrites" in hint
    assert [call["name"] for call in server.list_calls()] == ["echo", "read"]
    blocked_call.finish()
    assert waiting_process.wait(60) == 0
    assert read_notes(store) == [1, 2]


def test_lock_covers_all_instances_of_one_entry_only(cli_with_daemon, server):
    cli_with_daemon.configure(s=server.entry, other=extend_args(server, "other"))
    _, other_project = create_projects(cli_with_daemon)
    callers = [([], cli_with_daemon.cwd), ([], other_project), (["--session", "named"], cli_with_daemon.cwd)]
    for flags, directory in callers:
        call_read(cli_with_daemon, *flags, cwd=directory)
    blocked_call = BlockedCall(cli_with_daemon, server)
    for flags, directory in callers:
        expect_lock_rejection(cli_with_daemon, server, *flags, "-t", 0.3, cwd=directory)
    cli_with_daemon("call", "other", "echo")
    blocked_call.finish()


def test_agent_waits_for_the_lock_until_the_wait_timer_expires(cli_with_daemon, server):
    cli_with_daemon.configure(s=server.entry)
    blocked_call = BlockedCall(cli_with_daemon, server, "note:=1")
    expect_lock_rejection(cli_with_daemon, server, "note:=2", env=build_agent_env("a", **build_timers_env(wait=1)))
    assert blocked_call.finish()["notes"] == [1]


@pytest.mark.parametrize(
    "entry_keys, flags",
    [({}, ["--no-lock"]), ({"session": {"parallelWrites": True}}, []), ({"readTools": ["echo"]}, [])],
    ids=str,
)
def test_calls_overlap_if_lock_is_disabled(cli_with_daemon, server, entry_keys, flags):
    cli_with_daemon.configure(s={**server.entry, **entry_keys})
    blocked_call = BlockedCall(cli_with_daemon, server, "note:=1")
    call_write(cli_with_daemon, "note:=2", *flags)
    assert blocked_call.finish()["notes"] == [2, 1]


def test_lock_of_a_browser_is_per_instance(cli_with_daemon, server):
    cli_with_daemon.configure(s=extend_args(server, "@playwright/mcp"))
    blocked_call = BlockedCall(cli_with_daemon, server)
    call_write(cli_with_daemon, "--session", "named")
    expect_lock_rejection(cli_with_daemon, server, "-t", 0.3)
    blocked_call.finish()


def test_detached_write_rejects_other_writes_immediately(cli_with_daemon, server):
    configure_store(cli_with_daemon, server)
    detached_id, release_file = detach_write(cli_with_daemon, server, "note:=1")
    for flags in ([], ["--no-daemon"]):
        hint = expect_lock_rejection(cli_with_daemon, server, "note:=2", *flags).hint
        assert f"mcpc wait {detached_id}" in hint
        assert f"mcpc cancel {detached_id}" in hint
    call_read(cli_with_daemon)
    release_file.touch()
    cli_with_daemon("wait", detached_id)
    assert call_write(cli_with_daemon, "note:=2")["notes"] == [1, 2]


def test_cancelled_write_holds_lock_during_grace_period(cli_with_daemon, server):
    cli_with_daemon.set_timers(grace=600)
    configure_store(cli_with_daemon, server)
    detached_id, release_file = detach_write(cli_with_daemon, server, "note:=1")
    cli_with_daemon("cancel", detached_id)
    expect_lock_rejection(cli_with_daemon, server, "note:=2", "-t", 0.3)
    release_file.touch()
    assert call_write(cli_with_daemon, "note:=2", "--no-daemon")["notes"] == [1, 2]


def test_interrupted_write_releases_lock_after_2_seconds(cli_with_daemon, server):
    configure_store(cli_with_daemon, server)
    interrupted_process = cli_with_daemon.start(*WRITE, "sleep:=600")
    wait_until(server.list_calls)
    interrupted_at = time.monotonic()
    interrupted_process.kill()
    assert call_write(cli_with_daemon, "note:=2")["notes"] == [2]
    assert time.monotonic() - interrupted_at >= 2


def test_killed_command_without_daemon_releases_the_lock(cli_without_daemon, server):
    configure_store(cli_without_daemon, server)
    killed_process = cli_without_daemon.start(*WRITE, "sleep:=600")
    wait_until(server.list_calls)
    killed_process.kill()
    assert call_write(cli_without_daemon, "note:=2")["notes"] == [2]


def test_write_releases_the_lock_during_an_elicitation(cli_with_daemon, server):
    store = cli_with_daemon.home / "notes.json"
    cli_with_daemon.configure(s=build_note_store_entry(server, "--save-on-write", NOTES_STORE=store))
    eliciting_id = parse_call_id(cli_with_daemon(*WRITE, "note:=1", "elicit:=true", exit_code=6))
    call_write(cli_with_daemon, "note:=2")
    cli_with_daemon("answer", eliciting_id, "name=Ada")
    assert read_notes(store) == [2, 1]
    assert call_read(cli_with_daemon)["stderr"] == ""
    assert len(server.list_pids()) == 1


def test_accepting_elicitation_after_file_change_cancels_write(cli_with_daemon, server):
    store = cli_with_daemon.home / "notes.json"
    cli_with_daemon.configure(s=build_note_store_entry(server, "--save-on-write", NOTES_STORE=store))
    eliciting_id = parse_call_id(cli_with_daemon(*WRITE, "note:=1", "elicit:=true", exit_code=6))
    call_write(cli_with_daemon, "note:=2", "--no-daemon")
    assert "notes.json" in cli_with_daemon("answer", eliciting_id, "name=Ada", exit_code=5, kind="cancelled").message
    assert call_write(cli_with_daemon, "note:=3")["notes"] == [2, 3]
    assert read_notes(store) == [2, 3]


def test_parallel_batch_serializes_its_writes(cli, server):
    store = configure_store(cli, server)
    batch_lines = [format_batch_line(note=0, sleep=0.3), *(format_batch_line(note=index) for index in range(1, 40))]
    cli("batch", "--parallel", 8, input="".join(batch_lines), env=build_timers_env(busy=0.2))
    assert read_notes(store) == [call["arguments"]["note"] for call in server.list_calls()]
    assert sorted(read_notes(store)) == list(range(40))
    assert len(server.list_pids()) == 1


def test_instance_started_during_other_write_reloads_store(cli_without_daemon, server):
    store = configure_store(cli_without_daemon, server)
    call_write(cli_without_daemon, "note:=0")
    blocked_call = BlockedCall(cli_without_daemon, server, "note:=1")
    waiting_process = cli_without_daemon.start(*WRITE, "note:=2")
    wait_until(lambda: len(server.list_received("tools/list")) == 3)
    blocked_call.finish()
    assert waiting_process.wait(60) == 0
    assert read_notes(store) == [0, 1, 2]


def test_library_write_blocks_other_threads_and_commands(cli_without_daemon, cli_environment, server):
    store = configure_store(cli_without_daemon, server)
    release_file = server.directory / "release"
    with ThreadPoolExecutor(2) as executor, mcpc.Client("s") as client:
        first_future = executor.submit(client.call_tool, "echo", {"note": 1, "until": str(release_file)})
        wait_until(server.list_calls)
        second_future = executor.submit(client.call_tool, "echo", {"note": 2})
        wait_until(lambda: "write lock" in cli_without_daemon(*WRITE, "note:=3", "-t", 1, exit_code=3).stderr)
        assert len(server.list_calls()) == 1
        release_file.touch()
        first_future.result(60)
        second_future.result(60)
    assert read_notes(store) == [1, 2]


def test_library_parallel_writes_disables_lock(cli_without_daemon, cli_environment, server):
    store = configure_store(cli_without_daemon, server)
    release_file = server.directory / "release"
    with ThreadPoolExecutor(1) as executor, mcpc.Client("s", parallel_writes=True, timeout=30) as client:
        first_future = executor.submit(client.call_tool, "echo", {"note": 1, "until": str(release_file)})
        wait_until(server.list_calls)
        client.call_tool("echo", {"note": 2})
        release_file.touch()
        first_future.result(60)
    assert read_notes(store) == [2, 1]
