"""Paths of the real servers that `make interop` installs, and config entries for them."""

import contextlib
import json
import os
import re
import shlex

from harness import ROOT, SERVERS, find_free_port, run_server

INSTALL_DIRECTORY = ROOT / ".interop"
NODE_BIN = INSTALL_DIRECTORY / "node_modules" / ".bin"
NODE = NODE_BIN / "node"
MODERN_BIN = INSTALL_DIRECTORY / "modern" / "bin"  # the Python SDK 2, mcp-server-time, mcp-server-git
LEGACY_BIN = INSTALL_DIRECTORY / "legacy" / "bin"  # the Python SDK 1, cli-mcp-server
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1 , EXCLUDE localhost",
    *["--no-sandbox"] * (os.getuid() == 0),
]


def build_node_entry(name, *args):
    return {"command": str(NODE), "args": [str(NODE_BIN / name), *map(str, args)]}


def build_python_entry(name, *args):
    return {"command": str(MODERN_BIN / name), "args": list(map(str, args))}


def build_duckdb_entry(database_path):
    entry = build_python_entry("mcp-server-motherduck", "--db-path", database_path, "--read-write")
    return {**entry, "env": {"FASTMCP_CHECK_FOR_UPDATES": "off"}}


def build_skills_entry(directory=SERVERS / "skills"):
    """Return the entry of a FastMCP server that publishes the skills in `directory`."""
    entry = build_python_entry("python", SERVERS / "skills_fastmcp.py", directory)
    return {**entry, "env": {"FASTMCP_CHECK_FOR_UPDATES": "off"}}


def build_memory_entry(store_path):
    return {**build_node_entry("mcp-server-memory"), "env": {"MEMORY_FILE_PATH": str(store_path)}}


def build_entity_json(name):
    """Return the arguments of server-memory's `create_entities` for one entity, as JSON."""
    return json.dumps({"entities": [{"name": str(name), "entityType": "number", "observations": []}]})


def read_entity_numbers(cli):
    """Return the entity names of the server `memory` as sorted integers."""
    return sorted(int(entity["name"]) for entity in cli("call", "memory", "read_graph").parse_json()["entities"])


def build_claude_env(session_id, **variables):
    """Return the variables that Claude Code sets for the agent `session_id`, plus `variables`."""
    return {"CLAUDECODE": "1", "CLAUDE_CODE_SESSION_ID": session_id, **variables}


def parse_hint_arguments(hint, subcommand):
    """Return the arguments of the `mcpc --restricted session SUBCOMMAND` command that `hint` suggests."""
    match = re.search(rf"(?m)mcpc (--restricted session {subcommand} .*)$", hint)
    assert match, hint
    return shlex.split(match[1])


SDK_SERVER = {"command": str(MODERN_BIN / "python"), "args": [str(SERVERS / "sdk_server.py")]}
# server-everything has no option for the bind address, and would listen on every interface.
BIND_LOOPBACK_MODULE = (
    "data:text/javascript,import net from 'node:net'; const listen = net.Server.prototype.listen;"
    "net.Server.prototype.listen = function (port, ready) { return listen.call(this, port, '127.0.0.1', ready) }"
)


@contextlib.contextmanager
def run_everything_server(transport, port=None):
    """Run server-everything on `port` or a free port, and yield its URL. `transport` is "sse" or "streamableHttp"."""
    port = port or find_free_port()
    argv = [NODE, "--import", BIND_LOOPBACK_MODULE, NODE_BIN / "mcp-server-everything", transport]
    with run_server(argv, port, env={"PORT": str(port)}):
        yield f"http://127.0.0.1:{port}/{'sse' if transport == 'sse' else 'mcp'}"


@contextlib.contextmanager
def run_sdk_http_server():
    """Run sdk_server.py over HTTP and yield its URL."""
    port = find_free_port()
    with run_server([SDK_SERVER["command"], *SDK_SERVER["args"], port], port, env={}):
        yield f"http://127.0.0.1:{port}/mcp"
