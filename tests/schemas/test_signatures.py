"""Tool signatures and summaries."""

import json

import pytest
from schemas.schema_builders import (
    INT,
    NULL,
    STR,
    build_object_schema,
)

from mcpc import Tool

NODE_REF = {"$ref": "#/$defs/Node"}


def format_signature(root, **definition):
    return Tool({"name": "t", "inputSchema": root, **definition}).signature


@pytest.mark.parametrize(
    "node, expected",
    [
        (STR, ""),
        ({"type": "number"}, ":num"),
        ({}, ":any"),
        (True, ":any"),
        ({"type": "boolean", "default": False}, "?:bool=false"),
        ({"type": "string", "default": "main"}, "?=main"),
        ({"type": "string", "default": "10"}, '?="10"'),
        ({"type": "string", "default": "x" * 40}, "?"),
        ({"enum": ["a", "b c", "1", 1, "int"]}, ':a|"b c"|"1"|1|"int"'),
        ({"const": "only"}, ':"only"'),
        ({"type": ["string", "integer"]}, ":str|int"),
        ({"anyOf": [STR, NULL], "default": None}, ""),
        ({"type": "array"}, ":[any]"),
        ({"type": "array", "items": {"oneOf": [INT, build_object_schema("a", a=STR)]}}, ":[int|{a}]"),
        ({"type": "array", "prefixItems": [INT, STR]}, ":[int,str]"),
        ({"type": "array", "items": [INT, STR]}, ":[int,str]"),
        ({"type": "object"}, ":{…}"),
        ({"type": "object", "additionalProperties": INT}, ":{*:int}"),
        (build_object_schema("a", a=build_object_schema(b=INT), **{"c d": STR}), ':{a:{b?:int}, "c d"?}'),
        ({"allOf": [build_object_schema("a", a=STR), build_object_schema("b", b=INT)]}, ":{a, b:int}"),
        ({"$ref": "#/$defs/missing"}, ":any"),
        ({"$ref": "other.json#/x"}, ":any"),
        ({"$ref": "#/properties/k"}, ":any"),
        ({"$ref": "#"}, ":self"),
    ],
    ids=json.dumps,
)
def test_parameter_is_formatted_as_short_type(node, expected):
    assert format_signature(build_object_schema("k", k=node)) == f"t(k{expected})"


@pytest.mark.parametrize(
    "node, expected",
    [
        (build_object_schema("n", n=INT), "{n:int}"),
        (build_object_schema(kids={"type": "array", "items": NODE_REF}), "Node{kids?:[Node]}"),
        (build_object_schema(next={"anyOf": [NODE_REF, NULL]}), "Node{next?:Node}"),
        (build_object_schema(args={"type": "array", "items": {"anyOf": [INT, NODE_REF]}}), "Node{args?:[int|Node]}"),
        ({"anyOf": [STR, {"type": "array", "items": NODE_REF}]}, "str|Node[str|Node]"),
    ],
)
def test_reference_is_expanded_and_named_if_recursive(node, expected):
    root = {**build_object_schema("a", a=dict(NODE_REF), b=dict(NODE_REF)), "$defs": {"Node": node}}
    assert format_signature(json.loads(json.dumps(root))) == f"t(a:{expected}, b?:{expected})"


def test_generated_definition_name_is_omitted():
    node = {"$ref": "#/$defs/def4"}
    assert (
        format_signature({**build_object_schema(a=node), "$defs": {"def4": build_object_schema(next=dict(node))}})
        == "t(a?:{next?:…})"
    )


def test_signature_lists_each_one_of_variant():
    root = {**build_object_schema(id=INT, name=STR), "oneOf": [{"required": ["id"]}, {"required": ["name"]}]}
    assert format_signature(root) == "t(id:int, name? | id?:int, name)"


def test_long_enum_is_truncated_with_ellipsis():
    assert format_signature(build_object_schema(k={"enum": list(range(500))})).endswith("|11|…)")


@pytest.mark.parametrize(
    "annotations, expected_suffix",
    [
        ({}, ""),
        ({"readOnlyHint": False, "destructiveHint": False}, ""),
        ({"readOnlyHint": True, "destructiveHint": True}, " [ro]"),
        ({"destructiveHint": True}, " [destructive]"),
        ({"readOnlyHint": "false"}, ""),
    ],
)
def test_annotations_are_shown_as_suffix(annotations, expected_suffix):
    assert format_signature({}, annotations=annotations) == f"t(){expected_suffix}"


@pytest.mark.parametrize(
    "description, expected_summary",
    [
        ("Reads a file. Then more.", "Reads a file"),
        ("\n  Reads a file, e.g. a.txt,\n  from disk\n\nMore", "Reads a file, e.g. a.txt, from disk"),
        ("Reads\n- one\n- two", "Reads"),
        ("\n  Purpose:\n    1. Lists the deals\n    2. Sorts them", "Purpose: Lists the deals"),
        ("word " * 50, "word " * 11 + "word…"),
    ],
)
def test_summary_is_first_sentence(description, expected_summary):
    assert Tool({"description": description}).format_summary() == expected_summary
