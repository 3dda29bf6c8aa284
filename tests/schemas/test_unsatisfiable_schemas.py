"""`false` and `not: {}` accept no value, at any position in a schema."""

import pytest
from schemas.schema_builders import (
    BOOL,
    INT,
)

from mcpc import Tool, UsageError, coerce_arguments, parse_argument_pairs

UNSATISFIABLE_SCHEMAS = [
    False,
    {"not": {}},
    {"not": True},
    {"$ref": "#/$defs/never"},
    {"allOf": [{"type": "string"}, False]},
]
parametrize_unsatisfiable_schemas = pytest.mark.parametrize("unsatisfiable_schema", UNSATISFIABLE_SCHEMAS, ids=str)


def build_tool(**properties):
    return Tool({"name": "t", "inputSchema": {"properties": properties, "$defs": {"never": {"not": {}}}}})


def parse_and_validate(tool, *tokens):
    arguments = coerce_arguments(tool.schema, parse_argument_pairs(tokens, None))
    tool.validate_arguments(arguments)
    return arguments


@parametrize_unsatisfiable_schemas
def test_unsatisfiable_variant_does_not_affect_coercion(unsatisfiable_schema):
    def build_union(node, keyword="anyOf"):
        return {keyword: [unsatisfiable_schema, node]}

    tool = build_tool(
        a=build_union(INT),
        b={"anyOf": [build_union(BOOL, "oneOf"), {"type": "null"}]},
        c=build_union({"type": "array", "items": build_union(INT)}),
        d=build_union({"type": "object", "properties": {"e": build_union(BOOL)}}),
        f={"allOf": [build_union(INT)]},
    )
    assert parse_and_validate(tool, "a=2", "b=false", "c=1", "c=2", "d.e=true", "f=3") == {
        "a": 2,
        "b": False,
        "c": [1, 2],
        "d": {"e": True},
        "f": 3,
    }
    with pytest.raises(UsageError, match="'a' must be int"):
        parse_and_validate(tool, "a=two")


@parametrize_unsatisfiable_schemas
def test_signature_omits_unsatisfiable_variant(unsatisfiable_schema):
    assert build_tool(a={"anyOf": [unsatisfiable_schema, INT]}, removed=unsatisfiable_schema).signature in (
        "t(a?:int)",
        "t(a?:int, removed?:never)",
    )


@parametrize_unsatisfiable_schemas
def test_unsatisfiable_parameter_or_item_is_rejected(unsatisfiable_schema):
    tool = build_tool(
        removed=unsatisfiable_schema, pair={"type": "array", "prefixItems": [INT], "items": unsatisfiable_schema}
    )
    assert parse_and_validate(tool, "pair=[1]") == {"pair": [1]}
    for token in ("removed=1", "pair=[1, 2]"):
        with pytest.raises(UsageError, match="must be omitted"):
            parse_and_validate(tool, token)


@parametrize_unsatisfiable_schemas
def test_key_disallowed_by_one_variant_has_type_of_other_variant(unsatisfiable_schema):
    union = {
        "anyOf": [
            {"properties": {"a": INT, "b": unsatisfiable_schema}},
            {"properties": {"a": unsatisfiable_schema, "b": BOOL}},
        ]
    }
    assert parse_and_validate(build_tool(x=union), "x.b=true") == {"x": {"b": True}}


def test_schema_with_nonempty_not_keyword_is_satisfiable():
    assert parse_and_validate(build_tool(a={**INT, "not": {"const": 0}}), "a=1") == {"a": 1}
