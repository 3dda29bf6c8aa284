"""No part of a result or an error is lost: structured content, error data, URLs, and blocks next to a malformed one."""

import json
import re

import pytest
from commands.result_builders import build_text_block, configure_result_server
from servers.canned import CannedServer

from mcpc import (
    Tool,
    build_server_error,
    find_hidden_structured_content,
    render_result,
    to_single_line,
    truncate_keeping_urls,
)

LONG_URL = "https://example.com/authorize?state=" + "a1" * 400 + "&end=1"
INVALID_IMAGE = {"type": "image", "data": "not base64!", "mimeType": "image/png"}


def render_result_text(result):
    return "".join(render_result(result, lambda extension, data: f"saved{extension}", False, []))


class FailingServer(CannedServer):
    """Responds to tools/call with the JSON-RPC error in `error`, under the HTTP status in `status`."""

    error = None
    status = 200

    def serve(self, request):
        if self.error and request.form["method"] == "tools/call":
            return self.status, {"jsonrpc": "2.0", "id": request.form["id"], "error": self.error}
        return super().serve(request)


@pytest.fixture
def server(cli_without_daemon):
    with FailingServer() as server:
        server.set_items("tools/list", {"name": "any", "inputSchema": {}})
        cli_without_daemon.configure(s={"url": server.url})
        yield server


@pytest.mark.parametrize(
    "block_texts, structured_content",
    [
        (["Processed 3 items"], {"processed": 3, "failed": 3}),
        (["processed 3, failed 0"], {"processed": 0, "failed": 3}),
        (["3"], {"failed": 3}),
        (['{"processed": 3}'], {"processed": 3, "failed": 3}),
        (['{"count": "3"}'], {"count": 3}),
        (['{"deleted": 1}'], {"deleted": True}),
        (['{"flags": [false]}'], {"flags": [0]}),
        (['{"id": 9007199254740992}'], {"id": 9007199254740993}),
        (["[1, 2]"], {"result": [2, 1]}),
        (["a"], {"result": ["a", "b"]}),
        (["Done"], {"cursor": None}),
        (["Done"], False),
    ],
    ids=str,
)
def test_structured_content_that_differs_from_text_is_shown(block_texts, structured_content):
    result = {"content": list(map(build_text_block, block_texts)), "structuredContent": structured_content}
    assert find_hidden_structured_content(result) == structured_content


@pytest.mark.parametrize(
    "block_texts, structured_content",
    [
        (['{"b": 2,\n "a": [true]}'], {"a": [True], "b": 2}),
        (["Summary", '{"a": 1}'], {"a": 1}),
        (["3"], {"result": 3}),
        (["3.0"], {"result": 3}),
        (["a", "b"], {"result": ["a", "b"]}),
        (["file text"], {"content": "file text"}),
    ],
    ids=str,
)
def test_structured_content_that_equals_text_is_not_repeated(block_texts, structured_content):
    result = {"content": list(map(build_text_block, block_texts)), "structuredContent": structured_content}
    assert find_hidden_structured_content(result) is None


@pytest.mark.parametrize(
    "block",
    [
        INVALID_IMAGE,
        {"type": "image", "data": "é"},
        {"type": "image", "data": 5, "mimeType": []},
        {"type": "text"},
        {"type": "text", "text": {"a": 1}},
        {"type": "resource", "resource": "x"},
        {"type": "resource", "resource": {"blob": "A"}},
        {"type": "resource_link", "uri": 5},
        {"type": ["text"]},
        None,
        7,
        ["nested"],
    ],
    ids=str,
)
def test_malformed_block_does_not_hide_other_blocks(block):
    blocks = [build_text_block("first"), block, build_text_block("last")]
    messages = [{"content": content} for content in blocks]
    for result in ({"content": blocks}, {"contents": blocks}, {"messages": messages}):
        output_lines = render_result_text(result).splitlines()
        assert output_lines[0].endswith("first")
        assert output_lines[-1].endswith("last")


@pytest.mark.parametrize("content", ["hello", ["hello"], build_text_block("hello")], ids=str)
@pytest.mark.parametrize("other_fields", [{}, {"structuredContent": {"count": 1}}], ids=str)
def test_content_that_is_not_an_array_of_blocks_is_printed(content, other_fields):
    assert "hello" in render_result_text({"content": content, **other_fields})


def test_prompt_message_that_is_a_string_is_printed():
    assert "hello" in render_result_text({"messages": ["hello", {"role": "user", "content": build_text_block("a")}]})


