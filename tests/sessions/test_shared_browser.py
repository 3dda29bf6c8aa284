"""Detection of browser servers, and the rules for agents that share one."""

import pytest
from sessions.helpers import (
    WRITE,
    build_agent_env,
    call_read,
    call_write,
    extend_args,
    list_sessions,
    parse_printed_command,
)

import mcpc


@pytest.mark.parametrize(
    "command_line",
    [
        "npx -y @playwright/mcp@latest --isolated",
        "npx chrome-devtools-mcp@latest",
        "npx -y @modelcontextprotocol/server-puppeteer",
        "npx -y @angiejones/mcp-selenium",
        "npx @executeautomation/playwright-mcp-server",
        "docker run -i --rm mcr.microsoft.com/playwright/mcp",
        "docker run -i mcp/puppeteer",
        "/usr/local/bin/playwright-mcp",
        "node /opt/node_modules/@playwright/mcp/cli.js",
    ],
)
def test_browser_is_detected_by_its_package_or_executable(command_line):
    assert mcpc.is_browser_command(tuple(command_line.split()))


@pytest.mark.parametrize(
    "command_line",
    [
        "npx server-filesystem /code/playwright-tests",
        "npx server-filesystem playwright-tests",
        "npx server-filesystem /code/playwright-mcp",
        "npx server-filesystem ./playwright-mcp",
        "mcp-server-git --repository=/code/playwright-mcp",
        "python /code/selenium-suite/server.py",
    ],
)
def test_substring_of_an_argument_does_not_indicate_a_browser(command_line):
    assert not mcpc.is_browser_command(tuple(command_line.split()))


@pytest.fixture
def browser_cli(cli_with_daemon, server):
    cli_with_daemon.configure(s=extend_args(server, "@playwright/mcp"))
    return cli_with_daemon


def test_write_after_other_agent_needs_session_name_or_session_start(browser_cli, recorder):
    shared_pid = call_write(browser_cli, env=build_agent_env("a"))["pid"]
    assert [row["type"] for row in list_sessions(browser_cli)] == ["persistent"]
    assert call_write(browser_cli, env=build_agent_env("b"))["pid"] == shared_pid
    for _ in range(2):
        hint = browser_cli(*WRITE, env=build_agent_env("a"), exit_code=2, kind="session_in_use").hint
        assert "--session NAME" in hint
        assert "mcpc session start s" in hint
    assert len(recorder.list_calls()) == 2
    assert call_write(browser_cli, "--session", "private", env=build_agent_env("a"))["pid"] != shared_pid
    browser_cli(*parse_printed_command(hint, "start"), env=build_agent_env("a"))
    assert call_write(browser_cli, env=build_agent_env("a"))["pid"] == shared_pid
    browser_cli(*WRITE, env=build_agent_env("b"), exit_code=2, kind="session_in_use")


def test_agent_that_only_started_browser_is_also_rejected(browser_cli):
    browser_cli("session", "start", "s", env=build_agent_env("a"))
    call_write(browser_cli, env=build_agent_env("b"))
    browser_cli(*WRITE, env=build_agent_env("a"), exit_code=2, kind="session_in_use")


def test_first_write_of_agent_claims_browser_with_warning(browser_cli):
    states = [call_write(browser_cli, env=build_agent_env(name)) for name in "aabbc"]
    assert len({state["pid"] for state in states}) == 1
    assert ["another agent" in state["stderr"] for state in states] == [False, False, True, False, True]


def test_script_and_listing_do_not_claim_browser(browser_cli):
    first_pid = call_write(browser_cli, env=build_agent_env("a"))["pid"]
    browser_cli("list-tools", "s", "--refresh", env=build_agent_env("b"))
    assert call_write(browser_cli)["pid"] == first_pid
    assert call_write(browser_cli, env=build_agent_env("a"))["pid"] == first_pid


def test_read_warns_and_does_not_claim_browser(browser_cli):
    call_write(browser_cli, env=build_agent_env("a"))
    assert "another agent" in call_read(browser_cli, env=build_agent_env("b"))["stderr"]
    assert call_write(browser_cli, env=build_agent_env("a"))["stderr"] == ""
    call_write(browser_cli, env=build_agent_env("b"))
    assert "another agent" in call_read(browser_cli, env=build_agent_env("a"))["stderr"]
    assert call_write(browser_cli, env=build_agent_env("b"))["stderr"] == ""


def test_agents_may_share_a_named_browser(browser_cli):
    assert (
        len({call_write(browser_cli, "--session", "shared", env=build_agent_env(name))["pid"] for name in "aba"}) == 1
    )


def test_agents_may_share_a_non_browser_server(cli_with_daemon, recorder):
    cli_with_daemon.configure(s={**extend_args(recorder, "playwright-tests"), "persistent": True})
    assert len({call_write(cli_with_daemon, env=build_agent_env(name))["pid"] for name in "aba"}) == 1
