"""File changes that restart a server, so that a stale instance overwrites no write."""

import contextlib
import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import wait_until
from sessions.helpers import (
    assert_one_warning,
    build_agent_env,
    build_note_store_entry,
    call_read,
    call_write,
    configure_store,
    create_projects,
    create_repository,
    expect_rejection,
    extend_args,
    extend_env,
    list_running_pids,
    read_notes,
    write_server_script,
)

import mcpc


def is_restarted_by(cli, apply_change):
    """Return whether calling `apply_change` between two reads restarts the server."""
    pid = call_read(cli)["pid"]
    apply_change()
    return call_read(cli)["pid"] != pid


def is_restarted_by_edit(cli, path):
    def append_line():
        with path.open("a") as file:
            file.write("# edited\n")

    return is_restarted_by(cli, append_line)


@pytest.mark.parametrize("value", ["/data/notes", "./notes", "../notes", ".", "notes.json", "data/notes.db", ".env"])
def test_entry_value_is_detected_as_path(value):
    assert mcpc.is_named_path(value)


@pytest.mark.parametrize("value", ["docs", "data/notes", "test", "1.5", "127.0.0.1", "https://example.com/a.json"])
def test_entry_value_is_not_detected_as_path(value):
    assert not mcpc.is_named_path(value)


def test_external_edit_restarts_server_only_for_watched_file(cli_with_daemon, server):
    expected_restarts = {
        "rules.yaml": True,
        "./journal": True,
        "state.db": True,  # it has no database header
        "calls.log": False,
        "server.pid": False,
        "./state.db-wal": False,
        "notes": False,
    }
    for name in expected_restarts:
        (cli_with_daemon.cwd / name).touch()
    cli_with_daemon.configure(s=extend_args(server, *expected_restarts))
    assert {
        name: is_restarted_by_edit(cli_with_daemon, cli_with_daemon.cwd / name) for name in expected_restarts
    } == expected_restarts


def test_creating_replacing_or_deleting_named_file_restarts_server(cli_with_daemon, server):
    def replace_with_same_size_and_time():
        shutil.copy2(path, cli_with_daemon.home / "replacement")
        os.replace(cli_with_daemon.home / "replacement", path)

    path = cli_with_daemon.home / "rules.yaml"
    cli_with_daemon.configure(s=extend_env(server, RULES=path))
    assert is_restarted_by(cli_with_daemon, path.touch)
    assert is_restarted_by(cli_with_daemon, replace_with_same_size_and_time)
    assert is_restarted_by(cli_with_daemon, path.unlink)


def test_script_edit_is_reported_once_to_each_stateful_agent(cli_with_daemon, server):
    script = write_server_script(cli_with_daemon.cwd / "server.py")
    cli_with_daemon.configure(s={**server.entry, "args": ["-IS", script, "legacy"]})
    for name in "ab":
        call_write(cli_with_daemon, env=build_agent_env(name))
    write_server_script(script, "edited")
    reports = [call_write(cli_with_daemon, env=build_agent_env(name))["stderr"] for name in "abcab"]
    assert_one_warning(reports[0], "server.py", "session.watch")
    assert reports[1:] == [reports[0], "", "", ""]
    assert list_running_pids(server) == server.list_pids()[1:]
    assert len(server.list_pids()) == 2


def test_sources_are_files_with_same_extension_as_script(cli_with_daemon, server):
    script = write_server_script(cli_with_daemon.cwd / "app" / "server.py")
    expected_restarts = {
        "app/parts/tools.py": True,
        "app/README.md": False,
        "app/.venv/lib.py": False,
        "outside.py": False,
    }
    for name in expected_restarts:
        (cli_with_daemon.cwd / name).parent.mkdir(exist_ok=True)
        (cli_with_daemon.cwd / name).touch()
    cli_with_daemon.configure(s={**server.entry, "args": ["-IS", script, "legacy"]})
    assert {
        name: is_restarted_by_edit(cli_with_daemon, cli_with_daemon.cwd / name) for name in expected_restarts
    } == expected_restarts


