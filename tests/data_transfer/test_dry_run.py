"""--dry-run prints the validated, typed arguments, and sends no request that has an effect."""

import json
import shlex

import pytest
from servers.data_setup import build_request, parametrize_restrictions, parse_json_lines

ARGUMENTS = ("offset=3", "body=3", "tags=a", "page.size=5")
TYPED_ARGUMENTS = {"offset": 3, "body": "3", "tags": ["a"], "page": {"size": 5}}


def test_call_prints_the_typed_arguments(cli, server):
    assert cli("call", "s", "post", *ARGUMENTS, "--dry-run").parse_json() == TYPED_ARGUMENTS
    assert server.list_calls() == []


@pytest.mark.parametrize(
    "command",
    [
        "s post",
        "call s post --detach",
        "call s post --paginate cursor=next",
        "call s post --save out.json -o result.json -q items",
    ],
)
def test_other_forms_send_and_write_nothing(shared_cli, server, command):
    assert shared_cli(*command.split(), *ARGUMENTS, "--dry-run").parse_json() == TYPED_ARGUMENTS
    assert server.list_calls() == []
    assert list(shared_cli.cwd.iterdir()) == []


def test_run_sends_nothing(cli_without_daemon, server):
    command = shlex.join(["env", f"RECORDER_DIRECTORY={server.url}", server.entry["command"], *server.entry["args"]])
    assert cli_without_daemon("run", command, "post", *ARGUMENTS, "--dry-run").parse_json() == TYPED_ARGUMENTS
    assert server.list_calls() == []


@pytest.mark.parametrize("command", ["request s tools/call name=post", "read s data://a", "s data://a", "s prompt/a"])
def test_unsupported_command_is_rejected(shared_cli, server, command):
    shared_cli(*command.split(), "--dry-run", exit_code=2)
    assert server.list_calls() == []
    assert server.list_received("resources/read") == []
    assert server.list_received("prompts/get") == []


def test_arguments_are_validated(shared_cli):
    shared_cli("call", "s", "post", "offset=text", "--dry-run", exit_code=2, kind="invalid_arguments")


def test_batch_checks_every_line(cli, server):
    requests = [build_request(arguments=TYPED_ARGUMENTS), build_request(arguments={"offset": "text"})]
    result = cli("batch", "--dry-run", "--parallel", 2, input="\n".join(map(json.dumps, requests)), exit_code=1)
    valid_response, invalid_response = parse_json_lines(result.stdout)
    assert valid_response == {"result": TYPED_ARGUMENTS}
    assert invalid_response["error"]["kind"] == "invalid_arguments"
    assert server.list_calls() == []


@parametrize_restrictions
def test_restricted_mode_allows_a_dry_run(shared_cli, server, restriction):
    assert shared_cli(restriction, "call", "s", "get", *ARGUMENTS, "--dry-run").parse_json() == TYPED_ARGUMENTS
    assert server.list_calls() == []


def test_read_only_mode_reports_a_denied_tool(shared_cli):
    shared_cli("--read-only", "call", "s", "post", "--dry-run", exit_code=2, kind="tool_denied")
