"""Calls that the session rules reject with exit 3, and the commands that resolve a rejection."""

import json
import os
import signal

import pytest
from harness import is_running, wait_until
from servers.elicitation_setup import NAME_FORM, build_ask_arguments, configure_elicitation_server
from sessions.helpers import (
    READ,
    WRITE,
    assert_one_warning,
    build_agent_env,
    call_read,
    call_write,
    expect_rejection,
    extend_env,
    format_batch_line,
    list_running_pids,
    list_sessions,
    parse_printed_command,
    wrap_in_shell,
    write_server_script,
)
from terminal import Terminal

STAGING_ENV = build_agent_env("a", AWS_PROFILE="staging")
PRODUCTION_ENV = build_agent_env("a", AWS_PROFILE="production")


@pytest.mark.parametrize("mode", ["plain", "restricted", "config", "named"])
def test_printed_commands_resolve_a_rejection(cli_with_daemon, server, mode):
    cli_with_daemon.configure(s=server.entry)
    config = cli_with_daemon.cwd / "other config.json"
    if mode == "config":
        cli_with_daemon.config.rename(config)
    flags = {"restricted": ["--restricted"], "config": ["--config", config], "named": ["--session", "named"]}.get(
        mode, []
    )
    first_state = call_write(cli_with_daemon, *flags, "note=kept", env=STAGING_ENV)

    stderr = expect_rejection(cli_with_daemon, server, *flags, kind=None, env=PRODUCTION_ENV).stderr
    command = parse_printed_command(stderr, "start")
    assert ("--restricted" in command) == (mode == "restricted")
    cli_with_daemon(*command, env=PRODUCTION_ENV)
    for env in (PRODUCTION_ENV, STAGING_ENV):
        assert call_write(cli_with_daemon, *flags, env=env) == {**first_state, "stderr": ""}

    third_env = build_agent_env("a", AWS_PROFILE="test")  # `session start` has not accepted this value
    hint = expect_rejection(cli_with_daemon, server, *flags, kind="session_changed", env=third_env).hint
    cli_with_daemon(*parse_printed_command(hint, "restart"), env=third_env)
    restarted_state = call_write(cli_with_daemon, *flags, env=third_env)
    assert restarted_state["env"]["AWS_PROFILE"] == "test"
    assert restarted_state["notes"] == []
    assert restarted_state["stderr"] == ""
    assert list_running_pids(server) == [restarted_state["pid"]]


def test_session_name_or_no_daemon_selects_separate_instance(cli_with_daemon, server):
    cli_with_daemon.configure(s=server.entry)
    first_state = call_write(cli_with_daemon, "note=kept", env=STAGING_ENV)
    hint = expect_rejection(cli_with_daemon, server, kind="session_changed", env=PRODUCTION_ENV).hint
    for flags in (["--session", "named"], ["--no-daemon"]):
        assert flags[0] in hint
        state = call_write(cli_with_daemon, *flags, env=PRODUCTION_ENV)
        assert state["env"]["AWS_PROFILE"] == "production"
        assert state["notes"] == []
    assert call_write(cli_with_daemon, env=STAGING_ENV) == first_state


def test_session_restart_does_not_adopt_other_agents_instance(cli_with_daemon, server):
    cli_with_daemon.configure(s=server.entry)
    call_write(cli_with_daemon, env=STAGING_ENV)
    other_state = call_write(cli_with_daemon, "note=other", env=build_agent_env("b"))
    cli_with_daemon("session", "start", "s", env=STAGING_ENV)
    hint = expect_rejection(cli_with_daemon, server, kind="session_changed", env=PRODUCTION_ENV).hint
    cli_with_daemon(*parse_printed_command(hint, "restart"), env=PRODUCTION_ENV)
    state = call_write(cli_with_daemon, env=PRODUCTION_ENV)
    assert state["env"].get("AWS_PROFILE") == "production"
    assert state["notes"] == []
    assert call_write(cli_with_daemon, env=build_agent_env("b")) == {**other_state, "stderr": ""}


def test_session_start_accepts_differences_only_for_its_caller(cli_with_daemon, server):
    cli_with_daemon.configure(s=server.entry)
    call_write(cli_with_daemon, env=STAGING_ENV)
    cli_with_daemon("session", "start", "s", env=PRODUCTION_ENV)
    expect_rejection(cli_with_daemon, server, kind="session_changed", env={**PRODUCTION_ENV, **build_agent_env("b")})


