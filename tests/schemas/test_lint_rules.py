"""The lint rules for one tool definition, in each JSON Schema dialect and protocol version."""

import pytest
from servers.lint_setup import build_tool, build_tool_with_parameter

import mcpc

MODERN = "2026-07-28"
LEGACY = "2025-11-25"
BEFORE_DEFAULT_DIALECT = "2025-06-18"
DRAFT_04 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_07 = {"$schema": "http://json-schema.org/draft-07/schema#"}
DRAFT_2020 = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
UNKNOWN_TYPE = {"type": "str"}
TUPLE = {"items": [{"type": "string"}]}
BOOLEAN_BOUND = {"minimum": 0, "exclusiveMinimum": True}


def list_findings(definition, protocol_version=MODERN):
    """Return the rule and the JSON path of each finding."""
    findings = []
    mcpc.lint_tool(definition, protocol_version, lambda rule, path, *details: findings.append((rule, path)))
    return findings


def list_rules(definition, protocol_version=MODERN):
    return [rule for rule, _ in list_findings(definition, protocol_version)]


@pytest.mark.parametrize(
    "schema",
    [
        True,
        {},
        {"type": ["string", "null"]},
        {"minimum": 0.5, "maximum": 1},
        {"enum": [UNKNOWN_TYPE], "const": UNKNOWN_TYPE, "default": {"$ref": "#/x"}, "examples": [UNKNOWN_TYPE]},
        {"properties": {"type": {}, "required": {}, "$ref": {}, "enum": True}},
        {"x-vendor": UNKNOWN_TYPE, "nullable": True, "format": "vendor-format"},
        {"required": ["undeclared"]},
        {"prefixItems": [{}], "items": False},
    ],
    ids=str,
)
def test_valid_schema_has_no_finding(schema):
    assert list_findings(build_tool_with_parameter(schema)) == []


@pytest.mark.parametrize("type_value", ["str", "String", "any", "", None, [], ["string", "float"], {"a": 1}], ids=repr)
def test_unknown_type_is_reported(type_value):
    assert list_rules(build_tool_with_parameter({"type": type_value})) == ["unknown-type"]


@pytest.mark.parametrize(
    "schema, path",
    [
        ({"properties": {"a b": UNKNOWN_TYPE}}, 'properties."a b"'),
        *[({key: {"a": UNKNOWN_TYPE}}, f"{key}.a") for key in ("$defs", "definitions", "patternProperties")],
        *[({key: [{}, UNKNOWN_TYPE]}, f"{key}[1]") for key in ("allOf", "anyOf", "oneOf", "prefixItems")],
        *[({key: UNKNOWN_TYPE}, key) for key in ("items", "contains", "additionalProperties", "not", "if", "else")],
    ],
    ids=str,
)
def test_finding_in_a_subschema_has_its_path(schema, path):
    expected_path = f"inputSchema.properties.p.{path}.type"
    assert list_findings(build_tool_with_parameter(schema)) == [("unknown-type", expected_path)]


@pytest.mark.parametrize(
    "schema",
    [
        "string",
        None,
        {"required": True},
        {"required": ["a", "a"]},
        {"required": [["a"]]},
        {"properties": []},
        {"anyOf": {}},
        {"minimum": "1"},
        {"maxLength": True},
        {"description": None},
        {"$ref": 1},
        {"additionalProperties": "false"},
    ],
    ids=str,
)
def test_invalid_keyword_is_reported(schema):
    assert list_rules(build_tool_with_parameter(schema)) == ["invalid-keyword"]


@pytest.mark.parametrize(
    "schema, dialect, protocol_version, is_valid",
    [
        (TUPLE, {}, MODERN, False),
        (TUPLE, {}, LEGACY, False),
        (TUPLE, {}, BEFORE_DEFAULT_DIALECT, True),
        (TUPLE, DRAFT_07, MODERN, True),
        (TUPLE, DRAFT_2020, BEFORE_DEFAULT_DIALECT, False),
        (BOOLEAN_BOUND, {}, MODERN, False),
        (BOOLEAN_BOUND, {}, BEFORE_DEFAULT_DIALECT, True),
        (BOOLEAN_BOUND, DRAFT_04, MODERN, True),
        (BOOLEAN_BOUND, DRAFT_07, MODERN, False),
    ],
)
def test_keyword_is_checked_in_the_declared_or_default_dialect(schema, dialect, protocol_version, is_valid):
    tool = build_tool_with_parameter(schema, **dialect)
    assert list_rules(tool, protocol_version) == ([] if is_valid else ["invalid-keyword"])


