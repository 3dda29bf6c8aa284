"""Session types, session settings and the `session` commands."""

import os
import shutil
import signal

import pytest
from harness import is_running, wait_until
from sessions.helpers import assert_one_warning, build_agent_env, create_projects, create_repository, list_sessions

WRITE_ARGUMENTS = ("echo", "whoami:=true", "--no-check")


def get_server_pid(cli, *flags, server="s", **options):
    return cli("call", server, *WRITE_ARGUMENTS, *flags, **options).parse_json()["pid"]


@pytest.mark.parametrize(
    "name, entry_keys, flags, env, session_type",
    [
        ("s", {}, [], {}, "hybrid"),
        ("s", {"persistent": True}, [], {}, "persistent"),
        ("s", {"persistent": False}, [], {}, "stateless"),
        ("s", {"persistent": True, "session": {"type": "stateless"}}, [], {}, "stateless"),
        ("s", {"persistent": False, "session": {"type": "persistent"}}, [], {}, "persistent"),
        ("s", {"session": {"type": "stateless"}}, ["--session", "a"], {}, "persistent"),
        ("s", {}, [], {"MCPC_SESSION": "a"}, "persistent"),
        ("s", {"persistent": True}, ["--no-daemon", "--session", "a"], {}, "stateless"),
        ("s", {"persistent": True}, [], {"MCPC_NO_DAEMON": "1"}, "stateless"),
        ("playwright", {}, [], {}, "persistent"),
        ("playwright", {"persistent": False}, [], {}, "stateless"),
        ("playwright", {"session": {"type": "hybrid"}}, [], {}, "hybrid"),
    ],
)
def test_first_applicable_setting_decides_the_session_type(
    cli_with_daemon, recorder, name, entry_keys, flags, env, session_type
):
    cli_with_daemon.configure(**{name: {**recorder.entry, **entry_keys}})
    first_pid = get_server_pid(cli_with_daemon, *flags, server=name, env=env)
    second_pid = get_server_pid(cli_with_daemon, *flags, server=name, env=env)
    if session_type == "stateless":
        assert first_pid != second_pid
        wait_until(lambda: not is_running(first_pid) and not is_running(second_pid))
        assert list_sessions(cli_with_daemon) == []
    else:
        assert first_pid == second_pid
        assert [(row["type"], row["pid"]) for row in list_sessions(cli_with_daemon)] == [(session_type, first_pid)]


def test_stateless_instance_in_daemon_ends_with_its_command(cli_with_daemon, recorder):
    cli_with_daemon.configure(s={**recorder.entry, "persistent": False})
    cli_with_daemon("batch", input='{"server": "s", "tool": "echo"}\n' * 2)
    [server_pid] = recorder.list_pids()
    wait_until(lambda: not is_running(server_pid))
    assert list_sessions(cli_with_daemon) == []


def test_instance_started_by_run_command_ends_with_it(cli_with_daemon, recorder):
    cli_with_daemon("daemon", "start")
    command = " ".join([recorder.entry["command"], *recorder.entry["args"]])
    cli_with_daemon("run", command, "echo", "text=a", env=recorder.entry["env"])
    wait_until(lambda: not is_running(recorder.list_pids()[0]))
    assert list_sessions(cli_with_daemon) == []


def test_no_daemon_flag_does_not_start_daemon(cli_with_daemon, recorder):
    cli_with_daemon.configure(s={**recorder.entry, "persistent": True})
    get_server_pid(cli_with_daemon, "--no-daemon")
    assert cli_with_daemon("daemon", "status", "--json").parse_json() == {"running": False}


