"""Selecting, saving, uploading and paginating under --restricted, against server-everything and server-filesystem."""

import base64
import json

import pytest
from harness import CliRunner
from interop.real_servers import build_node_entry
from servers.data_setup import parse_suggested_arguments


@pytest.fixture(scope="module")
def shared_cli(mcpc_command, tmp_path_factory):
    cli = CliRunner(mcpc_command, tmp_path_factory.mktemp("user"), use_daemon=True)
    cli.configure(e=build_node_entry("mcp-server-everything"), files=build_node_entry("mcp-server-filesystem", cli.cwd))
    yield cli
    cli.close()


def call_tool(cli, *arguments):
    """Run a restricted call, and assert that it prints less than 1 KB."""
    result = cli("--restricted", "call", *arguments)
    assert len(result.stdout + result.stderr) < 1000
    return result


def test_query_selects_from_structured_content(shared_cli):
    result = call_tool(shared_cli, "e", "get-structured-content", "location=Chicago", "-q", "type(temperature)")
    assert result.stdout == "number\n"


def test_image_is_saved_and_uploaded(shared_cli):
    call_tool(shared_cli, "e", "get-tiny-image", "--save", "logo.png")
    image_bytes = (shared_cli.cwd / "logo.png").read_bytes()
    assert image_bytes.startswith(b"\x89PNG\r\n\x1a\n")
    call_tool(shared_cli, "files", "write_file", f"path={shared_cli.cwd / 'logo.txt'}", "content@base64=logo.png")
    assert (shared_cli.cwd / "logo.txt").read_bytes() == base64.b64encode(image_bytes)
    call_tool(shared_cli, "files", "read_media_file", f"path={shared_cli.cwd / 'logo.png'}", "--save", "copy.png")
    assert (shared_cli.cwd / "copy.png").read_bytes() == image_bytes


def test_one_field_is_selected_from_a_large_result(shared_cli):
    path = shared_cli.cwd / "large.json"
    path.write_text(json.dumps({"rows": [{"id": index, "text": "x" * 80} for index in range(20_000)]}))
    arguments = ("files", "read_text_file", f"path={path}")
    assert call_tool(shared_cli, *arguments, "-q", "rows[-1].id").stdout == "19999\n"
    result = shared_cli("--restricted", "call", *arguments, "--max-bytes", 500)
    rows = shared_cli(*parse_suggested_arguments(result.stdout, "jmespath")).parse_json()
    assert [row["id"] for row in rows] == [0, 1, 2]


def test_filtered_pages_are_the_input_of_another_tool(shared_cli):
    paths = [str(shared_cli.cwd / f"page{index}.json") for index in range(10)]
    for index, next_path in enumerate([*paths[1:], None]):
        items = [{"id": 100 * index + offset, "open": offset == 7} for offset in range(100)]
        (shared_cli.cwd / f"page{index}.json").write_text(json.dumps({"items": items, "next": next_path}))
    expression = "items[?open].{server: 'e', tool: 'echo', arguments: {message: to_string(id)}}"
    flags = ("--paginate", "path=next", "-q", expression, "--save", "calls.json")
    call_tool(shared_cli, "files", "read_text_file", f"path={paths[0]}", *flags)
    lines = shared_cli("--restricted", "batch", "calls.json", "--text").stdout.splitlines()
    assert [int(line.split()[-1]) for line in lines] == list(range(7, 1000, 100))


def test_dry_run_writes_no_file(shared_cli):
    path = shared_cli.cwd / "unwritten.txt"
    result = call_tool(shared_cli, "files", "write_file", f"path={path}", "content=1", "--dry-run")
    assert result.parse_json() == {"path": str(path), "content": "1"}
    assert not path.exists()
