"""The limits, error positions and exact numbers of the JMESPath implementation."""

import json

import pytest

import mcpc

EXCESSIVE_EXPRESSIONS = {
    "parentheses": "(" * 5000 + "a" + ")" * 5000,
    "lists": "[" * 5000 + "a" + "]" * 5000,
    "negations": "!" * 5000 + "a",
    "path": "a" + ".a" * 5000,
    "projections": "a" + "[*]" * 5000,
    "functions": "abs(" * 3000 + "a" + ")" * 3000,
    "length": "a" * 1_000_000,
    "doubling_list": " | ".join(["[@,@]"] * 40),
    "doubling_hash": " | ".join(["{a: @, b: @}"] * 40),
    "doubling_key": " | ".join(["{a: [a, a]}"] * 40),
    "doubling_flatten": " | ".join(["[@,@][]"] * 40),
    "doubling_join": " | ".join(["join('', [@,@])"] * 40),
    "doubling_escapes": " | ".join(["to_string([@])"] * 40),
    "nested_map": "map(&" * 40 + "@" + ", `[1,2]`)" * 40,
    "nested_filter": "[@,@][?" * 40 + "@" + "]" * 40,
    "nested_sort_key": "length(sort_by([@,@], &" * 30 + "`1`" + "))" * 30,
}
ROW = {"id": 1, "fields": {f"f{index}": index for index in range(200)}}


def evaluate_expression(expression, data):
    return mcpc.compile_query(expression).evaluate(data)


def build_hash(template, key_count):
    return "{" + ", ".join(f"f{index}: {template.format(index)}" for index in range(key_count)) + "}"


@pytest.mark.parametrize("name", EXCESSIVE_EXPRESSIONS)
def test_excessive_expression_is_rejected_before_evaluation(name):
    with pytest.raises(mcpc.UsageError) as error:
        mcpc.compile_query(EXCESSIVE_EXPRESSIONS[name])
    assert error.value.kind == "limit_exceeded"


def test_deep_literal_is_rejected():
    with pytest.raises(mcpc.UsageError):
        mcpc.compile_query("`" + "[" * 5000 + "]" * 5000 + "`")


@pytest.mark.parametrize(
    "expression",
    [
        "[]." + build_hash("fields.f{}", 200),
        "[]." + build_hash("fields.f{}", 200) + " | []." + build_hash("f{}", 200),
        "[]." + build_hash("not_null(fields.f{}, 'none')", 200),
        "[?" + " || ".join(f"id == `{index}`" for index in range(100)) + "].fields",
        f"[?contains(`{json.dumps(list(range(2000)))}`, id)].fields",
        f"[?contains(`{json.dumps(list(range(100)))}`, id)]." + build_hash("fields.f{}", 10),
    ],
    ids=["hash", "two_hashes", "functions", "alternatives", "long_id_list", "id_list_and_hash"],
)
def test_wide_expression_is_accepted(expression):
    assert evaluate_expression(expression, [ROW])[0]["f9"] == 9


@pytest.mark.parametrize(
    ("expression", "position"),
    [
        (".items", 1),
        ("items.", 7),
        ("items[0", 8),
        ("items[?id > 5]", 13),
        ("items[?id = `5`]", 11),
        ("content-type", 8),
        ("a || 'unclosed", 6),
        ("a.b | `{`", 7),
        ("a | lenght(@)", 5),
        ("a | length(a, b)", 5),
        ("'é😀' b", 6),
        ("a\n| b c", 7),
        ("a[::0]", 5),
        ("a." * 100 + "#", 201),
    ],
)
def test_syntax_error_has_its_position(expression, position):
    with pytest.raises(mcpc.UsageError) as error:
        mcpc.compile_query(expression)
    summary, excerpt, marker = error.value.message.split("\n")
    assert error.value.kind == "invalid_query"
    assert f"position {position}:" in summary
    assert excerpt[marker.index("^") :][:1] == expression[position - 1 :][:1]


@pytest.mark.parametrize(
    ("expression", "text", "expected_text"),
    [
        ("sort(@)", "[2.50,1.10,1e0]", "[1e0,1.10,2.50]"),
        ("max(@)", "[9007199254740992,9007199254740993]", "9007199254740993"),
        ("sum(@)", "[9007199254740992,1]", "9007199254740993"),
        ("[?@ == `9007199254740993`]", "[9007199254740992,9007199254740993]", "[9007199254740993]"),
        ("[?@ == `1.1`]", "[1.10]", "[1.10]"),
        ("[?@]", "[0,0.00,false]", "[0,0.00]"),
        ("[abs(@), to_string(@), `2.50`, to_number('3.0e0')]", "1.10", '[1.10,"1.10",2.50,3.0e0]'),
    ],
)
def test_numbers_keep_their_digits(expression, text, expected_text):
    assert mcpc.to_json(evaluate_expression(expression, mcpc.decode_json(text))) == expected_text


@pytest.mark.parametrize("expression", ["sum(@)", "avg(@)", "ceil([0])", "floor([0])"])
def test_overflow_is_a_query_error(expression):
    with pytest.raises(mcpc.QueryError):
        evaluate_expression(expression, mcpc.decode_json("[1e999]"))