def test_named_directory_is_watched_non_recursively(cli_with_daemon, server):
    directory = cli_with_daemon.home / "data"
    (directory / "nested").mkdir(parents=True)
    (directory / "existing").touch()
    cli_with_daemon.configure(s=extend_args(server, directory))
    expected_restarts = {"existing": True, "created": True, "nested/file": False, "server.log": False}
    assert {
        name: is_restarted_by_edit(cli_with_daemon, directory / name) for name in expected_restarts
    } == expected_restarts


def test_project_home_and_tmpdir_are_watched_only_by_inode(cli_with_daemon, server):
    project = create_repository(cli_with_daemon.cwd / "project")
    directories = [project, cli_with_daemon.cwd, cli_with_daemon.home, cli_with_daemon.tmp]
    cli_with_daemon.cwd = project
    cli_with_daemon.configure(s=extend_args(server, *directories))
    assert not is_restarted_by(cli_with_daemon, lambda: [(directory / "file.txt").touch() for directory in directories])


def test_browser_directory_is_watched_only_by_inode(cli_with_daemon, server):
    (profile := cli_with_daemon.home / "profile").mkdir()
    cli_with_daemon.configure(s=extend_args(server, "@playwright/mcp", f"--user-data-dir={profile}"))
    assert not is_restarted_by_edit(cli_with_daemon, profile / "Cookies")
    profile.rename(cli_with_daemon.home / "old-profile")
    profile.mkdir()
    assert str(profile) in expect_rejection(cli_with_daemon, server, kind="session_changed").message


def test_replaced_project_directory_restarts_the_server(cli_with_daemon, server):
    cli_with_daemon.configure(s=server.entry)
    call_write(cli_with_daemon, "note=lost", cwd=create_repository(cli_with_daemon.cwd), env=build_agent_env("a"))
    cli_with_daemon.cwd.rename(cli_with_daemon.home / "old-project")
    state = call_write(cli_with_daemon, cwd=create_repository(cli_with_daemon.cwd), env=build_agent_env("a"))
    assert state["notes"] == []
    assert str(cli_with_daemon.cwd) in state["stderr"]


def test_sqlite_database_is_watched_only_by_inode(cli_with_daemon, server):
    def create_table(path, name):
        with contextlib.closing(sqlite3.connect(path)) as connection:
            connection.execute(f"CREATE TABLE {name} (value)")

    database = cli_with_daemon.home / "notes.data"
    backup = cli_with_daemon.home / "backup"
    for path in (database, backup):
        create_table(path, "first")
    cli_with_daemon.configure(s=extend_args(server, database))
    assert not is_restarted_by(cli_with_daemon, lambda: create_table(database, "second"))
    assert is_restarted_by(cli_with_daemon, lambda: os.replace(backup, database))


@pytest.mark.parametrize("key", ["envFile", "env"])
def test_env_file_and_file_reference_are_watched_by_content(cli_with_daemon, server, key):
    path = cli_with_daemon.cwd / "settings"
    path.write_text("REGION=north\n")
    entries = {"envFile": {**server.entry, "envFile": path}, "env": extend_env(server, SETTINGS=f"${{file:{path}}}")}
    cli_with_daemon.configure(s=entries[key])
    assert not is_restarted_by(cli_with_daemon, lambda: path.write_text("REGION=north\n"))
    assert is_restarted_by(cli_with_daemon, lambda: path.write_text("REGION=south\n"))


