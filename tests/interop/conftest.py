"""Runners whose catalog caches hold the tools of real servers. `tools` maps each server name to its definitions.

The tests only list the tools of the browser servers, so no browser starts. The same applies to the servers of
online services, which get a dummy key and make no network request.
"""

import contextlib

import pytest
from harness import CliRunner
from interop.real_servers import build_memory_entry, build_node_entry, build_python_entry


def yield_runner_with_catalogs(mcpc_command, directory, **entries):
    with contextlib.closing(CliRunner(mcpc_command, directory, use_daemon=True)) as cli:
        cli.configure(**entries)
        overview = cli("--json", "-t", 120, timeout=180).parse_json()
        assert "meta" not in overview
        cli.tools = overview["servers"]
        yield cli


def build_service_entry(executable_name, *key_variables):
    return {**build_node_entry(executable_name), "env": dict.fromkeys(key_variables, "dummy")}


@pytest.fixture(scope="module")
def core_cli(mcpc_command, tmp_path_factory):
    """The six servers of the tables in docs/performance.md."""
    directory = tmp_path_factory.mktemp("core")
    yield from yield_runner_with_catalogs(
        mcpc_command,
        directory,
        everything=build_node_entry("mcp-server-everything"),
        filesystem=build_node_entry("mcp-server-filesystem", directory / "work"),
        memory=build_memory_entry(directory / "memory.json"),
        playwright=build_node_entry("playwright-mcp", "--headless"),
        git=build_python_entry("mcp-server-git"),
        time=build_python_entry("mcp-server-time"),
    )


@pytest.fixture(scope="module")
def devtools_cli(mcpc_command, tmp_path_factory):
    """chrome-devtools and sequential-thinking."""
    yield from yield_runner_with_catalogs(
        mcpc_command,
        tmp_path_factory.mktemp("devtools"),
        chrome={
            **build_node_entry("chrome-devtools-mcp", "--headless", "--no-usage-statistics", "--no-performance-crux"),
            "env": {"CHROME_DEVTOOLS_MCP_NO_USAGE_STATISTICS": "1", "CHROME_DEVTOOLS_MCP_NO_UPDATE_CHECKS": "1"},
        },
        thinking=build_node_entry("mcp-server-sequential-thinking"),
    )


@pytest.fixture(scope="module")
def services_cli(mcpc_command, tmp_path_factory):
    """The online services on which the search ranking may be tuned."""
    entries = {
        "github": build_service_entry("mcp-server-github", "GITHUB_PERSONAL_ACCESS_TOKEN"),
        "gitlab": build_service_entry("mcp-server-gitlab", "GITLAB_PERSONAL_ACCESS_TOKEN"),
        "slack": build_service_entry("mcp-server-slack", "SLACK_BOT_TOKEN", "SLACK_TEAM_ID"),
        "google-maps": build_service_entry("mcp-server-google-maps", "GOOGLE_MAPS_API_KEY"),
    }
    yield from yield_runner_with_catalogs(mcpc_command, tmp_path_factory.mktemp("services"), **entries)


@pytest.fixture(scope="module")
def held_out_cli(mcpc_command, tmp_path_factory):
    """The online services on which the search ranking must not be tuned."""
    yield from yield_runner_with_catalogs(
        mcpc_command,
        tmp_path_factory.mktemp("held-out"),
        notion=build_service_entry("notion-mcp-server", "NOTION_TOKEN"),
        hubspot=build_service_entry("mcp-hubspot", "PRIVATE_APP_ACCESS_TOKEN"),
        brave=build_service_entry("brave-search-mcp-server", "BRAVE_API_KEY"),
        tavily=build_service_entry("tavily-mcp", "TAVILY_API_KEY"),
    )