def test_restricted_caller_cannot_control_unused_instance(cli_with_daemon, server):
    cli_with_daemon.configure(s={**server.entry, "persistent": True})
    first_state = call_write(cli_with_daemon, env=STAGING_ENV)
    rejection = expect_rejection(
        cli_with_daemon, server, "--restricted", kind="session_changed", env=build_agent_env("b")
    )
    assert "session restart" not in rejection.stderr
    assert "--session" in rejection.hint
    for action in ("start", "restart", "stop"):
        cli_with_daemon(
            "--restricted", "session", action, "s", env=build_agent_env("b"), exit_code=2, kind="access_denied"
        )
    assert list_running_pids(server) == [first_state["pid"]]


def test_read_protects_instance_only_once_it_is_stateful(cli_with_daemon, server):
    cli_with_daemon.configure(s=server.entry)
    call_read(cli_with_daemon, env=build_agent_env("early"))
    call_write(cli_with_daemon, "note=shared")
    call_read(cli_with_daemon, env=build_agent_env("late"))
    cli_with_daemon(*READ, env=build_agent_env("late", AWS_PROFILE="other"), exit_code=3, kind="session_changed")
    assert call_read(cli_with_daemon, env=build_agent_env("early", AWS_PROFILE="other"))["notes"] == []


def test_listing_is_not_rejected_and_leaves_no_second_instance(cli_with_daemon, server):
    cli_with_daemon.configure(s=server.entry)
    first_state = call_write(cli_with_daemon, "note=kept", env=STAGING_ENV)
    assert "echo" in cli_with_daemon("list-tools", "s", "--refresh", env=PRODUCTION_ENV).stdout
    wait_until(lambda: list_running_pids(server) == [first_state["pid"]])
    assert call_write(cli_with_daemon, env=STAGING_ENV) == first_state


@pytest.mark.parametrize("reason", ["executable", "working directory", "umask", "limit"])
def test_changed_process_setting_rejects_protected_caller(cli_with_daemon, server, reason):
    for name in ("first", "second"):
        write_server_script(cli_with_daemon.home / name / "server").chmod(0o755)
    (cli_with_daemon.cwd / "sub").mkdir()
    system_path = cli_with_daemon.env["PATH"]
    cli_with_daemon.env["PATH"] = f"{cli_with_daemon.home / 'first'}{os.pathsep}{system_path}"
    cli_with_daemon.configure(s={**server.entry, "command": "server", "args": ["legacy"], "cwd": "."})
    setup_commands = {
        "executable": f'PATH="{cli_with_daemon.home / "second"}:$PATH"',
        "working directory": "cd sub",
        "umask": "umask 0057",
        "limit": "ulimit -S -n 77",
    }
    unchanged_cli = wrap_in_shell(cli_with_daemon, "true")
    changed_cli = wrap_in_shell(cli_with_daemon, setup_commands[reason])
    first_state = call_write(unchanged_cli, "note=kept", env=build_agent_env("a"))
    assert reason in expect_rejection(changed_cli, server, kind="session_changed", env=build_agent_env("a")).message
    separate_state = call_write(changed_cli)
    assert_one_warning(separate_state["stderr"], reason)
    assert separate_state["notes"] == []
    assert call_write(unchanged_cli, env=build_agent_env("a")) == first_state


def test_ignore_env_does_not_apply_to_referenced_variable(cli_with_daemon, server):
    cli_with_daemon.configure(
        s={**extend_env(server, PROFILE="${AWS_PROFILE}"), "session": {"ignoreEnv": ["AWS_PROFILE"]}}
    )
    call_write(cli_with_daemon, env=STAGING_ENV)
    rejection = expect_rejection(cli_with_daemon, server, kind="session_changed", env=PRODUCTION_ENV)
    assert "AWS_PROFILE" in rejection.message
    assert "ignoreEnv" not in rejection.stderr


@pytest.mark.parametrize("reason", ["session stop", "daemon stop", "daemon exited", "maxIdle"])
def test_each_agent_is_rejected_once_after_external_termination(cli_with_daemon, server, reason):
    cli_with_daemon.configure(s=server.entry)
    pid = call_write(cli_with_daemon, "note=lost", env=build_agent_env("a"))["pid"]
    call_read(cli_with_daemon, env=build_agent_env("b"))
    if reason == "session stop":
        cli_with_daemon("session", "stop", "s")
    elif reason == "daemon stop":
        cli_with_daemon("daemon", "stop")
    elif reason == "daemon exited":
        os.kill(cli_with_daemon("daemon", "status", "--json").parse_json()["pid"], signal.SIGKILL)
    else:
        cli_with_daemon.configure(s={**server.entry, "session": {"maxIdle": 0.1}})
        call_read(cli_with_daemon, env=build_agent_env("b"))
    wait_until(lambda: not is_running(pid))
    cli_with_daemon.configure(s=server.entry)
    for name in "ab":
        rejection = expect_rejection(cli_with_daemon, server, kind="session_lost", env=build_agent_env(name))
        assert ("daemon was stopped" if reason == "daemon stop" else reason) in rejection.message
        state = call_write(cli_with_daemon, env=build_agent_env(name))
        assert state["notes"] == []
        assert state["stderr"] == ""


