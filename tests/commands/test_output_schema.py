"""A result that violates its tool's outputSchema is printed with a warning, and fails the command under --strict."""

import contextlib
import json

import pytest
from harness import CliRunner
from servers.data_setup import (
    SCHEMA,
    DataServer,
    build_error_result,
    build_json_result,
    build_request,
    parse_json_lines,
)
from servers.elicitation_setup import parse_call_id

import mcpc

OUTPUT_SCHEMA = {"type": "object", "properties": {"items": {"type": "array", "items": {"type": "integer"}}}}
VALID_DATA = {"items": [1]}
INVALID_DATA = {"items": ["2"]}
MESSAGE = "violates its outputSchema: 'structuredContent.items[0]' must be int, not \"2\""
CALL = ("call", "s", "get")
PAGINATE = (*CALL, "--paginate", "cursor=next", "-q", "items")
BATCH_INPUT = "".join(json.dumps(build_request(arguments=arguments)) + "\n" for arguments in ({}, {"cursor": "b"}))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = DataServer(tmp_path_factory.mktemp("server"))
    server.set_tools({"get": {"inputSchema": SCHEMA, "outputSchema": OUTPUT_SCHEMA}})
    return server


@pytest.fixture(scope="module")
def shared_cli(mcpc_command, server, tmp_path_factory):
    with contextlib.closing(CliRunner(mcpc_command, tmp_path_factory.mktemp("user"), use_daemon=True)) as cli:
        cli.configure(s=server.entry)
        yield cli


def set_structured_pages(server, pages_by_cursor):
    results = {key: {**build_json_result(page), "structuredContent": page} for key, page in pages_by_cursor.items()}
    server.set_results(results)


def assert_one_warning(result, message=MESSAGE):
    [line] = result.stderr.splitlines()
    assert line.startswith("warning: ")
    assert line.endswith(message)


def test_conforming_result_passes_strict_validation(shared_cli, server):
    set_structured_pages(server, {None: VALID_DATA})
    assert shared_cli(*CALL, "--strict").stderr == ""


def test_call_warns_and_fails_only_under_strict(cli, server):
    cli.configure(s=server.entry)
    set_structured_pages(server, {None: INVALID_DATA})
    result = cli(*CALL)
    assert result.parse_json() == INVALID_DATA
    assert_one_warning(result)
    strict_result = cli(*CALL, "--strict", exit_code=1, kind="invalid_output")
    assert strict_result.parse_json()["structuredContent"] == INVALID_DATA
    assert strict_result.message.endswith(MESSAGE)


def test_strict_failure_follows_the_query_output(shared_cli, server):
    set_structured_pages(server, {None: INVALID_DATA})
    assert shared_cli(*CALL, "--strict", "-q", "items", exit_code=1).parse_json() == ["2"]


def test_missing_structured_content_is_a_violation(shared_cli, server):
    server.set_data(VALID_DATA)
    assert_one_warning(shared_cli(*CALL), "it has no structuredContent")


def test_failed_result_is_not_validated(shared_cli, server):
    server.set_result(build_error_result("no such item"))
    stderr = shared_cli(*CALL, "--strict", exit_code=1).stderr
    assert "no such item" in stderr
    assert "outputSchema" not in stderr


def test_only_strict_validates_all_values(shared_cli, server):
    set_structured_pages(server, {None: {"items": [0] * mcpc.MAX_VALIDATED_VALUES + ["2"]}})
    assert shared_cli(*CALL, "-q", "items[0]").stderr == ""
    result = shared_cli(*CALL, "-q", "items[0]", "--strict", exit_code=1, kind="invalid_output")
    assert f"items[{mcpc.MAX_VALIDATED_VALUES}]" in result.message


def test_batch_warns_and_succeeds(shared_cli, server):
    set_structured_pages(server, {None: INVALID_DATA, "b": VALID_DATA})
    result = shared_cli("batch", input=BATCH_INPUT)
    assert [list(response) for response in parse_json_lines(result.stdout)] == [["result"], ["result"]]
    assert_one_warning(result)


def test_strict_batch_fails_only_the_line_with_the_violation(shared_cli, server):
    set_structured_pages(server, {None: VALID_DATA, "b": INVALID_DATA})
    result = shared_cli("batch", "--strict", input=BATCH_INPUT, exit_code=1)
    valid_response, invalid_response = parse_json_lines(result.stdout)
    assert "error" not in valid_response
    assert invalid_response["error"]["kind"] == "invalid_output"
    assert invalid_response["result"]["structuredContent"] == INVALID_DATA


def test_wait_validates_the_result_of_a_detached_call(shared_cli, server):
    set_structured_pages(server, {None: INVALID_DATA})
    call_id = parse_call_id(shared_cli(*CALL, "--detach"))
    assert_one_warning(shared_cli("wait", call_id))
    result = shared_cli("wait", call_id, "--strict", exit_code=1, kind="invalid_output")
    assert result.parse_json()["structuredContent"] == INVALID_DATA


def test_pagination_warns_once_for_equal_violations(shared_cli, server):
    set_structured_pages(server, {None: {**INVALID_DATA, "next": "b"}, "b": INVALID_DATA})
    result = shared_cli(*PAGINATE)
    assert result.parse_json() == ["2", "2"]
    assert_one_warning(result)


def test_strict_pagination_stops_at_the_invalid_page(shared_cli, server):
    set_structured_pages(server, {None: {**VALID_DATA, "next": "b"}, "b": {**INVALID_DATA, "next": "c"}})
    result = shared_cli(*PAGINATE, "--strict", exit_code=1, kind="invalid_output")
    assert result.parse_json() == [1]
    assert "cursor=b" in result.hint
