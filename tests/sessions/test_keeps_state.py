"""The setting `session.keepsState` and its default for the official servers."""

import pytest
from sessions.helpers import build_agent_env, call_write, expect_rejection, list_running_pids

import mcpc

STAGING_ENV = build_agent_env("a", AWS_PROFILE="staging")
PRODUCTION_ENV = build_agent_env("a", AWS_PROFILE="production")


@pytest.mark.parametrize("entry_keys", [{"session": {"keepsState": False}}, {"readTools": ["echo"]}, {}], ids=str)
def test_instance_that_keeps_no_state_restarts_without_warning(cli_with_daemon, server, entry_keys):
    official_package = [] if entry_keys else ["@modelcontextprotocol/server-memory"]
    cli_with_daemon.configure(s={**server.entry, "args": [*server.entry["args"], *official_package], **entry_keys})
    call_write(cli_with_daemon, env=STAGING_ENV)
    state = call_write(cli_with_daemon, env=PRODUCTION_ENV)
    assert state["stderr"] == ""
    assert list_running_pids(server) == [state["pid"]]
    cli_with_daemon("session", "stop", "s")
    assert call_write(cli_with_daemon, env=PRODUCTION_ENV)["stderr"] == ""


def test_keeps_state_overrides_the_default_of_an_official_server(cli_with_daemon, server):
    args = [*server.entry["args"], "mcp-server-git"]
    cli_with_daemon.configure(s={**server.entry, "args": args, "session": {"keepsState": True}})
    call_write(cli_with_daemon, env=STAGING_ENV)
    expect_rejection(cli_with_daemon, server, kind="session_changed", env=PRODUCTION_ENV)


@pytest.mark.parametrize(
    "command",
    [
        "npx -y @modelcontextprotocol/server-filesystem /code",
        "npx -y @modelcontextprotocol/server-memory@2025.4.25",
        "node /opt/node_modules/@modelcontextprotocol/server-filesystem/dist/index.js /code",
        "uvx mcp-server-git --repository /code",
        "uvx mcp-server-fetch==2025.4.7",
        "uvx mcp-server-time@latest",
        "python -m mcp_server_time",
        "/home/user/.local/bin/mcp-server-git",
        "docker run -i --rm mcp/fetch:latest",
    ],
)
def test_official_server_keeps_no_state_by_default(command):
    assert mcpc.is_stateless_reference_server(tuple(command.split()))


@pytest.mark.parametrize(
    "command",
    [
        "npx -y @modelcontextprotocol/server-github",
        "npx -y @modelcontextprotocol/server-sequential-thinking",
        "uvx mcp-server-gitlab",
        "uvx mcp-server-timescale",
        "uvx mcp-server-memory-bank",
        "npx -y @acme/mcp-server-memory",
        "uvx mcp-server-motherduck --db-path :memory:",
        "python /code/mcp-server-memory/server.py",
        "uv --directory /code/mcp-server-git run server.py",
        "uv --directory servers/mcp-server-memory run server.py",
        "python server.py --data-dir data/mcp/time",
        "docker run -i --name mcp-server-memory acme/notes",
        "python server.py --repository=/code/mcp-server-git",
    ],
)
def test_unofficial_server_keeps_state_by_default(command):
    assert not mcpc.is_stateless_reference_server(tuple(command.split()))
