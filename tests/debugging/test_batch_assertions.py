"""The keys `expect` and `expectError` of a batch request."""

import json

import pytest
from debugging.stderr_steps import FAILURE_STEP, build_stderr_entry, build_write_request, encode_batch
from servers.rpc import build_text_result

DATA_STEP = {"result": build_text_result('{"count": 2, "items": [], "name": ""}')}
RPC_ERROR_STEP = {"error": {"code": -32602, "message": "bad item"}}
# For each case: the request, and the kind of its error, or None if it passes.
CASES = {
    "true": (build_write_request(DATA_STEP, expect="count == `2`"), None),
    "false": (build_write_request(DATA_STEP, expect="count == `3`"), "assertion_failed"),
    "misquoted string": (build_write_request(DATA_STEP, expect='name != ""'), "assertion_failed"),
    "misquoted boolean": (build_write_request(DATA_STEP, expect="success == true"), "assertion_failed"),
    "absent key": (build_write_request(DATA_STEP, expect="error == null"), None),
    "null": (build_write_request(DATA_STEP, expect="missing"), "assertion_failed"),
    "zero": (build_write_request(DATA_STEP, expect="length(items)"), "assertion_failed"),
    "empty array": (build_write_request(DATA_STEP, expect="items"), "assertion_failed"),
    "empty string": (build_write_request(DATA_STEP, expect="name"), "assertion_failed"),
    "type error": (build_write_request(DATA_STEP, expect="length(count)"), "assertion_failed"),
    "before jmespath": (build_write_request(DATA_STEP, expect="count", jmespath="items"), None),
    "text": (build_write_request(expect="@ == 'done'"), None),
    "no content": (build_write_request({"result": {"content": []}}, expect="@"), "assertion_failed"),
    "empty expression": (build_write_request(expect=""), "invalid_query"),
    "boolean expression": (build_write_request(expect=False), "invalid_batch_line"),
    "misspelled key": (build_write_request(expects="missing"), "invalid_batch_line"),
    "string flag": (build_write_request(FAILURE_STEP, expectError="true"), "invalid_batch_line"),
    "tool error": (build_write_request(FAILURE_STEP, expectError=True, expect="contains(@, 'failed')"), None),
    "other text": (build_write_request(FAILURE_STEP, expectError=True, expect="contains(@, 'x')"), "assertion_failed"),
    "rpc error": (build_write_request(RPC_ERROR_STEP, expectError=True, expect="contains(@, 'bad item')"), None),
    "no error": (build_write_request(expectError=True), "assertion_failed"),
    "unknown tool": ({"server": "s", "tool": "wrote", "expectError": True}, "unknown_tool"),
    "unknown server": ({"server": "other", "tool": "write", "expectError": True}, "unknown_server"),
}


@pytest.fixture
def cli(cli):
    cli.configure(s=build_stderr_entry())
    return cli


def test_each_request_passes_or_fails_with_expected_kind(cli):
    requests = [{**request, "id": name} for name, (request, _) in CASES.items()]
    responses = map(json.loads, cli("batch", input=encode_batch(*requests), exit_code=1).stdout.splitlines())
    kinds = {response["id"]: response.get("error", {}).get("kind") for response in responses}
    assert kinds == {name: kind for name, (_, kind) in CASES.items()}


def test_passing_batch_exits_0_without_excerpt(cli):
    requests = [request for request, kind in CASES.values() if kind is None]
    requests.append(build_write_request({"stderr": "traceback\n"}, FAILURE_STEP, expectError=True))
    result = cli("batch", "--failures", input=encode_batch(*requests))
    assert result.stdout == ""
    assert "traceback" not in result.stderr


def test_true_expression_does_not_hide_failure_and_crash_is_no_expected_error(cli):
    requests = [build_write_request(FAILURE_STEP, expect="`true`"), build_write_request({"exit": 1}, expectError=True)]
    result = cli("batch", "--failures", input=encode_batch(*requests), exit_code=1)
    failure, crash = map(json.loads, result.stdout.splitlines())
    assert failure["result"]["isError"]
    assert crash["error"]["exit"] == 5


def test_expect_error_sends_invalid_arguments_but_no_denied_call(cli, recorder):
    schema = {"type": "object", "required": ["text"]}
    recorder.set_tools({"echo": schema, "delete": schema})
    cli.configure(s={**recorder.entry, "disabledTools": ["delete"]})
    requests = [
        {"server": "s", "tool": name, "arguments": FAILURE_STEP, "expectError": True} for name in ("echo", "delete")
    ]
    result = cli("batch", "--failures", input=encode_batch(*requests), exit_code=1)
    assert result.parse_json()["error"]["exit"] == 2
    assert [call["name"] for call in recorder.list_calls()] == ["echo"]


def test_dry_run_rejects_unknown_tool_with_expect_error(cli):
    result = cli("batch", "--dry-run", input=encode_batch(CASES["unknown tool"][0]), exit_code=1)
    assert result.parse_json()["error"]["kind"] == "unknown_tool"


def test_batch_without_calls_fails(cli):
    (cli.cwd / "calls.json").write_text("[]")
    assert "stdin" in cli("batch", input="\n", exit_code=2, kind="empty_batch").message
    assert "calls.json" in cli("batch", "calls.json", exit_code=2, kind="empty_batch").message


def test_null_assertion_is_rejected(cli):
    result = cli("batch", input='{"server": "s", "tool": "echo", "expect": null}\n', exit_code=1)
    assert result.parse_json()["error"]["kind"] == "invalid_batch_line"
