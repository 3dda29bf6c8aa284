"""`read` and `prompt`, and their short forms."""

import base64
import shlex
from pathlib import Path

import pytest
from servers.canned import CannedServer

BLOB_BYTES = bytes(range(256)) * 5000
BLOB_RESOURCE = {"uri": "demo://a", "mimeType": "application/pdf", "blob": base64.b64encode(BLOB_BYTES).decode()}


@pytest.fixture
def server(cli_without_daemon):
    with CannedServer() as server:
        cli_without_daemon.configure(s={"url": server.url})
        server.set_items("prompts/list", {"name": "review", "arguments": [{"name": "path", "required": True}]})
        server.results["prompts/get"] = {"messages": [{"role": "user", "content": {"type": "text", "text": "hi"}}]}
        server.results["resources/read"] = {"contents": [BLOB_RESOURCE]}
        yield server


def test_blob_over_one_mebibyte_is_written_to_pipe_unchanged(cli_without_daemon, server):
    assert cli_without_daemon("s", "demo://a").stdout_bytes == BLOB_BYTES


@pytest.mark.parametrize("flags", [("--output-dir", "saved"), ("--max-bytes", 1000)])
def test_blob_is_saved_with_output_dir_or_over_max_bytes(cli_without_daemon, server, flags):
    result = cli_without_daemon("read", "s", "demo://a", *flags)
    path, details = result.stdout.split(" ", 1)
    assert Path(path).read_bytes() == BLOB_BYTES
    assert details == f"(application/pdf, {len(BLOB_BYTES)} bytes)\n"
    if "--max-bytes" in flags:
        assert result.stderr.startswith("warning:")
        assert "1000 bytes" in result.stderr
    else:
        assert result.stderr == ""


def test_unknown_template_variable_is_rejected(cli_without_daemon, server):
    result = cli_without_daemon("read", "s", "demo://a{?page}", "pgae=2", exit_code=2, kind="invalid_arguments")
    assert "'pgae' (did you mean page?)" in result.message
    assert server.list_requests("resources/read") == []


@pytest.mark.parametrize(
    "name, argument, kind, expected_text",
    [
        ("reveiw", "path=x", "unknown_prompt", "'reveiw' (did you mean review?)"),
        ("review", "{}", "invalid_arguments", "missing required key 'path'"),
    ],
)
def test_invalid_prompt_is_rejected_unless_no_check(cli_without_daemon, server, name, argument, kind, expected_text):
    result = cli_without_daemon("prompt", "s", name, argument, exit_code=2, kind=kind)
    assert expected_text in result.message
    assert server.list_requests("prompts/get") == []
    assert cli_without_daemon("s", f"prompt/{name}", argument, "--no-check").stdout == "user: hi\n"
    assert server.list_requests("prompts/get")[0].form["params"]["name"] == name


def test_detach_is_rejected_for_resource(cli_with_daemon):
    cli_with_daemon.configure(s={"command": "absent"})
    result = cli_with_daemon("s", "demo://a", "--detach", exit_code=2, kind="invalid_usage")
    assert "--detach" in result.message
    assert "tool call" in result.message


def test_server_without_tools_lists_prompts_with_runnable_example(cli_without_daemon, server):
    inventory = cli_without_daemon("s").stdout
    assert "Tools" not in inventory
    example_arguments = shlex.split(inventory.splitlines()[-1])[1:]
    assert cli_without_daemon(*example_arguments).stdout == "user: hi\n"
    listing_result = cli_without_daemon("list-tools", "s")
    assert listing_result.stdout == ""
    assert listing_result.stderr == "note: server 's' lists no tools\n"
