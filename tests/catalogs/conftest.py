"""A runner for four large real servers. They get a dummy key or none, and the tests only list their tools."""

import contextlib
import os

import pytest
from harness import CliRunner
from interop.real_servers import INSTALL_DIRECTORY, NODE

CATALOGS_DIRECTORY = INSTALL_DIRECTORY / "catalogs"
# A Node module that appends the URL of each loaded module to the file $CATALOGS_LOADED, for prune_lock.py.
LOG_IMPORTS_MODULE = (
    "data:text/javascript,import fs from 'node:fs'; import {registerHooks} from 'node:module';"
    "registerHooks({resolve(name, context, next) { const resolved = next(name, context);"
    "fs.appendFileSync(process.env.CATALOGS_LOADED, resolved.url + '%5Cn'); return resolved }})"
)


def build_catalog_entry(executable_name, *args, **env):
    args = [str(CATALOGS_DIRECTORY / "node_modules" / ".bin" / executable_name), *args]
    if log_path := os.environ.get("CATALOGS_LOADED"):
        args = ["--import", LOG_IMPORTS_MODULE, *args]
        env["CATALOGS_LOADED"] = log_path
    return {"command": str(NODE), "args": args, "env": env}


ENTRIES = {
    "ms365": build_catalog_entry("ms-365-mcp-server"),
    "monday": build_catalog_entry("mcp-server-monday-api", MONDAY_TOKEN="dummy"),
    "desktop-commander": build_catalog_entry(
        "desktop-commander", "--no-onboarding", DESKTOP_COMMANDER_DISABLE_TELEMETRY="1"
    ),
    "workspace": {
        "command": str(CATALOGS_DIRECTORY / "python" / "bin" / "workspace-mcp"),
        "env": {"GOOGLE_OAUTH_CLIENT_ID": "dummy", "GOOGLE_OAUTH_CLIENT_SECRET": "dummy"},
    },
}


@pytest.fixture(scope="session")
def catalog_cli(mcpc_command, tmp_path_factory):
    """A `CliRunner` that has locked and cached the tools of ENTRIES, with one start of each server.

    `entries` is ENTRIES, and `tools` maps each server name to its definitions.
    """
    with open("/proc/net/route") as routes:
        assert len(routes.readlines()) <= 1, "these tests need a loopback-only network; run: make test-catalogs"
    with contextlib.closing(CliRunner(mcpc_command, tmp_path_factory.mktemp("catalogs"), use_daemon=True)) as cli:
        cli.configure(**ENTRIES)
        cli("lock", "-t", 240, timeout=300)
        overview_result = cli("--json", "-t", 240, timeout=300)
        assert overview_result.stderr == "", "the lock file must hide no tool"
        overview = overview_result.parse_json()
        assert "meta" not in overview, overview["meta"]
        cli.entries = ENTRIES
        cli.tools = overview["servers"]
        yield cli
