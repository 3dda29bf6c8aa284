"""-q selects from the result of a request."""

import json
import shlex

import pytest
from servers.data_setup import (
    build_error_result,
    build_image_block,
    build_json_result,
    build_request,
    list_saved_paths,
    parametrize_restrictions,
    parse_json_lines,
    parse_suggested_arguments,
)
from servers.rpc import build_text_result

CALL = ("call", "s", "get")
DATA = {"items": [{"id": 1, "state": "open", "title": 'é "a"\nb'}, {"id": 2, "state": "closed", "title": "c"}]}
NUMBERS = "[1.10,1e999,12345678901234567890123,0.1000000000000000055,1E+2,-0.0]"


def test_call_prints_only_the_selection(cli, server):
    server.set_data(DATA)
    result = cli(*CALL, "-q", "items[?state=='open'].{id: id}")
    assert result.parse_json() == [{"id": 1}]
    assert result.stderr == ""


def test_string_is_raw_except_under_json(shared_cli, server):
    server.set_data(DATA)
    assert shared_cli(*CALL, "--jmespath", "items[0].title").stdout == 'é "a"\nb\n'
    assert shared_cli(*CALL, "-q", "items[0].title", "--json").parse_json() == 'é "a"\nb'


@pytest.mark.parametrize("value", [False, 0, []])
def test_falsy_selection_is_printed_without_a_note(shared_cli, server, value):
    server.set_data({"value": value})
    result = shared_cli(*CALL, "-q", "value")
    assert result.stdout == json.dumps(value) + "\n"
    assert result.stderr == ""


def test_null_prints_the_shape_on_stderr(shared_cli, server):
    server.set_data(DATA)
    result = shared_cli(*CALL, "-q", "missing")
    assert result.stdout == "null\n"
    assert "items" in result.stderr
    assert "state" in result.stderr


def test_run_applies_the_query(cli_without_daemon, server):
    server.set_data(DATA)
    command = shlex.join(["env", f"RECORDER_DIRECTORY={server.url}", server.entry["command"], *server.entry["args"]])
    assert cli_without_daemon("run", command, "get", "{}", "-q", "items[].id").parse_json() == [1, 2]


def test_read_applies_the_query(cli, server):
    server.set_result({"contents": [{"uri": "data://a", "text": json.dumps(DATA)}]})
    assert cli("read", "s", "data://a", "-q", "items[1].title").stdout == "c\n"


def test_request_applies_the_query_to_the_complete_result(shared_cli, server):
    server.set_result({**build_json_result(DATA), "total": 2})
    assert shared_cli("request", "s", "items/list", "-q", "[total, content[0].type]").parse_json() == [2, "text"]


@pytest.mark.parametrize(
    ("content", "expected_source"),
    [
        (build_json_result({"source": "text"})["content"], "text"),
        (build_text_result("Found 2 items.")["content"], "structured"),
        ([build_image_block()], "structured"),
        ([], "structured"),
    ],
    ids=["json", "prose", "image", "empty"],
)
def test_json_text_takes_precedence_over_structured_content(shared_cli, server, content, expected_source):
    server.set_result({"content": content, "structuredContent": {"source": "structured"}})
    assert shared_cli(*CALL, "-q", "source").stdout == f"{expected_source}\n"


def test_numbers_keep_their_digits(shared_cli, server):
    server.set_text(f'{{"numbers": {NUMBERS}}}')
    assert shared_cli(*CALL, "-q", "numbers[*]").stdout == NUMBERS + "\n"
    server.set_response_texts({None: f'{{"result": {{"content": [], "structuredContent": {{"numbers": {NUMBERS}}}}}}}'})
    assert shared_cli(*CALL, "-q", "numbers[*]").stdout == NUMBERS + "\n"


@pytest.mark.parametrize(("expression", "position"), [("items[?id = 1]", 11), ("", 1)])
def test_invalid_expression_sends_nothing(cli, server, expression, position):
    result = cli(*CALL, "-q", expression, exit_code=2, kind="invalid_query")
    assert f"position {position}:" in result.message
    assert server.list_received() == []


def test_inapplicable_expression_keeps_the_result(cli, server):
    server.set_data(DATA)
    result = cli(*CALL, "-q", "sum(items)", exit_code=1, kind="query_failed")
    (path,) = list_saved_paths(result.hint)
    assert json.loads(path.read_text()) == DATA
    assert len(server.list_calls()) == 1


def test_result_that_is_not_json_is_kept(shared_cli, server):
    server.set_text("Created issue 7.")
    result = shared_cli(*CALL, "-q", "id", exit_code=1, kind="query_failed")
    (path,) = list_saved_paths(result.hint)
    assert path.read_text().strip() == "Created issue 7."


def test_tool_error_is_not_queried(shared_cli, server):
    server.set_result(build_error_result('{"reason": "quota exceeded"}'))
    result = shared_cli(*CALL, "-q", "items", exit_code=1)
    assert "quota exceeded" in result.stdout + result.stderr


def test_max_bytes_applies_to_the_selection(shared_cli, server):
    server.set_data({"total": 2000, "items": list(range(2000))})
    assert shared_cli(*CALL, "-q", "total", "--max-bytes", 500).stdout == "2000\n"
    result = shared_cli(*CALL, "-q", "items", "--max-bytes", 500)
    assert len(result.stdout) < 1000
    assert json.loads(list_saved_paths(result.stdout)[0].read_text()) == list(range(2000))


def test_truncated_selection_is_json_under_json(shared_cli, server):
    server.set_data(list(range(2000)))
    text = shared_cli(*CALL, "-q", "@", "--max-bytes", 500, "--json").parse_json()
    assert shared_cli(*parse_suggested_arguments(text, "jmespath")).parse_json() == [0, 1, 2]


def test_output_file_has_the_unselected_result(shared_cli, server):
    server.set_data(DATA)
    assert shared_cli(*CALL, "-q", "length(items)", "-o", "result.json").stdout == "2\n"
    assert "closed" in (shared_cli.cwd / "result.json").read_text()


@parametrize_restrictions
def test_restricted_mode_can_query_the_kept_result(cli, server, restriction):
    server.set_data(DATA)
    result = cli(restriction, *CALL, "-q", "sum(items)", exit_code=1, kind="query_failed")
    flag, command, _, path = parse_suggested_arguments(result.hint, "jmespath")
    assert flag == restriction
    assert cli(flag, command, "items[].id", path).parse_json() == [1, 2]


def test_each_batch_line_has_its_own_query(cli, server):
    server.set_data(DATA)
    expressions = ["items[].id", "items[", "sum(items)", 5, "missing", "items[1].title"]
    lines = "".join(json.dumps(build_request(jmespath=expression)) + "\n" for expression in expressions)
    responses = parse_json_lines(cli("batch", input=lines, exit_code=1).stdout)
    outcomes = [response["error"]["kind"] if "error" in response else response["result"] for response in responses]
    assert outcomes == [[1, 2], "invalid_query", "query_failed", "invalid_batch_line", None, "c"]
    assert len(server.list_calls()) == 4


def test_selected_error_key_is_not_a_batch_failure(shared_cli, server):
    server.set_data({"isError": True})
    assert shared_cli("batch", input=json.dumps(build_request(jmespath="@"))).parse_json()["result"] == {
        "isError": True
    }


def test_batch_text_prints_a_string_raw(shared_cli, server):
    server.set_data(DATA)
    line = json.dumps(build_request(id="a", jmespath="items[1].title"))
    assert shared_cli("batch", "--text", input=line).stdout == "a: c\n"
