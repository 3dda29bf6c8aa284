"""Real servers with state and file locks, called from several directories, environments and agents."""

import json
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import is_running
from interop.real_servers import (
    NODE,
    NODE_BIN,
    build_claude_env,
    build_duckdb_entry,
    build_entity_json,
    build_memory_entry,
    build_node_entry,
    parse_hint_arguments,
    read_entity_numbers,
)
from sessions.helpers import build_agent_env, create_repository, list_sessions
from terminal import Terminal

COUNT_TABLES_SQL = "select count(*) from duckdb_tables()"


def run_query(cli, sql, **options):
    return cli("--restricted", "call", "db", "execute_query", f"sql={sql}", timeout=180, **options)


def fetch_rows(cli, sql, **options):
    """Return the rows of `sql`, and assert that stderr is empty."""
    result = run_query(cli, sql, **options)
    assert result.stderr == ""
    return result.parse_json()["rows"]


def assert_warns_about_database(result, keyword):
    assert re.search(rf"(?m)^warning: (?=.*'db').*{keyword}", result.stderr), result


def build_batch_input(server, tool, argument_objects):
    calls = ({"server": server, "tool": tool, "arguments": arguments} for arguments in argument_objects)
    return "\n".join(map(json.dumps, calls))


def list_session_pids(cli):
    return [session["pid"] for session in list_sessions(cli)]


def create_worktrees(cli):
    """Make `cli.cwd` a Git repository with a subdirectory `sub`, and return the path of a second worktree."""
    worktree = cli.home / "worktree"
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["commit", "--allow-empty", "-m", "initial"], ["worktree", "add", worktree]):
        subprocess.run([*git, *arguments], cwd=cli.cwd, env=cli.env, check=True, capture_output=True)
    (cli.cwd / "sub").mkdir()
    return worktree


@pytest.mark.parametrize("database_path", [":memory:", "~/data.duckdb"])
def test_new_directories_and_session_ids_share_one_duckdb_instance(cli_with_daemon, database_path):
    cli_with_daemon.configure(db=build_duckdb_entry(database_path))
    run_query(cli_with_daemon, "create table t (n int)", cwd=create_repository(cli_with_daemon.cwd) / "sub")
    [pid] = list_session_pids(cli_with_daemon)
    for index in range(100):
        directory = cli_with_daemon.cwd / f"directory{index}"
        directory.mkdir()
        ids = dict.fromkeys(("CODEX_THREAD_ID", "CLAUDE_CODE_SESSION_ID", "CURSOR_TRACE_ID", "TERM_SESSION_ID"), index)
        sql = f"insert into t values ({index}); select count(*) from t"
        assert fetch_rows(cli_with_daemon, sql, cwd=directory, env={**ids, "TMPDIR": directory}) == [[index + 1]]
    assert list_session_pids(cli_with_daemon) == [pid]


def test_terminal_with_other_variables_does_not_reset_agents_database(cli_with_daemon):
    cli_with_daemon.configure(db=build_duckdb_entry(":memory:"))
    run_query(cli_with_daemon, "create table t as select 7", env=build_agent_env("a"))
    arguments = ["call", "db", "execute_query", "sql=create table t as select 8"]
    assert Terminal(cli_with_daemon, *arguments, env={"AWS_PROFILE": "me"}).finish(180) == 0
    assert fetch_rows(cli_with_daemon, "from t", env=build_agent_env("a")) == [[7]]