def test_resource_part_that_is_a_string_is_printed(cli_without_daemon, server):
    server.results["resources/read"] = {"contents": ["first", {"uri": "x://a", "text": "last"}]}
    assert cli_without_daemon("read", "s", "x://a").stdout.split() == ["first", "last"]


def test_invalid_block_exits_1_after_all_other_output(cli_without_daemon, server):
    blocks = [build_text_block("first"), INVALID_IMAGE, build_text_block("last")]
    server.results["tools/call"] = {"content": blocks, "structuredContent": {"failed": 3}}
    result = cli_without_daemon("call", "s", "any", "{}", exit_code=1)
    assert result.stdout.splitlines()[::2] == ["first", "last"]
    assert '{"failed":3}' in result.stderr
    assert re.search(r"^error: .*base64", result.stderr, re.MULTILINE)


@pytest.mark.parametrize("flags", [[], ["--parallel", 3]], ids=["serial", "parallel"])
def test_batch_text_continues_after_invalid_block(cli_without_daemon, recorder, flags):
    configure_result_server(cli_without_daemon, recorder)
    block_lists = [["first"], [INVALID_IMAGE, "second"], [{"type": "text", "text": "\ud800"}], ["last"]]
    requests = [
        {"server": "s", "tool": "any", "arguments": {"result": {"content": content}}} for content in block_lists
    ]
    batch_input = "\n".join(map(json.dumps, requests))
    output_lines = cli_without_daemon("batch", "--text", *flags, input=batch_input, exit_code=1).stdout.splitlines()
    assert output_lines[0] == "1: first"
    assert "2 failed (1): second" in output_lines
    assert output_lines[-1] == "4: last"


@pytest.mark.parametrize(
    "error_data, status",
    [
        ({"rows": [{"id": index} for index in range(3000)]}, 200),
        ("x" * 9000, 400),
        ([], 200),
        (0, 200),
        ({"a": 1}, 500),
    ],
    ids=["object", "string", "empty", "zero", "http-500"],
)
def test_json_error_has_complete_data(cli_without_daemon, server, error_data, status):
    server.error = {"code": -32000, "message": "failed", "data": error_data}
    server.status = status
    error = cli_without_daemon("call", "s", "any", "{}", exit_code=1, kind="server_error").error
    assert error.get("code") == -32000
    assert error.get("data") == error_data


def test_batch_error_has_complete_data(cli_without_daemon, server):
    server.error = {"code": -32000, "message": "failed", "data": {"detail": "x" * 9000}}
    response = cli_without_daemon("batch", input='{"server": "s", "tool": "any"}', exit_code=1).parse_json()
    assert response["error"]["kind"] == "server_error"
    assert response["error"]["data"] == server.error["data"]


@pytest.mark.parametrize("prefix_length", [0, 280, 3990, 6000])
def test_server_error_keeps_complete_url(prefix_length):
    text_with_url = f"{'word ' * (prefix_length // 5)}{LONG_URL} and more text"
    assert LONG_URL in build_server_error({"code": 1, "message": text_with_url}).message
    assert LONG_URL in build_server_error({"code": 1, "message": "failed", "data": {"hint": text_with_url}}).message


def test_error_without_code_keeps_url_in_data():
    assert LONG_URL in build_server_error({"message": "failed", "data": {"url": LONG_URL}}).message


@pytest.mark.parametrize("truncate_text", [to_single_line, truncate_keeping_urls])
@pytest.mark.parametrize("scheme", ["https", "HTTPS", "vscode", "s3"])
def test_truncation_never_splits_url(truncate_text, scheme):
    url = f"{scheme}://example.com/{'a' * 60}/end"
    for text_with_url in (f"{url} and more", f"open {url} and more", f'{{"url":"{url}","more":1}}'):
        for max_length in range(25, len(text_with_url)):
            truncated_text = truncate_text(text_with_url, max_length)
            assert "://" not in truncated_text or url in truncated_text


def test_tool_line_never_splits_url():
    line = Tool({"name": "t", "description": f"{LONG_URL} documents it", "inputSchema": {}}).format_line(699, 64)
    assert "://" not in line or LONG_URL in line


def test_startup_failure_keeps_complete_url(cli_without_daemon, recorder):
    (recorder.directory / "fail").write_text(f"To log in, open {LONG_URL} in a browser")
    cli_without_daemon.configure(s=recorder.entry)
    assert LONG_URL in cli_without_daemon("list-tools", "s", exit_code=3).stderr
    overview_result = cli_without_daemon(exit_code=None)
    assert LONG_URL in overview_result.stdout + overview_result.stderr
