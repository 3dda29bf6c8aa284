"""Arguments that a modern server annotates with `x-mcp-header` are also sent as HTTP headers."""

import pytest
from servers.canned import CannedServer

from mcpc import Client, UsageError


def build_annotated_schema(json_type, header_name="Key"):
    return {"type": json_type, "x-mcp-header": header_name}


def build_object_schema(**properties):
    return {"type": "object", "properties": properties}


@pytest.fixture
def server(cli_environment):
    with CannedServer() as server:
        yield server


def capture_parameter_headers(server, schema, arguments):
    """Call a tool that has the input `schema` with `arguments`, and return the request's Mcp-Param headers."""
    server.set_items("tools/list", {"name": "tool", "inputSchema": schema})
    with Client(server.url) as client:
        client.call_tool("tool", arguments)
    [call] = server.list_requests("tools/call")
    assert call.form["params"]["arguments"] == arguments
    return {name: value for name, value in call.headers.items() if name.startswith("Mcp-Param-")}


@pytest.mark.parametrize(
    "json_type, value, expected_header",
    [
        ("string", "eu-west", "eu-west"),
        ("string", " é", "=?base64?IMOp?="),
        ("string", "a\r\nX: 1", "=?base64?YQ0KWDogMQ==?="),
        ("integer", 7.0, "7"),
        ("integer", 2**53 - 1, "9007199254740991"),
        ("boolean", False, "false"),
        (["string", "null"], None, None),
    ],
)
def test_argument_is_encoded_as_valid_header_value(server, json_type, value, expected_header):
    schema = build_object_schema(outer=build_object_schema(key=build_annotated_schema(json_type)))
    headers = capture_parameter_headers(server, schema, {"outer": {"key": value}})
    assert headers == ({"Mcp-Param-Key": expected_header} if expected_header else {})


def test_keyword_in_default_or_as_property_name_is_ignored(server):
    schema = build_object_schema(
        a={"default": build_annotated_schema("string")},
        b=build_annotated_schema("string", "B"),
        **{"x-mcp-header": {"type": "string"}},
    )
    assert capture_parameter_headers(server, schema, {"a": "1", "b": "2", "x-mcp-header": "3"}) == {"Mcp-Param-B": "2"}


def test_integer_outside_safe_range_is_rejected(server):
    schema = build_object_schema(key=build_annotated_schema("integer"))
    with pytest.raises(UsageError, match=rf"{-(2**53)}.*Mcp-Param-Key") as error_info:
        capture_parameter_headers(server, schema, {"key": -(2**53)})
    assert error_info.value.kind == "invalid_arguments"
    assert server.list_requests("tools/call") == []


def test_tool_with_invalid_annotation_is_skipped_with_warning(cli_without_daemon, server):
    string_schema = build_annotated_schema("string")
    invalid_schemas = {
        "space": build_object_schema(a=build_annotated_schema("string", "A B")),
        "duplicate": build_object_schema(a=string_schema, b=build_annotated_schema("string", "KEY")),
        "number": build_object_schema(a=build_annotated_schema("number")),
        "root": string_schema,
        "item": build_object_schema(a={"type": "array", "items": string_schema}),
        "alternative": build_object_schema(a={"anyOf": [string_schema]}),
        "definition": {"$defs": {"A": string_schema}},
    }
    schemas = {**invalid_schemas, "valid": build_object_schema(a=string_schema)}
    server.set_items("tools/list", *({"name": name, "inputSchema": schema} for name, schema in schemas.items()))
    result = cli_without_daemon("list-tools", server.url)
    assert result.stdout == "valid(a?)\n"
    warnings = result.stderr.splitlines()
    assert len(warnings) == len(invalid_schemas)
    for warning, name in zip(warnings, invalid_schemas):
        assert warning.startswith("warning: ")
        assert f"tool '{name}'" in warning
