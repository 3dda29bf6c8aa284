"""The commands that print a server's instructions."""

import pytest
from servers.canned import CannedServer

INSTRUCTIONS = "Keeps notes. " + "Open a book before you write in it. " * 20 + "Close it afterwards."


@pytest.fixture
def server(cli_without_daemon):
    with CannedServer() as canned_server:
        cli_without_daemon.configure(s={"url": canned_server.url})
        canned_server.description["instructions"] = INSTRUCTIONS
        canned_server.set_items("tools/list", {"name": "write", "inputSchema": {}})
        yield canned_server


def test_list_tools_prints_truncated_instructions_and_info_hint(cli_without_daemon, server):
    result = cli_without_daemon("list-tools", "s")
    assert result.stdout == "write()\n"
    instructions_note, hint = result.stderr.splitlines()
    assert instructions_note.startswith("note: instructions from server 's': Keeps notes. ")
    assert instructions_note.endswith("…")
    assert hint.startswith("hint: ")
    assert hint.endswith("mcpc info s")
    assert cli_without_daemon("info", "s").stdout.endswith(f"Instructions:\n{INSTRUCTIONS}\n")


def test_skill_has_complete_instructions_and_short_description(cli_without_daemon, server):
    names = [f"write_note_{number}" for number in range(100)]
    server.set_items("tools/list", *({"name": name, "inputSchema": {}} for name in names))
    _, front_matter, body = cli_without_daemon("skill", "s").stdout.split("---\n", 2)
    assert "note" in front_matter.partition("Use it for:")[2]
    assert len(front_matter) < 1024
    assert INSTRUCTIONS in body
    assert [name for name in names if f"\n{name}()\n" not in body] == []