def test_session_watch_replaces_the_named_paths_and_the_sources(cli_with_daemon, server):
    script = write_server_script(cli_with_daemon.cwd / "server.py")
    (cli_with_daemon.cwd / "rules" / "nested").mkdir(parents=True)
    expected_restarts = {"named.json": False, "helper.py": False, "server.py": False, "rules/nested/new.yaml": True}
    (cli_with_daemon.cwd / "helper.py").touch()
    entry = {**server.entry, "args": ["-IS", script, "legacy", "./named.json"]}
    cli_with_daemon.configure(s=entry)
    assert not is_restarted_by(
        cli_with_daemon, lambda: cli_with_daemon.configure(s={**entry, "session": {"watch": ["rules/**/*.yaml"]}})
    )
    assert {
        name: is_restarted_by_edit(cli_with_daemon, cli_with_daemon.cwd / name) for name in expected_restarts
    } == expected_restarts
    cli_with_daemon.configure(s={**entry, "session": {"watch": []}})
    assert not any(is_restarted_by_edit(cli_with_daemon, cli_with_daemon.cwd / name) for name in expected_restarts)


@pytest.mark.parametrize("name, store_exists", [("notes.json", True), ("notes.json", False), ("notes", False)])
def test_server_is_not_restarted_for_its_own_write(cli_with_daemon, server, name, store_exists):
    store = configure_store(cli_with_daemon, server, name)
    if store_exists:
        store.write_text("[]")
    assert [call_write(cli_with_daemon, f"note:={index}")["stderr"] for index in range(3)] == [""] * 3
    assert len(server.list_pids()) == 1


@pytest.mark.parametrize("store_exists, is_persistent", [(False, False), (True, False), (True, True)])
def test_server_that_rewrites_its_store_at_startup_keeps_running(cli_with_daemon, server, store_exists, is_persistent):
    store = cli_with_daemon.home / "notes.json"
    if store_exists:
        store.write_text("[ ]")
    entry = build_note_store_entry(server, "--save-on-start", "--save-on-write", NOTES_STORE=store)
    cli_with_daemon.configure(s={**entry, "session": {"type": "persistent" if is_persistent else "hybrid"}})
    first_state = call_read(cli_with_daemon, env=build_agent_env("a"))
    assert "lost" not in first_state["stderr"]
    assert call_read(cli_with_daemon, env=build_agent_env("a")) == {**first_state, "stderr": ""}
    assert call_write(cli_with_daemon, "note=new", env=build_agent_env("a")) == {
        "pid": first_state["pid"],
        "notes": ["new"],
        "stderr": "",
    }
    assert len(server.list_pids()) <= 1 + store_exists


@pytest.mark.parametrize("session", [{}, {"watch": []}], ids=str)
def test_store_write_after_response_restarts_server_unless_watch_is_empty(cli_with_daemon, server, session):
    store = cli_with_daemon.home / "notes.json"
    release_file = server.directory / "release"
    cli_with_daemon.configure(
        s={**build_note_store_entry(server, "--save-after-response", NOTES_STORE=store), "session": session}
    )
    call_write(cli_with_daemon, "note=saved", f"until={release_file}")
    release_file.touch()
    wait_until(lambda: server.list_received("saved"))
    state = call_read(cli_with_daemon)
    assert state["notes"] == ["saved"]
    assert ("session.watch" in state["stderr"]) == (not session)
    assert len(server.list_pids()) == (1 if session else 2)


def test_parallel_callers_in_one_project_lose_no_write(cli_with_daemon, server):
    def write_note(index):
        call_write(
            cli_with_daemon,
            f"note:={index}",
            env=build_agent_env(str(index % 4)),
            cwd=root / "sub" if index % 2 else root,
        )

    store = configure_store(cli_with_daemon, server)
    root = create_repository(cli_with_daemon.cwd)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(write_note, range(12)))
    assert sorted(read_notes(store)) == list(range(12))
    assert len(server.list_pids()) == 1


def test_parallel_callers_with_separate_instances_lose_no_write(cli_with_daemon, server):
    def write_note(index):
        call_write(cli_with_daemon, f"note:={index}", *["--no-daemon"] * (index % 3 == 2), cwd=projects[index % 2])

    store = configure_store(cli_with_daemon, server)
    projects = create_projects(cli_with_daemon)
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(write_note, range(9)))
    assert sorted(read_notes(store)) == list(range(9))


