"""The placeholders in the example that `info` prints, and its parameter descriptions."""

import pytest
from schemas.schema_builders import (
    INT,
    STR,
    build_object_schema,
)

from mcpc import Schema, format_example_line


def format_example(**properties):
    return format_example_line(Schema(build_object_schema(*properties, **properties)), " ".join)


@pytest.mark.parametrize(
    "node, expected",
    [
        ({"type": "boolean"}, "false"),
        ({"type": "null"}, "null"),
        ({**INT, "minimum": 12, "multipleOf": 5}, "15"),
        ({**INT, "exclusiveMaximum": -3}, "-4"),
        ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, "0.5"),
        ({**STR, "format": "uri"}, "https://example.com"),
        ({"type": "array", "items": STR, "minItems": 2}, '["K","K2"]'),
        ({"type": "array", "prefixItems": [INT], "items": False}, "[1]"),
        ({"type": "array", "items": False}, "[]"),
    ],
    ids=str,
)
def test_placeholder_satisfies_type_bounds_and_format(node, expected):
    assert format_example(k=node) == f"k={expected}"


def test_parameter_named_url_gets_url_placeholder():
    assert format_example(url=STR) == "url=https://example.com"


@pytest.mark.parametrize("length, pattern", [(40, "^(X+)+Y$"), (100, "X*X*X*X*X*X*X*X*X*X*Y")])
def test_backtracking_pattern_is_printed_but_not_evaluated(length, pattern):
    assert format_example(x={**STR, "minLength": length, "pattern": pattern}).endswith(f" {pattern}")


def test_large_tool_shows_deep_descriptions_only_for_parameter_path(cli_without_daemon, recorder):
    deep_properties = {f"k{number}": {**STR, "description": f"Note {number} {'long ' * 40}"} for number in range(80)}
    mail_schema = {**STR, "format": "email", "pattern": "^" + "[a-z]?" * 20 + "@.*$"}
    recorder.set_tools(
        {"t": {"properties": {"mail": mail_schema, "body": {"properties": {"inner": {"properties": deep_properties}}}}}}
    )
    cli_without_daemon.configure(s=recorder.entry)
    output = cli_without_daemon("info", "s", "t").stdout
    assert "Note 79" not in output
    assert "add a parameter path" in output
    assert "(format email)" in output
    assert "(pattern" not in output
    assert "Note 79" in cli_without_daemon("info", "s", "t", "body.inner").stdout