@pytest.mark.parametrize(
    "reference, expected_rules",
    [
        ("#", []),
        ("#/$defs/a~1b~0c", []),
        ("#/$defs/a%20b", []),
        ("#/$defs/union/anyOf/0", []),
        ("#/$defs/never", []),
        ("#anchor", []),
        ("embedded.json", []),
        ("#/$defs/missing", ["dangling-ref"]),
        ("#/$defs/union/anyOf/1", ["dangling-ref"]),
        ("#/$defs/inner", ["dangling-ref"]),
        ("#/type", ["dangling-ref"]),
        ("#missing", ["dangling-ref"]),
        ("other.json#/$defs/a", ["external-ref"]),
    ],
)
def test_reference_is_resolved(reference, expected_rules):
    definitions = {
        "a/b~c": {},
        "a b": {},
        "union": {"anyOf": [{}]},
        "never": False,
        "anchored": {"$anchor": "anchor"},
        "embedded": {"$id": "embedded.json", "$ref": "#/$defs/inner", "$defs": {"inner": {}}},
    }
    assert list_rules(build_tool_with_parameter({"$ref": reference}, **{"$defs": definitions})) == expected_rules


@pytest.mark.parametrize("schema", [None, True, [], {}, {"type": "array"}, {"type": "dict"}, {"type": ["object"]}])
def test_input_schema_that_is_not_an_object_is_reported_once(schema):
    assert list_rules(build_tool(inputSchema=schema)) == ["invalid-input-schema"]


@pytest.mark.parametrize(
    "definition, modern_rules, legacy_rules",
    [
        (build_tool(outputSchema={"type": "array"}), [], ["invalid-output-schema"]),
        (build_tool(outputSchema=None), ["invalid-output-schema"], ["invalid-output-schema"]),
        (build_tool(outputSchema={"type": "object", "not": UNKNOWN_TYPE}), ["unknown-type"], ["unknown-type"]),
        (build_tool_with_parameter(True), [], ["invalid-field"]),
        (build_tool_with_parameter({"type": "string", "x-mcp-header": "Region"}), [], []),
        (build_tool_with_parameter({"type": "string", "x-mcp-header": "a b"}), ["invalid-header-parameter"], []),
    ],
)
def test_rule_depends_on_the_era(definition, modern_rules, legacy_rules):
    assert list_rules(definition, MODERN) == modern_rules
    assert list_rules(definition, LEGACY) == legacy_rules


@pytest.mark.parametrize(
    "fields, path",
    [
        ({"description": None}, "description"),
        ({"annotations": None}, "annotations"),
        ({"annotations": {"readOnlyHint": "true"}}, "annotations.readOnlyHint"),
        ({"icons": {}}, "icons"),
        ({"_meta": []}, "_meta"),
    ],
)
def test_field_of_the_wrong_type_is_reported_once(fields, path):
    assert list_findings(build_tool(**fields)) == [("invalid-field", path)]


@pytest.mark.parametrize(
    "fields, expected_rules",
    [
        ({"name": "Admin.get_user-2"}, []),
        ({"name": "x" * 128}, []),
        ({"name": "x" * 129}, ["unportable-name"]),
        ({"name": "größe"}, ["unportable-name"]),
        ({"name": "t\n"}, ["unportable-name"]),
        ({"description": " \n"}, ["no-description"]),
        ({"annotations": {"destructiveHint": False}}, []),
        ({"annotations": {"title": "T"}}, ["no-annotations"]),
    ],
)
def test_warning_conditions(fields, expected_rules):
    assert list_rules(build_tool(**fields)) == expected_rules


def test_annotations_are_not_expected_before_the_protocol_defined_them():
    assert list_rules(build_tool(annotations={}), "2024-11-05") == []


def test_definition_size_is_counted_in_bytes():
    free_bytes = mcpc.MAX_DEFINITION_BYTES - len(mcpc.to_json(build_tool(description="")))
    assert list_rules(build_tool(description="x" * free_bytes)) == []
    assert list_rules(build_tool(description="x" * (free_bytes - 1) + "é")) == ["large-definition"]
