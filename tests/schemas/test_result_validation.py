"""Validation of `structuredContent` against a tool's output schema."""

import math

import pytest
from schemas.schema_builders import INT, NULL, STR, build_array_schema, build_object_schema

import mcpc

CLOSED = {"properties": {"a": INT}, "additionalProperties": False}
TREE = build_object_schema("id", id=INT, children=build_array_schema({"$ref": "#"}))


def find_violation(schema, value, max_value_count=math.inf):
    tool = mcpc.Tool({"name": "t", "outputSchema": schema})
    return mcpc.find_output_violation(tool, {"structuredContent": value}, max_value_count)


@pytest.mark.parametrize(
    "schema, valid_value, invalid_value",
    [
        (INT, 1.0, 1.5),
        (INT, 1, True),
        (INT, 1, "1"),
        ({"type": ["string", "null"]}, None, 0),
        ({"enum": [1, [0]]}, [0], [False]),
        ({"const": None}, None, 0),
        ({"required": ["a"], "properties": {"a": {"default": 1}}}, {"a": 1}, {}),
        ({"properties": {"a": INT}}, {"undeclared": "x"}, {"a": None}),
        ({"properties": {"a": False}}, {}, {"a": 1}),
        (CLOSED, {"a": 1}, {"b": 1}),
        ({"anyOf": [CLOSED, {"required": ["b"], "properties": {"b": STR}}]}, {"b": ""}, {"b": 1}),
        ({"additionalProperties": INT}, {"a": 1}, {"a": ""}),
        ({"prefixItems": [STR], "items": INT}, ["a", 1], ["a", "b"]),
        ({"allOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"a": 1, "b": 1}, {"a": 1}),
        ({"minimum": 1}, 1, 0.5),
        ({"maximum": 1}, 1, 2),
        ({"exclusiveMinimum": 1}, 1.5, 1),
        ({"exclusiveMaximum": 1}, 0.5, 1),
        ({"minLength": 1}, "a", ""),
        ({"maxLength": 1}, "😀", "ab"),
        ({"minItems": 1}, [0], []),
        ({"maxItems": 1}, [0], [0, 0]),
        ({"anyOf": [{"maximum": 0}, {"minimum": 9}]}, 9, 5),
        ({"anyOf": [{**INT, "minimum": 1}, NULL]}, None, 0),
    ],
    ids=str,
)
def test_keyword_is_enforced(schema, valid_value, invalid_value):
    assert find_violation(schema, valid_value) == ""
    assert "structuredContent" in find_violation(schema, invalid_value)


@pytest.mark.parametrize(
    "schema, value",
    [
        ({"minimum": 5}, "a"),
        ({"minimum": 5}, True),
        ({"maxLength": 0}, [1]),
        ({"minimum": 0, "exclusiveMinimum": True}, 0.5),
        ({**CLOSED, "patternProperties": {"^x": STR}}, {"x1": ""}),
        ({"allOf": [{"properties": {"a": INT}}], "unevaluatedProperties": False}, {"a": 1}),
        ({"pattern": "^a$", "format": "uri"}, "not checked"),
        ({"$ref": "other.json"}, 1),
        ({"$ref": "#"}, 1),
        ({"type": "str", "minLength": "9", "required": True}, "a"),
    ],
    ids=str,
)
def test_inapplicable_unsupported_or_invalid_keyword_causes_no_violation(schema, value):
    assert find_violation(schema, value) == ""


@pytest.mark.parametrize(
    "schema, value, message",
    [
        (TREE, {"id": 1, "children": [{"id": "2"}]}, "'structuredContent.children[0].id' must be int, not \"2\""),
        (TREE, {"id": 1, "children": [{}]}, "missing required key 'structuredContent.children[0].id'"),
        (CLOSED, {"b": 1}, "unknown key 'structuredContent.b'"),
        (build_array_schema({"maxLength": 1}), ["a", "abc"], "'structuredContent[1]' violates maxLength 1: got 3"),
    ],
)
def test_message_names_the_path(schema, value, message):
    assert find_violation(schema, value) == message


def test_structured_content_is_required_only_with_an_output_schema():
    result = {"content": []}
    assert mcpc.find_output_violation(mcpc.Tool({"outputSchema": TREE}), result, 1) == "it has no structuredContent"
    assert mcpc.find_output_violation(mcpc.Tool({}), result, 1) == ""


def test_values_beyond_max_value_count_are_not_validated():
    schema = build_array_schema(INT)
    assert "structuredContent[2]" in find_violation(schema, [0, 1, "2"], max_value_count=4)
    assert find_violation(schema, [0, 1, "2"], max_value_count=3) == ""


def test_value_deeper_than_the_recursion_limit_causes_no_violation():
    value = {"id": 0}
    for _ in range(2000):
        value = {"id": 0, "children": [value]}
    assert find_violation(TREE, value) == ""


def test_reference_is_resolved_in_its_embedded_resource():
    embedded = {"$id": "urn:item", "$defs": {"id": {"type": "integer"}}, "items": {"$ref": "#/$defs/id"}}
    schema = {"$defs": {"id": {"type": "string"}}, "properties": {"ids": embedded}}
    assert find_violation(schema, {"ids": [1]}) == ""
    assert "must be int" in find_violation(schema, {"ids": ["1"]})


@pytest.mark.parametrize(
    "dialect, is_valid",
    [("http://json-schema.org/draft-07/schema#", True), ("https://json-schema.org/draft/2020-12/schema", False)],
)
def test_siblings_of_reference_apply_only_in_later_dialects(dialect, is_valid):
    properties = {"count": {"$ref": "#/definitions/count", "maximum": 1}}
    schema = {"$schema": dialect, "definitions": {"count": {"type": "integer"}}, "properties": properties}
    assert (find_violation(schema, {"count": 2}) == "") == is_valid
    assert "must be int" in find_violation(schema, {"count": "2"})
