"""Config entries of the servers that the benchmarks call."""

import json
import subprocess

from bench.timing import PYTHON
from harness import ROOT
from interop.real_servers import build_node_entry, build_python_entry

BENCH_DIRECTORY = ROOT / "tests" / "bench"
SCALABLE_SERVER_ARGV = [PYTHON, "-IS", str(BENCH_DIRECTORY / "scalable_server.py")]
EVERYTHING_ENTRY = build_node_entry("mcp-server-everything")
EVERYTHING_ARGV = [EVERYTHING_ENTRY["command"], *EVERYTHING_ENTRY["args"]]
ECHO_CALL = ("call", "everything", "echo", "message=hi")
ECHO_OUTPUT = b"Echo: hi"


def build_scalable_entry(name, item_count, page_size=10**6):
    return {
        "command": SCALABLE_SERVER_ARGV[0],
        "args": [*SCALABLE_SERVER_ARGV[1:], name, str(item_count), str(page_size)],
    }


def configure_core_servers(cli, **top_level_keys):
    """Configure six real servers in a Git repository, and cache their tool lists."""
    subprocess.run(["git", "init", "-q", cli.cwd], check=True)
    cli.configure(
        everything=EVERYTHING_ENTRY,
        filesystem=build_node_entry("mcp-server-filesystem", cli.cwd),
        memory=build_node_entry("mcp-server-memory"),
        playwright=build_node_entry("playwright-mcp"),
        git=build_python_entry("mcp-server-git"),
        time=build_python_entry("mcp-server-time"),
    )
    cli.config.write_text(json.dumps({**json.loads(cli.config.read_text()), **top_level_keys}))
    cli("--refresh")