def test_each_session_name_has_its_own_server(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    unnamed_pid = get_server_pid(cli_with_daemon)
    session_a_pid = get_server_pid(cli_with_daemon, "--session", "a")
    session_b_pid = get_server_pid(cli_with_daemon, "--session", "b")
    assert len({unnamed_pid, session_a_pid, session_b_pid}) == 3
    assert get_server_pid(cli_with_daemon, env={"MCPC_SESSION": "a"}) == session_a_pid
    assert get_server_pid(cli_with_daemon, "--session", "b", env={"MCPC_SESSION": "a"}) == session_b_pid
    cli_with_daemon("session", "stop", "s", "--session", "a")
    assert {row["session"]: row["pid"] for row in list_sessions(cli_with_daemon)} == {
        None: unnamed_pid,
        "b": session_b_pid,
    }


def test_persistent_instance_serves_only_its_project(cli_with_daemon, recorder, tmp_path):
    cli_with_daemon.configure(s={**recorder.entry, "persistent": True})
    create_repository(cli_with_daemon.cwd)
    first_pid = get_server_pid(cli_with_daemon)
    assert get_server_pid(cli_with_daemon, cwd=cli_with_daemon.cwd / "sub") == first_pid
    assert get_server_pid(cli_with_daemon, cwd=create_repository(tmp_path / "other")) != first_pid
    assert get_server_pid(cli_with_daemon) == first_pid


def test_persistent_instance_with_relative_path_rejects_other_cwd(cli_with_daemon, recorder):
    cli_with_daemon.configure(s={**recorder.entry, "args": [*recorder.entry["args"], "./data"], "persistent": True})
    create_repository(cli_with_daemon.cwd)
    first_pid = get_server_pid(cli_with_daemon)
    result = cli_with_daemon(
        "call", "s", *WRITE_ARGUMENTS, cwd=cli_with_daemon.cwd / "sub", exit_code=3, kind="session_changed"
    )
    assert "working directory" in result.message
    assert get_server_pid(cli_with_daemon) == first_pid


def test_persistent_server_may_create_file_named_in_its_entry(cli_with_daemon, recorder):
    cli_with_daemon.configure(s={**recorder.entry, "args": [*recorder.entry["args"], "profile"], "persistent": True})
    first_pid = get_server_pid(cli_with_daemon)
    (cli_with_daemon.cwd / "profile").mkdir()
    assert get_server_pid(cli_with_daemon) == first_pid


def test_each_start_of_a_persistent_instance_is_reported(cli_with_daemon, recorder):
    cli_with_daemon.configure(s={**recorder.entry, "persistent": True})
    for _ in range(2):
        stderr = cli_with_daemon("call", "s", *WRITE_ARGUMENTS).stderr
        assert stderr == "note: started a new persistent instance of server 's'\n"
        assert cli_with_daemon("call", "s", *WRITE_ARGUMENTS).stderr == ""
        cli_with_daemon("session", "stop", "s")


def test_failed_start_leaves_no_session_and_keeps_termination_reason(cli_with_daemon, recorder):
    directory = cli_with_daemon.cwd / "directory"
    directory.mkdir()
    cli_with_daemon.configure(s={**recorder.entry, "persistent": True, "cwd": directory})
    get_server_pid(cli_with_daemon, env=build_agent_env("a"))
    cli_with_daemon("session", "stop", "s")
    directory.rmdir()
    cli_with_daemon("call", "s", *WRITE_ARGUMENTS, exit_code=3, kind="start_failed")
    assert list_sessions(cli_with_daemon) == []
    directory.mkdir()
    result = cli_with_daemon("call", "s", *WRITE_ARGUMENTS, env=build_agent_env("a"), exit_code=3, kind="session_lost")
    assert "session stop" in result.message


def test_start_of_a_hybrid_instance_is_not_reported(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    assert cli_with_daemon("call", "s", *WRITE_ARGUMENTS).stderr == ""


def test_session_start_makes_server_persistent_until_stop(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    hybrid_pid = get_server_pid(cli_with_daemon)
    [row] = cli_with_daemon("session", "start", "s", "--json").parse_json()
    assert set(row) == {"server", "session", "type", "state", "pid", "project", "uptime", "idle"}
    assert row["server"] == "s"
    assert row["type"] == "persistent"
    assert row["state"] == "running"
    assert row["project"] == str(cli_with_daemon.cwd)
    assert row["pid"] == hybrid_pid
    cli_with_daemon("call", "s", *WRITE_ARGUMENTS, env={"UNRELATED": "1"}, exit_code=3, kind="session_changed")
    assert cli_with_daemon("session", "start", "s", "--json").parse_json()[0]["pid"] == row["pid"]
    assert cli_with_daemon("session", "stop", "s", "--json").parse_json() == {"server": "s", "stopped": 1}
    assert not is_running(row["pid"])
    get_server_pid(cli_with_daemon)
    assert [row["type"] for row in list_sessions(cli_with_daemon)] == ["hybrid"]


def test_session_start_overrides_stateless_entry_without_cache(cli_with_daemon, recorder):
    cli_with_daemon.configure(s={**recorder.entry, "persistent": False})
    [row] = cli_with_daemon("session", "start", "s", "--json").parse_json()
    assert get_server_pid(cli_with_daemon) == row["pid"]
    shutil.rmtree(cli_with_daemon.home / ".cache")
    assert get_server_pid(cli_with_daemon) == row["pid"]


def test_daemon_stop_undoes_session_start(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    cli_with_daemon("session", "start", "s")
    cli_with_daemon("daemon", "stop")
    get_server_pid(cli_with_daemon)
    assert [row["type"] for row in list_sessions(cli_with_daemon)] == ["hybrid"]


@pytest.mark.parametrize("session_type", ["hybrid", "persistent"])
def test_session_restart_starts_new_process_of_same_type(cli_with_daemon, recorder, session_type):
    cli_with_daemon.configure(s={**recorder.entry, "session": {"type": session_type}})
    old_pid = get_server_pid(cli_with_daemon)
    [row] = cli_with_daemon("session", "restart", "s", "--json").parse_json()
    assert not is_running(old_pid)
    assert row["type"] == session_type
    assert row["pid"] == get_server_pid(cli_with_daemon)


def test_status_shows_one_server_and_list_shows_all(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry, t=recorder.entry)
    unnamed_pid = get_server_pid(cli_with_daemon)
    named_pid = get_server_pid(cli_with_daemon, "--session", "a", server="t")
    assert [row["pid"] for row in cli_with_daemon("session", "status", "s", "--json").parse_json()] == [unnamed_pid]
    status_text = cli_with_daemon("session", "status", "t").stdout
    assert status_text == "Server 't' has only named sessions in this project; add --session a\n"
    assert [line.split()[:5] for line in cli_with_daemon("session", "list").stdout.splitlines()] == [
        ["SERVER", "SESSION", "TYPE", "STATE", "PID"],
        ["s", "-", "hybrid", "running", str(unnamed_pid)],
        ["t", "a", "persistent", "running", str(named_pid)],
    ]


def test_session_stop_leaves_the_instance_of_another_project(cli_with_daemon, recorder):
    cli_with_daemon.configure(s={**recorder.entry, "cwd": cli_with_daemon.home})
    own_project, other_project = create_projects(cli_with_daemon)
    own_pid = get_server_pid(cli_with_daemon, cwd=own_project)
    other_pid = get_server_pid(cli_with_daemon, cwd=other_project)
    cli_with_daemon("session", "stop", "s")
    assert not is_running(own_pid)
    assert is_running(other_pid)


def test_restricted_session_list_shows_only_the_current_project(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    projects = create_projects(cli_with_daemon)
    for project in projects:
        cli_with_daemon("session", "start", "s", cwd=project)
    assert [row["project"] for row in list_sessions(cli_with_daemon)] == list(map(str, projects))
    rows = cli_with_daemon("--restricted", "session", "list", "--json").parse_json()
    assert [row["project"] for row in rows] == [str(projects[0])]


def test_cleanup_removes_only_dead_sessions(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry, t=recorder.entry)
    dead_pid = get_server_pid(cli_with_daemon)
    running_pid = get_server_pid(cli_with_daemon, server="t")
    os.kill(dead_pid, signal.SIGKILL)
    wait_until(lambda: [row["state"] for row in list_sessions(cli_with_daemon)] == ["ended", "running"])
    assert cli_with_daemon("session", "cleanup", "--json").parse_json() == {"removed": 1}
    assert [row["pid"] for row in list_sessions(cli_with_daemon)] == [running_pid]


def test_session_queries_start_nothing(cli, recorder):
    cli.configure(s=recorder.entry)
    assert cli("session", "list").stdout == "No sessions.\n"
    assert cli("session", "status", "s", "--json").parse_json() == []
    assert cli("session", "stop", "s", "--json").parse_json() == {"server": "s", "stopped": 0}
    assert cli("session", "cleanup").stdout == "Removed 0 dead sessions.\n"
    assert cli("daemon", "status", "--json").parse_json() == {"running": False}
    assert recorder.list_pids() == []


def test_session_commands_reject_invalid_usage(cli_with_daemon, recorder):
    cli_with_daemon.configure(notes=recorder.entry, broken={"command": "no-such-executable"})
    for arguments in (["stop"], ["list", "notes"]):
        assert "usage: mcpc session" in cli_with_daemon("session", *arguments, exit_code=2, kind="invalid_usage").hint
    assert "notes" in cli_with_daemon("session", "stop", "ntoes", exit_code=2, kind="unknown_server").stderr
    cli_with_daemon("session", "start", "notes", "--no-daemon", exit_code=2, kind="daemon_unavailable")
    assert cli_with_daemon("session", "start", "broken", exit_code=3, kind="executable_not_found").error["exit"] == 3
    assert list_sessions(cli_with_daemon) == []


def test_session_timeout_applies_to_start(cli_with_daemon, recorder):
    (recorder.directory / "hold").touch()
    cli_with_daemon.configure(s={**recorder.entry, "session": {"timeout": 0.3}})
    cli_with_daemon("call", "s", *WRITE_ARGUMENTS, exit_code=3, kind="start_timeout")
    assert list_sessions(cli_with_daemon) == []


def test_auto_start_applies_only_to_daemon_start(cli_with_daemon, recorder):
    auto_start_keys = {"session": {"autoStart": True}}
    cli_with_daemon.configure(
        s=recorder.entry,
        auto={**recorder.entry, **auto_start_keys},
        off={**recorder.entry, **auto_start_keys, "enabled": False},
        stateless={**recorder.entry, **auto_start_keys, "persistent": False},
        broken={"command": "no-such-executable", **auto_start_keys},
    )
    get_server_pid(cli_with_daemon)
    assert [row["server"] for row in list_sessions(cli_with_daemon)] == ["s"]
    warning = cli_with_daemon("daemon", "start").stderr.splitlines()[0]
    assert_one_warning(warning, "'broken'", "no-such-executable")
    assert [row["server"] for row in list_sessions(cli_with_daemon)] == ["s", "auto"]
    assert recorder.list_pids()[1:] == [get_server_pid(cli_with_daemon, server="auto")]


def test_failed_health_check_terminates_server_before_call(cli_with_daemon, recorder):
    cli_with_daemon.configure(s={**recorder.entry, "session": {"type": "persistent", "healthCheck": True}})
    first_pid = get_server_pid(cli_with_daemon)
    assert get_server_pid(cli_with_daemon) == first_pid
    assert len(recorder.list_received("ping")) == 1
    os.kill(first_pid, signal.SIGSTOP)
    assert "health check" in cli_with_daemon("call", "s", *WRITE_ARGUMENTS, exit_code=3, kind="session_lost").message
    assert len(recorder.list_calls()) == 2
    assert get_server_pid(cli_with_daemon) != first_pid
    assert not is_running(first_pid)


def test_without_health_check_only_a_cancellation_causes_a_ping(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    cli_with_daemon.set_timers(grace=0)
    first_pid = get_server_pid(cli_with_daemon)
    assert get_server_pid(cli_with_daemon) == first_pid
    assert recorder.list_received("ping") == []
    cli_with_daemon.run_until_timeout("call", "s", *WRITE_ARGUMENTS, "sleep:=600")
    wait_until(lambda: recorder.list_received("ping"))
    assert get_server_pid(cli_with_daemon) == first_pid
    earlier_pings = recorder.list_received("ping")
    assert get_server_pid(cli_with_daemon) == first_pid
    assert recorder.list_received("ping") == earlier_pings


@pytest.mark.parametrize("arguments", [[], ["search", "echo"], ["list-tools"]])
def test_listing_all_servers_leaves_no_new_instance_running(cli_with_daemon, recorder, arguments):
    cli_with_daemon.configure(s=recorder.entry, cold=recorder.entry, browser={**recorder.entry, "persistent": True})
    running_pid = get_server_pid(cli_with_daemon)
    result = cli_with_daemon(*arguments, "--refresh")
    assert "echo" in result.stdout
    assert result.stderr == ""
    assert len(recorder.list_pids()) == 3
    assert list(filter(is_running, recorder.list_pids())) == [running_pid]
    assert [row["pid"] for row in list_sessions(cli_with_daemon)] == [running_pid]