def test_other_instance_causes_restart_only_if_it_writes_store(cli_with_daemon, server):
    configure_store(cli_with_daemon, server)
    call_write(cli_with_daemon, "note:=1", env=build_agent_env("a"))
    call_write(cli_with_daemon, "note:=2", env=build_agent_env("b", AWS_PROFILE="other"))
    call_write(cli_with_daemon, "note:=3", "--no-daemon")
    state = call_read(cli_with_daemon, env=build_agent_env("a"))
    assert state["notes"] == [1, 2, 3]
    assert "notes.json" in state["stderr"]
    call_write(cli_with_daemon, "--no-daemon")
    assert call_read(cli_with_daemon, env=build_agent_env("a")) == {**state, "stderr": ""}


def test_stale_persistent_instance_cannot_overwrite_newer_write(cli_with_daemon, server):
    store = configure_store(cli_with_daemon, server, persistent=True)
    call_write(cli_with_daemon, "note:=1")
    call_write(cli_with_daemon, "note:=2", "--no-daemon")
    assert "mcpc session restart s" in expect_rejection(cli_with_daemon, server, "note:=3", kind="session_changed").hint
    assert read_notes(store) == [1, 2]
    cli_with_daemon("session", "restart", "s")
    assert call_write(cli_with_daemon, "note:=3")["notes"] == [1, 2, 3]


def test_link_to_a_store_is_watched_by_its_target(cli_with_daemon, server):
    cli_with_daemon.configure(s=extend_env(server, RECORDER_STORE="./notes.json"))
    (cli_with_daemon.tmp / "notes.json").symlink_to(cli_with_daemon.cwd / "notes.json")
    for index, directory in enumerate([cli_with_daemon.tmp, cli_with_daemon.cwd, cli_with_daemon.tmp]):
        call_write(cli_with_daemon, f"note:={index}", cwd=directory)
    assert read_notes(cli_with_daemon.cwd / "notes.json") == [0, 1, 2]


def test_projects_keep_instances_while_no_shared_file_changes(cli_with_daemon, server):
    (cli_with_daemon.home / "rules.yaml").touch()
    entry = extend_env(server, RECORDER_STORE="./notes.json")
    cli_with_daemon.configure(s={**entry, "args": [*entry["args"], "~/calls.log", "~/rules.yaml"]})
    for project in create_projects(cli_with_daemon) * 2:
        assert call_write(cli_with_daemon, "note=own", cwd=project)["stderr"] == ""
    assert len(server.list_pids()) == 2
    assert list_running_pids(server) == server.list_pids()


def test_deleting_the_cache_restarts_nothing(cli_with_daemon, server):
    configure_store(cli_with_daemon, server)
    pid = call_write(cli_with_daemon, "note:=1")["pid"]
    shutil.rmtree(cli_with_daemon.home / ".cache")
    assert [call_write(cli_with_daemon, f"note:={index}")["pid"] for index in (2, 3)] == [pid, pid]


def test_library_restarts_a_stale_server_with_a_warning(cli_without_daemon, cli_environment, server):
    store = configure_store(cli_without_daemon, server)
    with mcpc.Client("s") as client:
        client.call_tool("echo", {"note": 1})
        call_write(cli_without_daemon, "note:=2")
        with pytest.warns(RuntimeWarning, match="notes.json"):
            client.call_tool("echo", {"note": 3})
    assert read_notes(store) == [1, 2, 3]


def test_library_with_empty_watch_keeps_its_server(cli_without_daemon, cli_environment, server):
    store = configure_store(cli_without_daemon, server)
    with mcpc.Client("s", watch=[]) as client:
        client.call_tool("read", {})
        store.write_text("[0]")
        client.call_tool("read", {})
    assert len(server.list_pids()) == 1
