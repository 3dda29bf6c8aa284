"""Conversion of key=value arguments to the types that a schema declares."""

import json
import random
import shlex

import pytest
from schemas.schema_builders import (
    BOOL,
    INT,
    NULL,
    NUM,
    STR,
    build_array_schema,
    build_object_schema,
    coerce_tokens,
    generate_text,
    get_validation_message,
)

from mcpc import Schema, UsageError, coerce_arguments, parse_argument_pairs


@pytest.mark.parametrize(
    "node, text, expected",
    [
        (INT, "-12", -12),
        (INT, "007", 7),
        (INT, "1e3", 1000),
        (INT, "1e30", 10**30),
        (INT, str(2**64 + 1), 2**64 + 1),
        (NUM, str(2**64 + 1), 2**64 + 1),
        (NUM, "1.10", 1.1),
        (NUM, "-.5e-1", -0.05),
        (BOOL, "true", True),
        (BOOL, "False", False),
        (NULL, "null", None),
        ({}, "5", "5"),
        ({"description": "no type"}, "true", "true"),
        ({"$ref": "#/missing"}, "[1]", "[1]"),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"const": True}, "true", True),
        ({"type": ["integer", "null"]}, "null", None),
        ({"type": "integer", "nullable": True}, "null", None),
        ({"type": ["string", "null"]}, "null", "null"),
        ({"anyOf": [INT, STR]}, "007", "007"),
        ({"anyOf": [{"const": "auto"}, INT]}, "7", 7),
        ({"anyOf": [{"const": "auto"}, INT]}, "auto", "auto"),
        ({"allOf": [{"description": "x"}, INT]}, "7", 7),
        (build_array_schema(INT), "[1, 0x10,]", [1, 16]),
        (build_array_schema(INT), "7", [7]),
        (build_array_schema(STR), "a,b", ["a,b"]),
        (build_array_schema(STR), "[]", []),
        (build_array_schema(build_object_schema(a=INT)), "{a: 1}", [{"a": 1}]),
        ({"anyOf": [build_array_schema(STR), NULL]}, "007", ["007"]),
        (build_object_schema(a=INT), "{a: 1, /* c */ 'b': 'x'}", {"a": 1, "b": "x"}),
        ({"properties": {"a": INT}}, "{a: 1}", {"a": 1}),
    ],
)
def test_value_is_coerced_to_schema_type(node, text, expected):
    assert json.dumps(coerce_tokens(build_object_schema(k=node), f"k={text}")) == json.dumps({"k": expected})


@pytest.mark.parametrize(
    "node, text",
    [
        *((INT, text) for text in ("", "1.5", "1_000", "٣", "1,000", "true", "4503599627370497.5", "0x10")),
        *((NUM, text) for text in ("NaN", "inf", "1e999", "1.2.3", ".", "5px")),
        *((BOOL, text) for text in ("", "no", "0", "null")),
        (build_object_schema(a=INT), "a"),
    ],
)
def test_text_of_wrong_type_is_rejected_not_coerced(node, text):
    root = build_object_schema(k=node)
    assert get_validation_message(root, coerce_tokens(root, f"k={text}")).startswith("'k' must be ")


UNION_SCHEMA = build_object_schema(k={"anyOf": [STR, build_array_schema({}), {"type": "object"}, INT]})


@pytest.mark.parametrize("text", ['[{"a": "it\'s"}]', "[]", ' {"a": 1}', "[1, 2,]"])
def test_ambiguous_json_text_is_rejected_with_hint_for_each_type(text):
    with pytest.raises(UsageError, match="'k' is ambiguous") as error_info:
        coerce_tokens(UNION_SCHEMA, f"k={text}")
    assert error_info.value.kind == "invalid_arguments"
    json_token, string_token = (token for token in shlex.split(error_info.value.fix) if token.startswith("k:="))
    assert coerce_tokens(UNION_SCHEMA, json_token) == {"k": json.loads(text.replace(",]", "]"))}
    assert coerce_tokens(UNION_SCHEMA, string_token) == {"k": text}


@pytest.mark.parametrize(
    "root, text",
    [
        (UNION_SCHEMA, "7"),
        (UNION_SCHEMA, "[WIP] a title"),
        (UNION_SCHEMA, "{name}"),
        (build_object_schema(k={"type": ["string", "array"]}), "{}"),
    ],
)
def test_text_that_matches_no_other_union_type_stays_string(root, text):
    assert coerce_tokens(root, f"k={text}") == {"k": text}


def test_file_argument_is_read_as_text_or_parsed_as_json():
    for token, expected_value in (("k@=file", "[1]"), ("k:=@file", [1])):
        assert coerce_arguments(Schema(UNION_SCHEMA), parse_argument_pairs([token], {"file": b"[1]"}.get)) == {
            "k": expected_value
        }


NESTED_SCHEMA = build_object_schema(
    a=build_object_schema(b=INT, c=build_object_schema(d=BOOL), e=build_array_schema(INT)),
    m={"additionalProperties": INT},
    **{"x.y": STR},
)


