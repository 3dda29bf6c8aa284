"""Instances in a daemon that a command cannot reach: that of another install, or of other hard resource limits."""

import shutil
import subprocess

import pytest
from harness import is_running, wait_until
from sessions.helpers import (
    WRITE,
    assert_one_warning,
    build_agent_env,
    call_write,
    expect_rejection,
    format_batch_line,
    list_sessions,
    parse_printed_command,
    wrap_in_shell,
)


def get_daemon_status(cli):
    return cli("daemon", "status", "--json").parse_json()


@pytest.fixture
def cli_with_lower_hard_limit(cli_with_daemon):
    cli = wrap_in_shell(cli_with_daemon, "ulimit -n 77")
    cli("daemon", "start")
    directory = get_daemon_status(cli)["folder"]
    yield cli
    cli("daemon", "stop")
    shutil.rmtree(directory, ignore_errors=True)


@pytest.mark.parametrize("fixture_name", ["cli_of_second_install", "cli_with_lower_hard_limit"])
def test_another_daemon_rejects_only_the_protected_caller(request, cli_with_daemon, server, fixture_name):
    other_cli = request.getfixturevalue(fixture_name)
    cli_with_daemon.configure(s=server.entry)
    first_state = call_write(cli_with_daemon, "note=kept", env=build_agent_env("a"))
    hint = expect_rejection(other_cli, server, kind="session_hidden", env=build_agent_env("a")).hint
    separate_state = call_write(other_cli)
    assert separate_state["notes"] == []
    assert_one_warning(separate_state["stderr"], "separate")
    assert call_write(other_cli)["stderr"] == ""
    assert call_write(cli_with_daemon, env=build_agent_env("a")) == first_state
    other_cli(*parse_printed_command(hint, "restart"), env=build_agent_env("a"))
    assert call_write(other_cli, env=build_agent_env("a"))["notes"] == []
    assert is_running(first_state["pid"])


def test_daemon_commands_do_not_reach_another_install(cli_with_daemon, cli_of_second_install, server):
    cli_with_daemon.configure(s=server.entry)
    first_state = call_write(cli_with_daemon)
    assert get_daemon_status(cli_of_second_install)["running"] is False
    cli_of_second_install("daemon", "stop")
    assert call_write(cli_with_daemon) == first_state


def test_daemon_status_and_stop_reach_daemons_of_all_hard_limits(cli_with_daemon, cli_with_lower_hard_limit, server):
    cli_with_daemon.configure(s=server.entry)
    limited_daemon_pid = get_daemon_status(cli_with_lower_hard_limit)["pid"]
    assert get_daemon_status(cli_with_daemon)["pid"] == limited_daemon_pid
    server_pids = [call_write(cli)["pid"] for cli in (cli_with_lower_hard_limit, cli_with_daemon)]
    daemon_pid = get_daemon_status(cli_with_daemon)["pid"]
    assert daemon_pid != limited_daemon_pid
    cli_with_daemon("daemon", "stop")
    wait_until(lambda: not any(map(is_running, [daemon_pid, limited_daemon_pid, *server_pids])))


def test_unreachable_daemon_is_not_reported_as_empty(cli_with_daemon, cli_without_daemon_access, server):
    cli_with_daemon.configure(s=server.entry)
    assert list_sessions(cli_without_daemon_access) == []
    assert cli_without_daemon_access("calls", "--json").parse_json() == []
    cli_with_daemon("daemon", "start")
    for command in (["calls"], ["session", "list"]):
        assert cli_without_daemon_access(*command, exit_code=3).stdout == ""
        assert cli_without_daemon_access(*command, exit_code=3, kind="daemon_unavailable").stdout == ""
    pid = call_write(cli_with_daemon)["pid"]
    assert [(row["state"], row["pid"]) for row in list_sessions(cli_without_daemon_access)] == [("unreachable", pid)]
    cli_without_daemon_access("session", "stop", "s", exit_code=3, kind="session_hidden")
    assert is_running(pid)


def test_temporary_instance_reports_that_its_state_is_not_kept(cli_without_daemon_access, server):
    cli_without_daemon_access.configure(s=server.entry)
    result = cli_without_daemon_access("batch", input=format_batch_line(note="lost") * 2)
    assert_one_warning(result.stderr, "temporary")
    assert call_write(cli_without_daemon_access, "--no-daemon")["stderr"] == ""
    cli_without_daemon_access.configure(s={**server.entry, "session": {"keepsState": False}})
    assert call_write(cli_without_daemon_access)["stderr"] == ""
    cli_without_daemon_access(*WRITE, "--session", "named", exit_code=3, kind="daemon_unavailable")


def test_daemon_is_not_a_descendant_of_its_client(cli_with_daemon, server):
    cli_with_daemon.configure(s=server.entry)
    client_process = cli_with_daemon.start(*WRITE, "sleep:=600")
    wait_until(server.list_calls)
    ancestor_pids = [get_daemon_status(cli_with_daemon)["pid"]]
    while ancestor_pids[-1] > 1:
        ancestor_pids.append(int(subprocess.check_output(["ps", "-o", "ppid=", "-p", str(ancestor_pids[-1])])))
    assert client_process.poll() is None
    assert client_process.pid not in ancestor_pids