def test_own_termination_command_causes_no_rejection_or_warning(cli_with_daemon, server):
    cli_with_daemon.configure(s=server.entry)
    call_write(cli_with_daemon, "note=lost", env=build_agent_env("a"))
    for command in (["session", "stop", "s"], ["session", "restart", "s"], ["daemon", "stop"]):
        cli_with_daemon(*command, env=build_agent_env("a"))
        state = call_write(cli_with_daemon, "note=new", env=build_agent_env("a"))
        assert state["notes"] == ["new"], command
        assert state["stderr"] == "", command


def test_batch_rejects_the_remaining_lines_of_that_server_only(cli_with_daemon, server):
    cli_with_daemon.configure(s=server.entry, other=server.entry)
    call_write(cli_with_daemon, env=build_agent_env("a"))
    cli_with_daemon("session", "stop", "s")
    batch_lines = [format_batch_line(name, text=name) for name in ("s", "other", "s")]
    result = cli_with_daemon("batch", input="".join(batch_lines), env=build_agent_env("a"), exit_code=1)
    errors = [json.loads(line).get("error", {}) for line in result.stdout.splitlines()]
    assert [error.get("exit") for error in errors] == [3, None, 3]
    assert [error.get("kind") for error in errors] == ["session_lost", None, "session_lost"]
    assert [call["arguments"] for call in server.list_calls()[1:]] == [{"text": "other"}]
    assert call_write(cli_with_daemon, env=build_agent_env("a"))["stderr"] == ""


def test_batch_rejects_its_remaining_lines_after_the_instance_exits(cli_with_daemon, server):
    cli_with_daemon.configure(s=server.entry)
    batch = cli_with_daemon.start("batch", env=build_agent_env("a"))
    line = format_batch_line(note="first").encode()
    batch.stdin.write(line)
    batch.stdin.flush()
    assert "error" not in json.loads(batch.stdout.readline())
    os.kill(server.list_pids()[0], signal.SIGKILL)
    wait_until(lambda: list_sessions(cli_with_daemon)[0]["state"] == "ended")
    stdout, _ = batch.communicate(line * 2, timeout=60)
    errors = [json.loads(response)["error"] for response in stdout.splitlines()]
    assert [error["exit"] for error in errors] == [3, 3]
    assert [error["kind"] for error in errors] == ["session_lost"] * 2
    assert len(server.list_calls()) == 1


def test_piped_prompt_script_rejects_its_remaining_lines(cli_with_daemon, server):
    cli_with_daemon.configure(s=server.entry)
    call_write(cli_with_daemon, env=build_agent_env("a"))
    cli_with_daemon("session", "stop", "s")
    cli_with_daemon("connect", "s", input="echo note=1\necho note=2\n", env=build_agent_env("a"), exit_code=3)
    assert len(server.list_calls()) == 1


def test_harness_without_session_id_is_one_agent_on_all_terminals(cli_with_daemon, server):
    cli_with_daemon.configure(s=server.entry)
    assert Terminal(cli_with_daemon, *WRITE, env={"GEMINI_CLI": "1"}).finish() == 0
    assert Terminal(cli_with_daemon, *WRITE, env={"GEMINI_CLI": "1", "AWS_PROFILE": "other"}).finish() == 3
    assert Terminal(cli_with_daemon, *WRITE, env={"OPENCODE": "1", "AWS_PROFILE": "other"}).finish() == 0
    other_project = cli_with_daemon.tmp / "project"
    other_project.mkdir()
    state = call_write(cli_with_daemon, env={"GEMINI_CLI": "1", "AWS_PROFILE": "other"}, cwd=other_project)
    assert state["stderr"] == ""


def test_harness_on_a_terminal_is_not_prompted(cli_with_daemon):
    configure_elicitation_server(cli_with_daemon, "legacy")
    assert Terminal(cli_with_daemon, *build_ask_arguments(NAME_FORM), env={"GEMINI_CLI": "1"}).finish() == 6