@pytest.mark.parametrize(
    "root, line, expected",
    [
        (build_object_schema(k=build_array_schema(INT)), "k=1 k=2 k=1", {"k": [1, 2, 1]}),
        (build_object_schema(k=build_array_schema(STR)), "k=1 k=[2] k:=null", {"k": ["1", "[2]", None]}),
        (build_object_schema(k=build_array_schema(build_array_schema(INT))), "k=[1] k=[2,3]", {"k": [[1], [2, 3]]}),
        (build_object_schema(k={"type": "array", "prefixItems": [STR, INT]}), "k=1 k=1", {"k": ["1", 1]}),
        (build_object_schema(k={"anyOf": [STR, build_array_schema(STR)]}), "k=a k=b", {"k": ["a", "b"]}),
        (NESTED_SCHEMA, "a.b=1 a.c.d=true a.e=1 a.e=2", {"a": {"b": 1, "c": {"d": True}, "e": [1, 2]}}),
        (NESTED_SCHEMA, "m.any=5 x.y=5", {"m": {"any": 5}, "x.y": "5"}),
        (build_object_schema(a=build_object_schema(b=INT), **{"a.b": STR}), "a.b=1", {"a.b": "1"}),
        (build_object_schema(**{"a.b": build_object_schema(c=INT)}), "a.b.c=1", {"a.b": {"c": 1}}),
        ({}, "[a.b]=1", {"a.b": "1"}),
        ({}, "a.b=1 .c=2", {"a": {"b": "1"}, ".c": "2"}),
        ({"oneOf": [build_object_schema(a=INT), build_object_schema(b=BOOL)]}, "b=true", {"b": True}),
        ({"$ref": "#/$defs/a~1b", "$defs": {"a/b": build_object_schema(n=INT)}}, "n=1", {"n": 1}),
        (build_object_schema(n=INT, next={"$ref": "#"}), "next.next.n=1", {"next": {"next": {"n": 1}}}),
    ],
)
def test_repeated_keys_form_arrays_and_dotted_keys_form_objects(root, line, expected):
    assert json.dumps(coerce_tokens(root, *line.split())) == json.dumps(expected)


@pytest.mark.parametrize(
    "line, kind, expected_text",
    [
        ("word", "invalid_arguments", "'word' is neither key=value"),
        ("=1", "invalid_arguments", "'=1' is neither key=value"),
        (":=1", "invalid_arguments", "':=1' is neither key=value"),
        ("a={b:1} a.b=2", "invalid_arguments", "'a' conflicts with the nested argument 'a.b'"),
        ("a.c={d:", "invalid_json", "a.c:1:4: unexpected end"),
        ("k:=word", "invalid_json", "strings need quotes"),
        ("k:=NaN", "invalid_json", "k:1:1: expected a value"),
        ("k." * 300 + "k=1", "limit_exceeded", "more than 200 levels"),
    ],
    ids=lambda text: text[:20],
)
def test_malformed_argument_is_rejected_with_its_cause(line, kind, expected_text):
    with pytest.raises(UsageError) as error_info:
        coerce_tokens(NESTED_SCHEMA, *line.split())
    assert error_info.value.kind == kind
    assert expected_text in error_info.value.message


def test_text_for_string_parameter_is_unchanged():
    rng = random.Random(1)
    for text in [generate_text(rng) for _ in range(2000)]:
        node = rng.choice([STR, {}, {"type": ["null", "string"]}, {"anyOf": [NUM, BOOL, build_array_schema(INT), STR]}])
        if "anyOf" in node and text.strip().startswith("["):
            continue  # ambiguous, because the union also accepts an array
        root = build_object_schema(k=node, a=build_object_schema(k=node))
        assert coerce_tokens(root, f"k={text}", f"a.k={text}") == {"k": text, "a": {"k": text}}


def generate_schema_and_value(rng, depth=2):
    type_index = rng.randrange(6 if depth else 4)
    if type_index < 4:
        number = rng.uniform(-1, 1) * 10 ** rng.randint(-30, 30)
        scalars = [(STR, generate_text(rng)), (INT, rng.randint(-(10**30), 10**30)), (NUM, number), (BOOL, number > 0)]
        return scalars[type_index]
    if type_index == 4:
        node, item = generate_schema_and_value(rng, depth - 1)
        return build_array_schema(node), [item] * rng.randint(0, 3)
    members = {key: generate_schema_and_value(rng, depth - 1) for key in "xy"}
    properties = {key: node for key, (node, _) in members.items()}
    return build_object_schema(**properties), {key: value for key, (_, value) in members.items()}


def encode_as_tokens(rng, key, value):
    """Return command-line tokens that set `key` to `value`, in a randomly chosen syntax."""
    if rng.random() < 0.2:
        return [f"{key}:={json.dumps(value)}"]
    if isinstance(value, dict) and rng.random() < 0.7:
        return [token for name, item in value.items() for token in encode_as_tokens(rng, f"{key}.{name}", item)]
    items = value if isinstance(value, list) and len(value) > 1 and rng.random() < 0.7 else [value]
    return [f"{key}={item if isinstance(item, str) else json.dumps(item)}" for item in items]


def test_value_round_trips_through_every_argument_syntax():
    rng = random.Random(2)
    for node, value in [generate_schema_and_value(rng) for _ in range(2000)]:
        tokens = encode_as_tokens(rng, "k", value)
        assert json.dumps(coerce_tokens(build_object_schema(k=node), *tokens)) == json.dumps({"k": value}), tokens
