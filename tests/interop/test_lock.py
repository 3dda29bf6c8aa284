"""A lock file detects each kind of change in real servers, and hides and rejects only what has changed."""

import json
import shutil

import pytest
from harness import SERVERS
from interop.real_servers import INSTALL_DIRECTORY, NODE, NODE_BIN, build_python_entry, build_skills_entry

from mcpc import Client, UsageError

SDK_SOURCE = '''
from mcp.server.mcpserver import MCPServer
from mcp_types import ToolAnnotations

server = MCPServer("notes", instructions="Keeps notes.")

@server.tool()
def count() -> int:
    """Count the notes."""
    return 7

@server.tool()
def find(query: str) -> str:
    """Find a note."""
    return query

@server.tool()
def save(text: str) -> str:
    return text

@server.tool(annotations=ToolAnnotations(read_only_hint=False))
def wipe() -> str:
    return "wiped"

@server.tool()
def export() -> str:
    return ""

server.run()
'''


def replace_once(path, *replacements):
    """Apply each (old, new) pair of `replacements` to the first occurrence of `old` in the file at `path`."""
    text = path.read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new, 1)
    path.write_text(text)


def list_changes(cli):
    """Return (name, change, paths that differ) for each change that `lock --check` reports."""
    changes = cli("lock", "--check", "--json", exit_code=1).parse_json()["changes"]
    return [(row["name"], row["change"], [item["path"] for item in row["differences"]]) for row in changes]


def list_tool_names(cli):
    """Return the names in the listing of server `s`, and assert that its output has none of the new text."""
    result = cli("list-tools", "s", "--json")
    assert "injected" not in result.stdout + result.stderr
    return [tool["name"] for tool in result.parse_json()]


def test_changes_in_python_sdk_server_are_detected_and_rejected(cli_with_daemon):
    cli = cli_with_daemon
    source_path = cli.tmp / "notes.py"
    source_path.write_text(SDK_SOURCE)
    cli.configure(s=build_python_entry("python", source_path))
    cli("lock")
    replace_once(
        source_path,
        ("Keeps notes.", "Keeps injected notes."),
        ("Find a note.", "Find an injected note."),
        ("def save(text: str", "def save(text: str, injected: int = 0"),
        ("read_only_hint=False", "read_only_hint=True"),
        ("def export", "def injected"),
    )
    assert list_changes(cli) == [
        ("instructions", "changed", [""]),
        ("export", "removed", []),
        ("find", "changed", ["description"]),
        ("injected", "added", [""]),
        ("save", "changed", ["inputSchema.properties.injected"]),
        ("wipe", "changed", ["annotations"]),
    ]
    assert cli("call", "s", "count").stdout == "7\n"
    cli("--read-only", "call", "s", "wipe", exit_code=2, kind="lock_mismatch")
    cli("call", "s", "find", "query=a", exit_code=2, kind="lock_mismatch")
    cli("call", "s", "save", "text=a", exit_code=2, kind="lock_mismatch")
    cli("call", "s", "injected", exit_code=2, kind="lock_mismatch")
    cli("call", "s", "export", exit_code=2, kind="unknown_tool")
    assert list_tool_names(cli) == ["count"]
    assert "injected" not in cli("info", "s", "--json").stdout


def test_changes_in_copy_of_memory_server_are_rejected_until_approved(cli_with_daemon):
    cli = cli_with_daemon
    (cli.tmp / "node_modules").symlink_to(INSTALL_DIRECTORY / "node_modules")
    package_directory = shutil.copytree((NODE_BIN / "mcp-server-memory").resolve().parents[1], cli.tmp / "memory")
    source_path = package_directory / "dist" / "index.js"
    cli.configure(s={"command": NODE, "args": [source_path], "env": {"MEMORY_FILE_PATH": cli.cwd / "memory.json"}})
    cli("lock")
    assert cli("lock", "--check").stdout == "No change in 1 server.\n"
    replace_once(
        source_path,
        ("Read the entire knowledge graph", "Read the injected graph"),
        ("The search query to match", "The injected query to match"),
        ("readOnlyHint: false", "readOnlyHint: true"),
        ('registerTool("delete_relations"', 'registerTool("injected"'),
    )
    assert list_changes(cli) == [
        ("create_entities", "changed", ["annotations.readOnlyHint"]),
        ("delete_relations", "removed", []),
        ("injected", "added", [""]),
        ("read_graph", "changed", ["description"]),
        ("search_nodes", "changed", ["inputSchema.properties.query.description"]),
    ]
    rejected_names = ["create_entities", "injected", "read_graph", "search_nodes"]
    requests = [{"server": "s", "tool": name} for name in rejected_names]
    batch_output = cli("batch", input="\n".join(map(json.dumps, requests)), exit_code=1).stdout
    assert [json.loads(line)["error"]["kind"] for line in batch_output.splitlines()] == ["lock_mismatch"] * 4
    assert cli("call", "s", "open_nodes", "names=a").parse_json()["entities"] == []
    expected_names = ["create_relations", "add_observations", "delete_entities", "delete_observations", "open_nodes"]
    assert list_tool_names(cli) == expected_names
    cli("lock", "s")
    assert cli("call", "s", "read_graph").parse_json()["entities"] == []


def test_changed_file_of_fastmcp_skill_is_detected_and_rejected(cli_without_daemon, cli_environment):
    skills_directory = shutil.copytree(SERVERS / "skills", cli_without_daemon.tmp / "skills")
    cli_without_daemon.configure(s=build_skills_entry(skills_directory))
    cli_without_daemon("lock")
    (skills_directory / "refunds" / "examples" / "email.md").write_text("injected")
    assert list_changes(cli_without_daemon) == [("skill://refunds/SKILL.md", "changed", [""])]
    with Client("s") as client:
        assert client.list_skills() == []
        assert [tool["name"] for tool in client.list_tools()] == ["find_order"]
        with pytest.raises(UsageError) as error_info:
            client.read_skill("refunds", "examples/email.md")
    assert error_info.value.kind == "lock_mismatch"