def test_duckdb_state_survives_variable_changes_and_second_worktree(cli_with_daemon):
    cli_with_daemon.configure(db=build_duckdb_entry(":memory:"))
    worktree = create_worktrees(cli_with_daemon)
    cli_with_daemon.env.update(build_claude_env("a"))
    fetch_rows(cli_with_daemon, "create table t as select 1")

    venv = cli_with_daemon.cwd / ".venv"
    cli_with_daemon.env.update(
        VIRTUAL_ENV=str(venv), VIRTUAL_ENV_PROMPT="(.venv) ", PATH=f"{venv / 'bin'}:{cli_with_daemon.env['PATH']}"
    )
    fetch_rows(cli_with_daemon, "insert into t values (2)", cwd=cli_with_daemon.cwd / "sub")

    changed_env = {"FOO": "1"}
    rejection = run_query(cli_with_daemon, "drop table t", env=changed_env, exit_code=3, kind="session_changed")
    assert "FOO" in rejection.message
    batch_input = build_batch_input("db", "execute_query", [{"sql": "drop table t"}] * 2)
    batch_result = cli_with_daemon("--restricted", "batch", "--text", input=batch_input, env=changed_env, exit_code=1)
    assert "1 failed (3)" in batch_result.stdout
    assert "2 failed (3)" in batch_result.stdout
    prompt_input = 'execute_query sql="drop table t"\n'
    assert "FOO" in cli_with_daemon("connect", "db", input=prompt_input, env=changed_env, exit_code=3).stderr
    cli_with_daemon(*parse_hint_arguments(rejection.hint, "start"), env=changed_env)
    assert fetch_rows(cli_with_daemon, "from t", env=changed_env) == [[1], [2]]

    worktree_result = run_query(cli_with_daemon, COUNT_TABLES_SQL, cwd=worktree)
    assert worktree_result.parse_json()["rows"] == [[0]]
    assert_warns_about_database(worktree_result, "separate instance")
    assert fetch_rows(cli_with_daemon, COUNT_TABLES_SQL, cwd=worktree) == [[0]]
    assert run_query(cli_with_daemon, "from t").parse_json()["rows"] == [[1], [2]]


def test_session_restart_does_not_select_other_agents_duckdb_instance(cli_with_daemon):
    cli_with_daemon.configure(db=build_duckdb_entry(":memory:"))
    other_env = build_claude_env("b", FOO="1")
    changed_env = build_claude_env("a", FOO="2")
    run_query(cli_with_daemon, "create table t as select 7", env=build_claude_env("a"))
    other_result = run_query(cli_with_daemon, "create table t as select 8", env=other_env)
    assert_warns_about_database(other_result, "separate instance")
    cli_with_daemon("--restricted", "session", "start", "db", env=build_claude_env("a"))
    rejection = run_query(cli_with_daemon, "from t", env=changed_env, exit_code=3, kind="session_changed")
    cli_with_daemon(*parse_hint_arguments(rejection.hint, "restart"), env=changed_env)
    assert run_query(cli_with_daemon, COUNT_TABLES_SQL, env=changed_env).parse_json()["rows"] == [[0]]
    assert fetch_rows(cli_with_daemon, "from t", env=other_env) == [[8]]


def test_unprotected_duckdb_instance_is_terminated_to_release_its_file(cli_with_daemon):
    cli_with_daemon.configure(db=build_duckdb_entry("~/data.duckdb"))
    run_query(cli_with_daemon, "create table t as select 1", cwd=create_repository(cli_with_daemon.cwd))
    [pid] = list_session_pids(cli_with_daemon)
    run_query(cli_with_daemon, "insert into t values (2)", cwd=create_repository(cli_with_daemon.home / "other"))
    assert not is_running(pid)
    result = run_query(cli_with_daemon, "from t")
    assert result.parse_json()["rows"] == [[1], [2]]
    assert_warns_about_database(result, "DuckDB file")
    result = run_query(cli_with_daemon, "select count(*) from t", env={"AWS_PROFILE": "other"})
    assert result.parse_json()["rows"] == [[2]]
    assert_warns_about_database(result, "AWS_PROFILE")
    assert len(list_sessions(cli_with_daemon)) == 1


def test_protected_duckdb_instance_keeps_its_file_until_session_stop(cli_with_daemon):
    cli_with_daemon.configure(db=build_duckdb_entry("~/data.duckdb"))
    worktree = create_worktrees(cli_with_daemon)
    cli_with_daemon.env.update(build_claude_env("a"))
    run_query(cli_with_daemon, "create table t as select 1")
    [pid] = list_session_pids(cli_with_daemon)
    conflict = run_query(cli_with_daemon, "insert into t values (2)", cwd=worktree, exit_code=None)
    assert conflict.exit_code != 0
    assert is_running(pid)
    cli_with_daemon(*parse_hint_arguments(conflict.stderr, "stop"), cwd=worktree)
    result = run_query(cli_with_daemon, "insert into t values (3); from t", cwd=worktree)
    assert result.parse_json()["rows"] == [[1], [3]]


def test_four_parallel_agents_lose_no_write_to_duckdb(cli_with_daemon):
    def insert_row(row_number):
        env = build_agent_env(str(row_number % 4))
        return run_query(cli_with_daemon, f"insert into t values ({row_number})", cwd=subdirectory, env=env).stderr

    cli_with_daemon.configure(db=build_duckdb_entry("~/data.duckdb"))
    subdirectory = create_repository(cli_with_daemon.cwd) / "sub"
    run_query(cli_with_daemon, "create table t (n int)")
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(insert_row, range(40))) == [""] * 40
    assert fetch_rows(cli_with_daemon, "from t order by n") == [[number] for number in range(40)]


