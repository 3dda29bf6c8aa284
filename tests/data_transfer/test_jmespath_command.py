"""`mcpc jmespath` queries a saved result, and a truncated result suggests it."""

import json

import pytest
from servers.data_setup import build_json_result, parametrize_restrictions, parse_suggested_arguments
from servers.rpc import build_text_result

NUMBERS = list(range(2000))
TRUNCATED_CALL = ("call", "s", "get", "--max-bytes", 500)


def test_input_is_a_file_or_stdin(cli):
    (cli.cwd / "a b.json").write_text('{"name": "é", "price": 1.10}', encoding="utf-16")
    assert cli("jmespath", "[name, price]", "a b.json").stdout == '["é",1.10]\n'
    assert cli("jmespath", "name", input='{"name": "é"}').stdout == "é\n"


def test_selection_can_replace_the_input_file(shared_cli):
    path = shared_cli.cwd / "data.json"
    path.write_text('{"items": [1, 2]}')
    shared_cli("jmespath", "items", path, "--save", path)
    assert json.loads(path.read_text()) == [1, 2]


def test_null_prints_the_shape_on_stderr(shared_cli):
    result = shared_cli("jmespath", "missing", "-", input='{"items": [1]}')
    assert result.stdout == "null\n"
    assert "items" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "text", "exit_code", "kind"),
    [
        (["a."], "{}", 2, "invalid_query"),
        (["abs(@)"], "{}", 1, "query_failed"),
        (["a"], '{"a": ', 2, "invalid_json"),
        (["a"], "", 2, "invalid_json"),
        (["a"], b"\x89PNG\xff", 2, "invalid_encoding"),
        (["a"], "[" * 5000 + "]" * 5000, 2, "limit_exceeded"),
        (["a", "missing.json"], "", 2, "file_error"),
    ],
    ids=["syntax", "type", "incomplete", "empty", "binary", "deep", "missing"],
)
def test_error_has_its_kind(shared_cli, arguments, text, exit_code, kind):
    shared_cli("jmespath", *arguments, input=text, exit_code=exit_code, kind=kind)


@pytest.mark.parametrize(
    ("data", "expected_preview"),
    [
        (NUMBERS, [0, 1, 2]),
        ([{"rows": NUMBERS}], [0, 1, 2]),
        ({"-it's": {'a.b "c" \\ `é` $HOME\n': {"": {"1": NUMBERS}}}}, [0, 1, 2]),
        ({"run mcpc call now": NUMBERS}, [0, 1, 2]),
        ({f"key{index}": index for index in range(200)}, [f"key{index}" for index in range(50)]),
        ({"text": "x" * 2000}, ["text"]),
    ],
    ids=["array", "single_item", "special_keys", "command_in_key", "many_keys", "no_collection"],
)
def test_suggested_command_previews_the_data(shared_cli, server, data, expected_preview):
    server.set_data(data)
    result = shared_cli("--restricted", *TRUNCATED_CALL)
    assert shared_cli(*parse_suggested_arguments(result.stdout, "jmespath")).parse_json() == expected_preview
    assert "jq " not in result.stdout


@pytest.mark.parametrize(
    "tool_result",
    [
        build_json_result({"rows": NUMBERS}),
        {**build_text_result("Found rows."), "structuredContent": {"rows": NUMBERS}},
        {"content": [], "structuredContent": NUMBERS},
        {"rows": NUMBERS, "_meta": {"a": 1}},
    ],
    ids=["text", "structured_object", "structured_array", "no_content"],
)
def test_suggested_command_works_under_json(shared_cli, server, tool_result):
    server.set_result(tool_result)
    text = shared_cli(*TRUNCATED_CALL, "--json").parse_json()["content"][0]["text"]
    assert shared_cli(*parse_suggested_arguments(text, "jmespath")).parse_json() == [0, 1, 2]


@parametrize_restrictions
def test_suggested_command_keeps_the_restriction(cli, server, restriction):
    server.set_data(NUMBERS)
    arguments = parse_suggested_arguments(cli(restriction, *TRUNCATED_CALL).stdout, "jmespath")
    assert arguments[0] == restriction
    assert cli(*arguments).parse_json() == [0, 1, 2]


@pytest.mark.parametrize(
    ("expression", "literal"),
    [
        ('[?state != "open"]', "'open'"),
        ("[?state == open]", "'open'"),
        ("[?draft == false]", "`false`"),
        ('[?!contains(state, "op")]', "'op'"),
        ("[?state == 'open']", None),
        ('[?state != "previous-state"]', None),
        ("[?owner == reviewer]", None),
        ("[?owner != null]", None),
        ('sort_by(@, &state)[].not_null(owner, "co-owner")', None),
    ],
)
def test_misquoted_literal_gets_a_warning(shared_cli, expression, literal):
    result = shared_cli("jmespath", expression, input='[{"state": "open", "previous-state": "null", "draft": false}]')
    assert result.stderr.partition("write a literal as ")[2].strip() == (literal or "")
