"""Each pinned real server has the same lock entry in two home and project directories."""

import json

from interop.real_servers import (
    LEGACY_BIN,
    build_duckdb_entry,
    build_memory_entry,
    build_node_entry,
    build_python_entry,
)

DUMMY_KEY = "Dummy-key-0123456789"
# For each online service: its executable, then the variables that it requires.
SERVICES = {
    "github": ("mcp-server-github", "GITHUB_PERSONAL_ACCESS_TOKEN"),
    "gitlab": ("mcp-server-gitlab", "GITLAB_PERSONAL_ACCESS_TOKEN"),
    "slack": ("mcp-server-slack", "SLACK_BOT_TOKEN", "SLACK_TEAM_ID"),
    "google-maps": ("mcp-server-google-maps", "GOOGLE_MAPS_API_KEY"),
    "notion": ("notion-mcp-server", "NOTION_TOKEN"),
    "hubspot": ("mcp-hubspot", "PRIVATE_APP_ACCESS_TOKEN"),
    "brave": ("brave-search-mcp-server", "BRAVE_API_KEY"),
    "tavily": ("tavily-mcp", "TAVILY_API_KEY"),
}


def build_interop_entries(project):
    """Return the entries of the servers that tests/interop pins, with their files in `project`."""
    service_entries = {
        name: {**build_node_entry(executable_name), "env": dict.fromkeys(variables, DUMMY_KEY)}
        for name, (executable_name, *variables) in SERVICES.items()
    }
    return {
        **service_entries,
        "everything": build_node_entry("mcp-server-everything"),
        "filesystem": build_node_entry("mcp-server-filesystem", project),
        "memory": build_memory_entry(project / "memory.json"),
        "thinking": build_node_entry("mcp-server-sequential-thinking"),
        "playwright": build_node_entry("playwright-mcp", "--headless"),
        "chrome": {
            **build_node_entry("chrome-devtools-mcp", "--headless", "--no-usage-statistics", "--no-performance-crux"),
            "env": {"CHROME_DEVTOOLS_MCP_NO_USAGE_STATISTICS": "1", "CHROME_DEVTOOLS_MCP_NO_UPDATE_CHECKS": "1"},
        },
        "git": build_python_entry("mcp-server-git"),
        "time": build_python_entry("mcp-server-time"),
        "duckdb": build_duckdb_entry(project / "data.duckdb"),
        # This server joins a set of strings into a description, in an order that depends on the hash seed.
        "shell": {
            "command": str(LEGACY_BIN / "cli-mcp-server"),
            "env": {"ALLOWED_DIR": str(project), "PYTHONHASHSEED": "0"},
        },
    }


def test_real_servers_locked_in_two_homes_give_identical_files(catalog_cli, cli_without_daemon):
    first_project = catalog_cli.tmp / "project"
    first_project.mkdir()
    first_lock_path = first_project / "mcpc.lock"
    first_lock_path.write_bytes((catalog_cli.cwd / "mcpc.lock").read_bytes())  # saves a start of the large servers
    config_path = first_project / "servers.json"
    config_path.write_text(json.dumps({"mcpServers": build_interop_entries(first_project)}))
    catalog_cli("lock", "--config", config_path, "--no-daemon", "-t", 240, cwd=first_project, timeout=600)

    second_project = cli_without_daemon.cwd
    entries = {**catalog_cli.entries, **build_interop_entries(second_project)}
    cli_without_daemon.configure(**entries)
    cli_without_daemon("lock", "-t", 240, timeout=600)

    lock_text = (second_project / "mcpc.lock").read_text()
    assert lock_text.split("\n") == first_lock_path.read_text().split("\n")
    locked_servers = json.loads(lock_text)["servers"]
    assert locked_servers.keys() == entries.keys()
    assert all(entry["tools"] for entry in locked_servers.values())
    assert "${PROJECT}/data.duckdb" in locked_servers["duckdb"]["instructions"]
    assert DUMMY_KEY not in lock_text
