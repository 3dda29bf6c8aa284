"""Which instance serves a call: projects, working directories and variables."""

import os

import pytest
from harness import is_running, wait_until
from sessions.helpers import (
    WRITE,
    BlockedCall,
    assert_one_warning,
    build_agent_env,
    call_write,
    create_projects,
    create_repository,
    extend_args,
    extend_env,
    list_running_pids,
    list_sessions,
    write_server_script,
)
from terminal import Terminal

import mcpc


@pytest.mark.parametrize("session_type", ["hybrid", "persistent"])
def test_project_has_one_instance_that_runs_in_its_root(cli_with_daemon, recorder, session_type):
    cli_with_daemon.configure(s={**recorder.entry, "session": {"type": session_type}})
    root = create_repository(cli_with_daemon.cwd)
    other_root = create_repository(cli_with_daemon.home / "work")
    first_state = call_write(cli_with_daemon, cwd=root / "sub")
    assert first_state["cwd"] == str(root)
    assert first_state["env"]["PWD"] == str(root)
    assert call_write(cli_with_daemon, cwd=other_root / "sub")["cwd"] == str(other_root)
    assert call_write(cli_with_daemon) == {**first_state, "stderr": ""}
    assert len(recorder.list_pids()) == 2


def test_project_without_repository_includes_its_subdirectories(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    (subdirectory := cli_with_daemon.cwd / "a" / "b").mkdir(parents=True)
    first_state = call_write(cli_with_daemon)
    assert call_write(cli_with_daemon, cwd=subdirectory) == first_state
    nested_repository = create_repository(cli_with_daemon.cwd / "clone")
    assert call_write(cli_with_daemon, cwd=nested_repository)["cwd"] == str(nested_repository)
    cli_with_daemon("session", "stop", "s", cwd=subdirectory)
    assert not is_running(first_state["pid"])


@pytest.mark.parametrize("start_directory, subdirectory", [("home", "home/a"), (".", "work/a"), ("tmp", "tmp/a")])
def test_home_its_ancestors_and_tmpdir_exclude_subdirectories(cli_with_daemon, recorder, start_directory, subdirectory):
    cli_with_daemon.configure(s=recorder.entry)
    (subdirectory := cli_with_daemon.home.parent / subdirectory).mkdir()
    call_write(cli_with_daemon, cwd=cli_with_daemon.home.parent / start_directory)
    assert call_write(cli_with_daemon, cwd=subdirectory)["cwd"] == str(subdirectory)


def test_repository_at_home_excludes_subdirectories(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    (create_repository(cli_with_daemon.home) / "notes").mkdir()
    for directory in (cli_with_daemon.home, cli_with_daemon.home / "sub", cli_with_daemon.home / "notes"):
        assert call_write(cli_with_daemon, cwd=directory)["cwd"] == str(directory)
    assert len(list_running_pids(recorder)) == 3


def test_entry_with_absolute_cwd_has_one_instance_per_project(cli_with_daemon, recorder):
    cli_with_daemon.configure(s={**recorder.entry, "cwd": cli_with_daemon.tmp})
    first_project, second_project = create_projects(cli_with_daemon)
    first_state = call_write(cli_with_daemon, cwd=first_project)
    second_state = call_write(cli_with_daemon, cwd=second_project)
    assert first_state["cwd"] == str(cli_with_daemon.tmp)
    assert second_state["cwd"] == str(cli_with_daemon.tmp)
    assert first_state["pid"] != second_state["pid"]
    assert call_write(cli_with_daemon, cwd=first_project / "sub") == first_state


def test_agent_is_warned_once_about_instance_in_other_project(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    first_project, second_project = create_projects(cli_with_daemon)
    first_state = call_write(cli_with_daemon, "note=kept", cwd=first_project, env=build_agent_env("a"))
    second_state = call_write(cli_with_daemon, cwd=second_project, env=build_agent_env("a"))
    assert_one_warning(second_state["stderr"], str(first_project))
    assert call_write(cli_with_daemon, cwd=second_project, env=build_agent_env("a")) == {**second_state, "stderr": ""}
    assert call_write(cli_with_daemon, cwd=first_project, env=build_agent_env("a")) == first_state


@pytest.mark.parametrize("location", ["cwd", "argument", "flag", "env", "file that exists"])
def test_relative_path_in_entry_selects_callers_directory(cli_with_daemon, recorder, location):
    entries = {
        "cwd": {**recorder.entry, "cwd": "."},
        "argument": extend_args(recorder, "./notes"),
        "flag": extend_args(recorder, "--root=../notes"),
        "env": extend_env(recorder, NOTES="./notes"),
        "file that exists": extend_args(recorder, "notes.md"),
    }
    cli_with_daemon.configure(s=entries[location])
    (create_repository(cli_with_daemon.cwd) / "sub" / "notes.md").touch()
    for directory in (cli_with_daemon.cwd / "sub", cli_with_daemon.cwd):
        assert call_write(cli_with_daemon, cwd=directory)["cwd"] == str(directory)


def test_existing_name_without_extension_is_not_a_relative_path(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=extend_args(recorder, "mcp", "data/notes"))
    for name in ("mcp", "data/notes"):
        (create_repository(cli_with_daemon.cwd) / "sub" / name).mkdir(parents=True)
    assert call_write(cli_with_daemon) == call_write(cli_with_daemon, cwd=cli_with_daemon.cwd / "sub")


def test_data_file_in_project_root_selects_root_as_cwd(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=extend_env(recorder, RECORDER_STORE="notes.json"))
    root = create_repository(cli_with_daemon.cwd)
    for index, directory in enumerate([root / "sub", root, root / "sub"]):
        call_write(cli_with_daemon, f"note:={index}", cwd=directory)
    assert (root / "notes.json").read_text() == "[0, 1, 2]"
    assert len(recorder.list_pids()) == 1


def test_shell_terminal_harness_and_ci_variables_are_ignored(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    first_state = call_write(cli_with_daemon)
    names = """TERM TERM_SESSION_ID TMUX_PANE WT_SESSION SSH_TTY PAGER GIT_PAGER NO_COLOR EDITOR GIT_EDITOR
        CLAUDECODE CLAUDE_CODE_SESSION_ID CLAUDE_CODE_SSE_PORT CODEX_THREAD_ID CURSOR_TRACE_ID GEMINI_CLI
        GITHUB_OUTPUT GITHUB_ACTION STARSHIP_SESSION_KEY VIRTUAL_ENV CONDA_PREFIX NVM_BIN GEM_HOME""".split()
    env = {
        **dict.fromkeys(names, "1"),
        "TMPDIR": cli_with_daemon.home,
        "PATH": f"{cli_with_daemon.tmp}{os.pathsep}{cli_with_daemon.env['PATH']}",
    }
    assert call_write(cli_with_daemon, env=env) == first_state


@pytest.mark.parametrize(
    "name, ignore_patterns, is_compared",
    [
        *((name, (), True) for name in "AWS_PROFILE KUBECONFIG HTTPS_PROXY npm_config_registry CODEX_HOME".split()),
        *((name, ("*",), True) for name in "AWS_SESSION_TOKEN BW_SESSION OP_SESSION_me GITHUB_TOKEN".split()),
        *((name, (), True) for name in "CLAUDE_CODE_OAUTH_TOKEN CODEX_API_KEY MCPC_INPUT_HOST".split()),
        ("GIT_AUTHOR_NAME", (), True),
        ("GIT_AUTHOR_NAME", ("GIT_*",), False),
        ("BUILD_ID", ("BUILD_*",), False),
        ("BUILD_TOKEN", ("BUILD_*",), True),
        ("BUILD_TOKEN", ("BUILD_TOKEN",), False),
    ],
)
def test_credential_is_compared_unless_ignored_by_exact_name(name, ignore_patterns, is_compared):
    assert mcpc.is_compared_variable(name, ignore_patterns) == is_compared


def test_ignore_env_takes_effect_without_restart(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    first_state = call_write(cli_with_daemon, env={"BUILD_ID": "1"})
    cli_with_daemon.configure(s={**recorder.entry, "session": {"ignoreEnv": ["BUILD_*"]}})
    assert call_write(cli_with_daemon, env={"BUILD_ID": "2"}) == first_state


def test_variable_that_the_entry_overrides_is_ignored(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=extend_env(recorder, REGION="north"))
    assert call_write(cli_with_daemon, env={"REGION": "east"}) == call_write(cli_with_daemon, env={"REGION": "west"})


@pytest.mark.parametrize("session_type", ["hybrid", "persistent"])
def test_policy_edit_takes_effect_without_restart(cli_with_daemon, recorder, session_type):
    recorder.set_tools({"echo": {}, "other": {}})
    cli_with_daemon.configure(s={**recorder.entry, "session": {"type": session_type}})
    first_state = call_write(cli_with_daemon)
    policy = {"timeout": 99, "denyTools": ["other"], "description": "edited"}
    cli_with_daemon.configure(
        s={
            **recorder.entry,
            **policy,
            "session": {"type": session_type, "maxIdle": 999, "timeout": 99, "parallelWrites": True},
        }
    )
    assert call_write(cli_with_daemon) == {**first_state, "stderr": ""}
    assert "'other'" in cli_with_daemon("call", "s", "other", exit_code=2, kind="tool_denied").message


@pytest.mark.parametrize("env", [{}, {"PROFILE": "${AWS_PROFILE}"}], ids=["inherited", "named"])
def test_script_gets_instance_per_environment_and_no_value_leaks(cli_with_daemon, recorder, env):
    cli_with_daemon.configure(s=extend_env(recorder, **env))
    first_state = call_write(cli_with_daemon, "note=kept", env={"AWS_PROFILE": "staging"})
    second_state = call_write(cli_with_daemon, env={"AWS_PROFILE": "production"})
    assert second_state["env"]["AWS_PROFILE"] == "production"
    assert_one_warning(second_state["stderr"], "AWS_PROFILE")
    assert "staging" not in second_state["stderr"]
    assert "production" not in second_state["stderr"]
    assert call_write(cli_with_daemon, env={"AWS_PROFILE": "staging"}) == first_state
    assert call_write(cli_with_daemon, env={"AWS_PROFILE": "production"}) == {**second_state, "stderr": ""}


def test_lost_state_is_not_reported_in_a_nested_repository(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    call_write(cli_with_daemon, cwd=create_repository(cli_with_daemon.cwd))
    cli_with_daemon("daemon", "stop", env=build_agent_env("other"))
    assert call_write(cli_with_daemon, cwd=create_repository(cli_with_daemon.cwd / "vendored"))["stderr"] == ""
    assert_one_warning(call_write(cli_with_daemon)["stderr"], "lost")


def test_agents_with_different_environments_have_separate_instances(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    environments = {name: build_agent_env(name, AWS_PROFILE=name) for name in "ab"}
    for index, name in enumerate("abab"):
        state = call_write(cli_with_daemon, f"note={name}", env=environments[name])
        assert state["env"]["AWS_PROFILE"] == name
        assert set(state["notes"]) == {name}
        assert bool(state["stderr"]) == (index == 1)
    assert len(recorder.list_pids()) == 2
    cli_with_daemon("session", "stop", "s", env=environments["b"])
    assert list_running_pids(recorder) == recorder.list_pids()[:1]


def test_terminals_with_different_environments_keep_instances(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    for name in "ab":
        assert Terminal(cli_with_daemon, *WRITE, env={"AWS_PROFILE": name}).finish() == 0
    assert len(list_running_pids(recorder)) == 2


def test_changed_variable_does_not_terminate_a_busy_instance_without_state(cli_with_daemon, recorder):
    cli_with_daemon.configure(s={**recorder.entry, "readTools": ["echo"]})
    blocked_call = BlockedCall(cli_with_daemon, recorder)
    state = call_write(cli_with_daemon, env={"AWS_PROFILE": "other"})
    assert state["env"]["AWS_PROFILE"] == "other"
    assert blocked_call.finish()["pid"] != state["pid"]


def test_script_edit_during_call_leaves_one_instance_afterwards(cli_with_daemon, recorder):
    path = write_server_script(cli_with_daemon.cwd / "server.py")
    cli_with_daemon.configure(s={**recorder.entry, "args": ["-IS", path, "legacy"]})
    blocked_call = BlockedCall(cli_with_daemon, recorder)
    write_server_script(path, "edited")
    state = call_write(cli_with_daemon, "--no-lock")
    assert state["argv"] == ["edited"]
    assert blocked_call.finish()["argv"] == []
    assert call_write(cli_with_daemon)["pid"] == state["pid"]
    assert [row["pid"] for row in list_sessions(cli_with_daemon)] == [state["pid"]]
    wait_until(lambda: list_running_pids(recorder) == [state["pid"]])