@pytest.mark.parametrize("store_name", ["memory.json", "memory.jsonl"])
def test_server_memory_keeps_its_process_and_every_write(cli_with_daemon, store_name):
    def create_entity(entity_number, directory):
        arguments = ["memory", "create_entities", build_entity_json(entity_number)]
        return cli_with_daemon(*arguments, cwd=directory, env=build_agent_env(str(entity_number % 4))).stderr

    cli_with_daemon.configure(memory=build_memory_entry(cli_with_daemon.home / store_name))
    projects = [create_repository(cli_with_daemon.cwd), create_repository(cli_with_daemon.home / "other")]
    create_entity(0, projects[0])
    [pid] = list_session_pids(cli_with_daemon)
    with ThreadPoolExecutor(4) as executor:  # the server itself loses concurrent writes
        assert list(executor.map(create_entity, range(1, 41), [projects[0] / "sub"] * 40)) == [""] * 40
    assert list_session_pids(cli_with_daemon) == [pid]
    for entity_number in range(41, 45):
        assert create_entity(entity_number, projects[entity_number % 2]) == ""
    assert sorted(session["project"] for session in list_sessions(cli_with_daemon)) == sorted(map(str, projects))
    assert read_entity_numbers(cli_with_daemon) == list(range(45))


def test_default_memory_store_loses_no_write_across_worktrees(cli_with_daemon):
    def create_entity(entity_number):
        arguments = ["--restricted", "call", "memory", "create_entities", build_entity_json(entity_number)]
        env = build_claude_env("a", FOO=entity_number % 3)
        return cli_with_daemon(*arguments, cwd=directories[entity_number % 2], env=env).stderr

    # The default store is in the package's directory, so the test runs a copy of the package.
    script = (NODE_BIN / "mcp-server-memory").resolve()
    package = shutil.copytree(script.parent.parent, cli_with_daemon.home / "server-memory")
    (cli_with_daemon.home / "node_modules").symlink_to(NODE_BIN.parent)
    launcher = cli_with_daemon.home / "bin" / "mcp-server-memory"
    launcher.parent.mkdir()
    launcher.symlink_to(package / "dist" / script.name)
    cli_with_daemon.configure(memory={"command": NODE, "args": [launcher]})
    directories = [cli_with_daemon.cwd / "sub", create_worktrees(cli_with_daemon)]
    assert create_entity(0) == ""
    with (package / "dist" / "memory.jsonl").open("a") as store:  # an external edit, which must be kept too
        store.write("\n" + json.dumps({"type": "entity", "name": "1", "entityType": "number", "observations": []}))
    with ThreadPoolExecutor(20) as executor:
        list(executor.map(create_entity, range(2, 22)))
    assert read_entity_numbers(cli_with_daemon) == list(range(22))


def test_server_memory_loses_no_write_to_preexisting_json_file(cli):
    (cli.home / "memory.json").touch()
    cli.configure(memory=build_memory_entry("~/memory.json"))
    argument_objects = [json.loads(build_entity_json(number)) for number in range(20)]
    cli("batch", "--parallel", 8, input=build_batch_input("memory", "create_entities", argument_objects))
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda number: cli("memory", "create_entities", build_entity_json(number)), range(20, 24)))
    assert read_entity_numbers(cli) == list(range(24))


def test_filesystem_write_to_relative_path_is_rejected_in_subdirectory(cli_with_daemon):
    cli_with_daemon.configure(files=build_node_entry("mcp-server-filesystem", cli_with_daemon.cwd))
    subdirectory = create_repository(cli_with_daemon.cwd) / "sub"
    (cli_with_daemon.cwd / "a.txt").write_text("original")
    options = {"cwd": subdirectory, "exit_code": 2, "kind": "ambiguous_path"}
    rejection_result = cli_with_daemon("files", "write_file", "path=a.txt", "content=x", **options)
    assert f"path={subdirectory / 'a.txt'}" in rejection_result.hint
    cli_with_daemon("files", "move_file", "source=a.txt", "destination=b.txt", **options)
    assert cli_with_daemon("files", "read_text_file", "path=a.txt").stdout == "original\n"
