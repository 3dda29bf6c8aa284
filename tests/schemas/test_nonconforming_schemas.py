"""Nonstandard type names, patterns from servers, and the cost of schemas with many required keys."""

import re
import sys

import pytest
from schemas.schema_builders import (
    get_validation_message,
)

from mcpc import Schema, Tool, UsageError, coerce_arguments, format_example_line, parse_argument_pairs


def convert_value(node, text):
    return coerce_arguments(Schema({"properties": {"n": node}}), parse_argument_pairs([f"n={text}"], None))["n"]


@pytest.mark.parametrize(
    "node, text, expected",
    [
        ({"type": "int"}, "5", 5),
        ({"type": "INTEGER"}, "5", 5),
        ({"type": "float"}, "1.5", 1.5),
        ({"type": "bool"}, "false", False),
        ({"type": "str"}, "5", "5"),
        ({"type": "dict"}, '{"a": 1}', {"a": 1}),
        ({"type": "list", "items": {"type": "int"}}, "5", [5]),
        ({"type": ["int", "None"]}, "null", None),
        ({"anyOf": [{"type": "int"}, {"type": "null"}]}, "5", 5),
        ({"type": "uint", "enum": [5, 6]}, "5", 5),
        ({"type": "any"}, "text", "text"),
        ({"type": ["string", "uuid"]}, "5", "5"),
        ({"anyOf": [{"type": "uuid"}, {"type": "string"}]}, "5", "5"),
    ],
    ids=str,
)
def test_type_alias_is_converted(node, text, expected):
    assert repr(convert_value(node, text)) == repr(expected)


@pytest.mark.parametrize(
    "node",
    [
        {"type": "uint8"},
        {"type": "bigint"},
        {"type": "Optional[int]"},
        {"type": ["uint8", "null"]},
        {"anyOf": [{"type": "uint8"}, {"type": "null"}]},
        {"oneOf": [{"type": "uint8"}, {"type": "integer"}]},
        {"allOf": [{"type": "uint8"}]},
        {"type": "array", "items": {"type": "uint8"}},
        {"type": {"type": "integer"}},
    ],
    ids=str,
)
def test_unknown_type_is_never_sent_as_string(node):
    try:
        converted_value = convert_value(node, "5")
    except UsageError as error:
        assert error.kind == "invalid_arguments"
        assert "n:=" in error.fix
    else:
        assert converted_value in (5, [5])


def test_text_for_int_parameter_fails_validation():
    message = get_validation_message({"properties": {"n": {"type": "int"}}}, {"n": "five"})
    assert message.startswith("'n' must be int")


def test_json_value_for_unknown_type_is_sent_unchanged():
    tool = Tool({"name": "t", "inputSchema": {"properties": {"n": {"type": "uint8"}}}})
    arguments = coerce_arguments(tool.schema, parse_argument_pairs(["n:=5"], None))
    tool.validate_arguments(arguments)
    assert arguments == {"n": 5}


def test_server_pattern_is_never_compiled(monkeypatch):
    pattern = "^server_pattern$"
    compiled_patterns = []
    compile_pattern = re._compile

    def record_pattern(source, flags):
        compiled_patterns.append(str(source))
        return compile_pattern(source, flags)

    monkeypatch.setattr(re, "_compile", record_pattern)
    node = {"type": "string", "pattern": pattern}
    properties = {"a": node, "b": {**node, "default": "x", "examples": ["y"]}, "c": {"type": "array", "items": node}}
    root = {"properties": properties, "required": list(properties), "patternProperties": {pattern: node}}
    tool = Tool({"name": "t", "inputSchema": {**root, "propertyNames": node}})
    tool.format_full_signature()
    tool.validate_arguments(coerce_arguments(tool.schema, parse_argument_pairs(["a=1", "b=2", "c=3", "other=4"], None)))
    assert pattern in format_example_line(tool.schema, " ".join)
    assert compiled_patterns
    assert [source for source in compiled_patterns if "server_pattern" in source] == []


def build_schema(layout, keys):
    properties = {key: {"type": "string"} for key in keys}
    flat_schema = {"type": "object", "properties": properties, "required": keys}
    return {
        "flat": flat_schema,
        "nested": {"properties": {"body": flat_schema}, "required": ["body"]},
        "undeclared": {"properties": {f"other_{key}": {} for key in keys}, "required": keys},
        "allOf": {"allOf": [{"properties": {key: {}}, "required": [key]} for key in keys]},
        "anyOf": {"anyOf": [flat_schema, {**flat_schema, "title": "second"}]},
    }[layout]


def report_missing_keys(tool):
    with pytest.raises(UsageError):
        tool.validate_arguments({})


def count_operations(operation, layout, key_count):
    """Return the number of executed lines plus key comparisons, which include the scans of a list in C."""
    operation_count = 0

    class CountingKey(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            nonlocal operation_count
            operation_count += 1
            return str.__eq__(self, other)

    def count_event(frame, event, argument):
        nonlocal operation_count
        operation_count += 1
        return count_event

    root = build_schema(layout, [CountingKey(f"key{index}") for index in range(key_count)])
    previous_tracer = sys.gettrace()
    sys.settrace(count_event)
    try:
        operation(Tool({"name": "t", "inputSchema": root}))
    finally:
        sys.settrace(previous_tracer)
    return operation_count


@pytest.mark.parametrize("layout", ["flat", "nested", "undeclared", "allOf", "anyOf"])
@pytest.mark.parametrize(
    "operation",
    [Tool.format_full_signature, report_missing_keys, lambda tool: format_example_line(tool.schema, " ".join)],
    ids=["signature", "validation", "example"],
)
def test_operation_count_is_linear_in_required_keys(operation, layout):
    assert count_operations(operation, layout, 800) < 5.5 * count_operations(operation, layout, 200)
