"""The session rules for a remote legacy server, each of whose sessions is an instance."""

import pytest
from servers.faulty_peers import FaultyHttp
from sessions.helpers import assert_one_warning, build_agent_env, create_projects

CALL = ("call", "s", "work")


@pytest.fixture
def remote_server():
    with FaultyHttp() as server:
        yield server


def list_session_ids(remote_server):
    return [request.headers["Mcp-Session-Id"] for request in remote_server.list_calls()]


def test_each_project_has_one_session(cli_with_daemon, remote_server):
    cli_with_daemon.configure(s=remote_server.entry)
    first_project, second_project = create_projects(cli_with_daemon)
    for directory in (first_project, second_project, first_project / "sub"):
        assert cli_with_daemon(*CALL, cwd=directory).stderr == ""
    first_id, second_id, subdirectory_id = list_session_ids(remote_server)
    assert first_id != second_id
    assert first_id == subdirectory_id


def test_only_referenced_and_proxy_variables_are_compared(cli_with_daemon, remote_server):
    cli_with_daemon.configure(s={**remote_server.entry, "headers": {"X-Tenant": "${TENANT}"}})
    env = build_agent_env("a", TENANT="north")
    cli_with_daemon(*CALL, env=env)
    assert cli_with_daemon(*CALL, env={**env, "AWS_PROFILE": "other", "GITHUB_TOKEN": "other"}).stderr == ""
    for name in ("TENANT", "NO_PROXY"):
        assert name in cli_with_daemon(*CALL, env={**env, name: "south"}, exit_code=3, kind="session_changed").message
    assert "header" in cli_with_daemon(*CALL, "-H", "X-Extra: 1", env=env, exit_code=3, kind="session_changed").message
    assert remote_server.execution_count == 2
    assert len(remote_server.sessions) == 1


def test_expired_session_is_replaced_and_reported_once(cli_with_daemon, remote_server):
    cli_with_daemon.configure(s=remote_server.entry)
    cli_with_daemon(*CALL, env=build_agent_env("a"))
    remote_server.sessions.clear()
    assert_one_warning(cli_with_daemon(*CALL, env=build_agent_env("a")).stderr, "'s'", "lost")
    assert cli_with_daemon(*CALL, env=build_agent_env("a")).stderr == ""
    assert remote_server.execution_count == 3


def test_expired_session_without_state_is_replaced_silently(cli_with_daemon, remote_server):
    cli_with_daemon.configure(s=remote_server.entry)
    cli_with_daemon("list-tools", "s", env=build_agent_env("a"))
    remote_server.sessions.clear()
    assert cli_with_daemon(*CALL, env=build_agent_env("a")).stderr == ""
    assert remote_server.execution_count == 1


def test_expired_persistent_session_rejects_one_call(cli_with_daemon, remote_server):
    cli_with_daemon.configure(s={**remote_server.entry, "persistent": True})
    cli_with_daemon(*CALL)
    remote_server.sessions.clear()
    cli_with_daemon(*CALL, exit_code=3, kind="session_lost")
    assert remote_server.execution_count == 1
    cli_with_daemon(*CALL)
    assert remote_server.execution_count == 2


def test_modern_server_is_never_stateful(cli_with_daemon):
    with FaultyHttp("modern") as remote_server:
        cli_with_daemon.configure(s={**remote_server.entry, "headers": {"X-Tenant": "${TENANT}"}})
        for tenant in ("north", "south"):
            assert cli_with_daemon(*CALL, env=build_agent_env("a", TENANT=tenant)).stderr == ""
        assert [request.headers["X-Tenant"] for request in remote_server.list_calls()] == ["north", "south"]
