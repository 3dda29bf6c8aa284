"""Validation of arguments against a tool's input schema."""

import pytest
from schemas.schema_builders import (
    BOOL,
    INT,
    NUM,
    STR,
    build_array_schema,
    build_object_schema,
    get_validation_message,
)

TAGGED_UNION_SCHEMA = {
    "oneOf": [
        build_object_schema("kind", "r", kind={"const": "disc"}, r=NUM),
        build_object_schema("kind", "w", kind={"const": "box"}),
    ]
}


@pytest.mark.parametrize(
    "root, arguments, expected_message",
    [
        (build_object_schema("a", "b", a=INT, b=INT), {}, "missing required keys 'a', 'b'"),
        (build_object_schema(a=INT), {"a": True}, "'a' must be int, not true"),
        (build_object_schema(a=STR), {"a": None}, "'a' must be str, not null"),
        (build_object_schema(a={"enum": [1, 2]}), {"a": True}, "'a' must be 1|2, not true"),
        (
            build_object_schema(a=build_array_schema(build_object_schema("x", x=INT))),
            {"a": [{"x": 1}, {}]},
            "missing required key 'a[1].x'",
        ),
        (
            build_object_schema(a=build_object_schema(dryRun=BOOL)),
            {"a": {"dry_run": True}},
            "unknown key 'a.dry_run' (did you mean dryRun?)",
        ),
        (build_object_schema(a={"additionalProperties": INT}), {"a": {"x": "1"}}, "'a.x' must be int, not \"1\""),
        ({"additionalProperties": False}, {"a": 1}, "unknown key 'a'"),
        (
            {"allOf": [build_object_schema(a=INT), build_object_schema(b=INT)]},
            {"a": 1, "b": 1, "z": 1},
            "unknown key 'z'",
        ),
        (build_object_schema(a=INT, b={"not": {}}), {"b": 1}, "'b' must be omitted"),
        (TAGGED_UNION_SCHEMA, {"kind": "box"}, "missing required key 'w'"),
        (build_object_schema(a={"enum": ["x", "y"]}), {"a": "X"}, "'a' must be x|y, not \"X\""),
    ],
)
def test_validation_error_names_path_and_cause(root, arguments, expected_message):
    assert get_validation_message(root, arguments) == expected_message


@pytest.mark.parametrize(
    "root",
    [
        None,
        {"type": "object"},
        build_object_schema(),
        {**build_object_schema(a=INT), "additionalProperties": True},
        {**build_object_schema(a=INT), "additionalProperties": {}},
        {**build_object_schema(a=INT), "unevaluatedProperties": INT},
        {**build_object_schema(a=INT), "patternProperties": {"^k": INT}, "additionalProperties": False},
        {**build_object_schema(a=INT), "if": build_object_schema(), "then": build_object_schema(k=INT)},
        {**build_object_schema(a=INT), "allOf": [{"$ref": "other.json"}]},
        {"if": build_object_schema(k=INT), "unevaluatedProperties": STR},
        build_object_schema("k", a=INT),
        build_object_schema("a", k=INT, a={**INT, "default": 0}),
        build_object_schema(k={"type": "bigint"}),
        build_object_schema(k={"type": "integer", "maximum": 0, "not": {"const": 1}}),
        build_object_schema(k={"$ref": "#/$defs/missing"}),
    ],
)
def test_allowed_or_unverifiable_arguments_are_accepted(root):
    assert get_validation_message(root, {"k": 1}) is None
