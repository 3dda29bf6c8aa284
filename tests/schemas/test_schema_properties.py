"""Seeded property tests of mcpc's schema handling, with jsonschema as the test oracle."""

import json
import random
import resource
import shlex
import sys

import jsonschema
import pytest
from schemas.schema_builders import (
    coerce_tokens,
)

from mcpc import (
    Schema,
    Tool,
    UsageError,
    build_example_arguments,
    build_search_index,
    find_validation_error,
    list_argument_completions,
)

KEYS = ["a", "b", "c"]
SCALARS = [None, True, False, 0, 1, -3, 1.0, 2.5, 10**30, "", "a", "1", "true"]
TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]


def generate_value(rng, depth=2):
    random_value = rng.random() if depth else 1
    if random_value < 0.35:
        return {key: generate_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randint(0, 3))}
    if random_value < 0.55:
        return [generate_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return rng.choice(SCALARS)


def generate_schema(rng, depth=3, allow_ref=False):
    """Return a valid schema. A `$ref` occurs only in a property or an item, so that validation terminates."""
    if not depth or rng.random() < 0.1:
        return rng.choice([True, False, {}, *({"type": name} for name in TYPES)])

    def generate_subschema():
        return generate_schema(rng, depth - 1, allow_ref)

    def generate_child_schema():
        return generate_schema(rng, depth - 1, True)

    keyword_generators = {
        "type": lambda: rng.choice([rng.choice(TYPES), rng.sample(TYPES, 3)]),
        "enum": lambda: [generate_value(rng, 1) for _ in range(4)],
        "const": lambda: generate_value(rng, 1),
        "required": lambda: rng.sample(KEYS, rng.randint(0, 2)),
        "properties": lambda: {key: generate_child_schema() for key in rng.sample(KEYS, 2)},
        "patternProperties": lambda: {"^a": generate_child_schema()},
        "dependentSchemas": lambda: {"a": generate_subschema()},
        "prefixItems": lambda: [generate_child_schema()],
        **dict.fromkeys(["items", "additionalProperties", "unevaluatedProperties"], generate_child_schema),
        **dict.fromkeys(["anyOf", "oneOf", "allOf"], lambda: [generate_subschema(), generate_subschema()]),
        **dict.fromkeys(["not", "if", "then", "else"], generate_subschema),
        **({"$ref": lambda: rng.choice(["#", "#/$defs/shared"])} if allow_ref else {}),
    }
    return {key: keyword_generators[key]() for key in rng.sample(list(keyword_generators), rng.randint(1, 3))}


def test_value_valid_for_jsonschema_is_rejected_only_for_unknown_key():
    rng = random.Random(1)
    accepted_count = 0
    rejected_count = 0
    for _ in range(1500):
        root = {"allOf": [generate_schema(rng)], "$defs": {"shared": generate_schema(rng, 2)}}
        validator = jsonschema.Draft202012Validator(root)
        schema = Schema(root)
        for value in [generate_value(rng) for _ in range(10)]:
            validation_error = find_validation_error(schema, value, root)
            rejected_count += bool(validation_error)
            if validator.is_valid(value):
                accepted_count += 1
                assert not validation_error or has_unknown_key(root, value), (validation_error, root, value)
    assert accepted_count > 3000
    assert rejected_count > 1000


def has_unknown_key(root, value):
    """Return whether `value` is valid once `root` declares every key. A union reports only one of its errors."""

    def declare_all_keys(node):
        if isinstance(node, list):
            return list(map(declare_all_keys, node))
        if not isinstance(node, dict):
            return node
        node = {key: child if key in ("enum", "const") else declare_all_keys(child) for key, child in node.items()}
        if "properties" in node and not {"additionalProperties", "unevaluatedProperties"} & set(node):
            node["properties"] = {**dict.fromkeys(KEYS, True), **node["properties"]}
        closed_keywords = [key for key in ("additionalProperties", "unevaluatedProperties") if node.get(key) is False]
        return {**node, **dict.fromkeys(closed_keywords, True)}

    permissive_root = declare_all_keys(root)
    return not find_validation_error(Schema(permissive_root), value, permissive_root)


def generate_simple_schema(rng, depth=3):
    """Return a typical schema, which uses only keywords that mcpc validates."""
    kind = rng.choice(["scalar", "enum", "object", "array", "union"][: 5 if depth else 2])
    if kind == "object":
        return generate_simple_object(rng, depth)
    if kind == "array":
        return {"type": "array", "items": generate_simple_schema(rng, depth - 1)}
    if kind == "union":
        return {"anyOf": [generate_simple_schema(rng, depth - 1), {"type": rng.choice(TYPES[:5])}]}
    return {"enum": rng.sample(SCALARS, 4)} if kind == "enum" else {"type": rng.choice(TYPES[:5])}


def generate_simple_object(rng, depth=3):
    properties = {key: generate_simple_schema(rng, depth - 1) for key in KEYS}
    return {"type": "object", "properties": properties, "required": rng.sample(KEYS, rng.randint(0, 3))}


def test_validation_of_simple_schemas_matches_jsonschema():
    rng = random.Random(2)
    validity_results = []
    for _ in range(600):
        root = generate_simple_schema(rng)
        validator = jsonschema.Draft202012Validator(root)
        schema = Schema(root)
        for value in [generate_value(rng) for _ in range(10)]:
            validity_results.append(validator.is_valid(value))
            assert validity_results[-1] == (not find_validation_error(schema, value, root)), (root, value)
    assert 500 < sum(validity_results) < len(validity_results) - 500


def parse_example(root):
    """Return the example arguments for `root`, parsed as mcpc parses its command line."""
    tokens = shlex.split(shlex.join(build_example_arguments(Schema(root))))
    is_json = tokens and tokens[0].startswith("{")
    return json.loads(tokens[0]) if is_json else coerce_tokens(root, *tokens)


def test_example_for_simple_schema_is_valid():
    rng = random.Random(3)
    for root in [generate_simple_object(rng) for _ in range(500)]:
        assert jsonschema.Draft202012Validator(root).is_valid(parse_example(root)), root


@pytest.mark.parametrize(
    "node",
    [
        {"type": "integer", "minimum": 10, "multipleOf": 7},
        {"type": "integer", "exclusiveMinimum": 1.5, "maximum": 2},
        {"type": "integer", "exclusiveMaximum": -4},
        {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
        {"type": "string", "minLength": 30},
        {"type": "string", "maxLength": 0},
        {"type": "string", "format": "ipv4"},
        {"type": "string", "format": "date"},
        {"type": "string", "pattern": "^[a-f]{3}$", "examples": [5, "abc"]},
        {"type": "string", "default": "it's $HOME\n"},
        {"type": "array", "items": {"type": "string"}, "minItems": 3, "uniqueItems": True},
        {"type": "array", "items": {"enum": ["x", "y"]}, "minItems": 2, "uniqueItems": True},
        {"type": "array", "maxItems": 0},
        {"type": "array", "prefixItems": [{"type": "integer"}, {"type": "boolean"}], "minItems": 2},
        {"type": "object", "properties": {"x": {"type": "integer"}}, "minProperties": 1},
        {"type": "object", "required": ["x"], "additionalProperties": {"type": "integer"}},
        {"type": "object", "properties": {"x": {"type": "array", "items": {"$ref": "#"}}}, "required": ["x"]},
        {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
        {"anyOf": [{"$ref": "#"}, {"type": "integer"}]},
    ],
    ids=json.dumps,
)
def test_example_satisfies_schema_constraints(node):
    root = {"type": "object", "properties": {"value": node}, "required": ["value"]}
    jsonschema.validate(parse_example(root), root, format_checker=jsonschema.FormatChecker())


SCHEMA_KEYWORDS = (
    "type enum const required properties items prefixItems additionalProperties anyOf oneOf allOf $ref default "
    "examples description format minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength "
    "minItems maxItems minProperties nullable a b"
).split()
EDGE_CASE_VALUES = [
    *SCALARS,
    *TYPES * 3,
    *(-1e299, 1e299, 1e-320, 10**400, -(10**25), float("inf"), float("nan")),
    *("#", "#/properties/a", "#/anyOf/0", "#/missing", "other.json", "\ud800", "\x1b[2J\n"),
]


def generate_malformed_schema(rng, depth=4):
    random_value = rng.random() if depth else 1
    if random_value < 0.45:
        node = {
            key: generate_malformed_schema(rng, rng.randint(0, depth - 1))
            for key in rng.sample(SCHEMA_KEYWORDS, rng.randint(0, 6))
        }
        return {**node, "type": rng.choice(TYPES)} if random_value < 0.3 else node
    return (
        [generate_malformed_schema(rng, depth - 1) for _ in range(rng.randint(0, 3))]
        if random_value < 0.6
        else rng.choice(EDGE_CASE_VALUES)
    )


def test_malformed_schema_raises_no_unexpected_exception():
    rng = random.Random(4)
    for _ in range(3000):
        root = rng.choice(
            [
                generate_malformed_schema(rng),
                {
                    "properties": {"a": generate_malformed_schema(rng), "b": generate_malformed_schema(rng)},
                    "required": ["a", "b"],
                },
            ]
        )
        tool = Tool(
            {
                "name": "t",
                "description": generate_malformed_schema(rng, 1),
                "annotations": generate_malformed_schema(rng, 1),
                "inputSchema": root,
            }
        )
        assert tool.signature.startswith("t("), root
        assert "\n" not in tool.signature + tool.format_summary(), root
        assert all(token.isprintable() for token in build_example_arguments(tool.schema)), root
        assert all(token.startswith("a=") for token in list_argument_completions(tool, [], "a=")), root
        assert build_search_index([tool])["names"] == ["t"]
        tokens = rng.sample(["a=1", "a=[1]", "b.a=x", "b={a:1}"], 2)
        try:
            tool.validate_arguments(coerce_tokens(root, *tokens))
        except UsageError as error:
            assert error.message


def build_ref_chain(build_definition, last_definition, length=40):
    definitions = {str(index): build_definition({"$ref": f"#/$defs/{index + 1}"}) for index in range(length)}
    return {
        "properties": {"a": {"$ref": "#/$defs/0"}},
        "required": ["a"],
        "$defs": {**definitions, str(length): last_definition},
    }


MANY_KEYS = [f"k{index}" for index in range(60)]
EXPONENTIAL_SCHEMAS = {
    "properties": build_ref_chain(
        lambda ref: {"properties": dict.fromkeys(MANY_KEYS, ref), "required": MANY_KEYS}, {"type": "string"}
    ),
    "allOf": build_ref_chain(lambda ref: {"allOf": [ref] * 10, "required": ["x"]}, {"type": "object"}, 18),
    "anyOf": build_ref_chain(lambda ref: {"anyOf": [ref] * 10}, {"type": "string"}),
    "products": build_ref_chain(
        lambda ref: {"allOf": [{"anyOf": [ref, {"required": ["x"]}]}] * 10}, {"type": "object"}
    ),
    "arrays": build_ref_chain(lambda ref: {"type": "array", "items": ref, "minItems": 10**9}, {"type": "string"}),
    "self": {"properties": dict.fromkeys(MANY_KEYS, {"$ref": "#"}), "required": MANY_KEYS},
    "self in unions": {"anyOf": [{"properties": dict.fromkeys(MANY_KEYS, {"$ref": "#"})}] * 2},
    "loop": {"$ref": "#"},
}


def set_memory_limit():
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))


@pytest.mark.parametrize("root", EXPONENTIAL_SCHEMAS.values(), ids=EXPONENTIAL_SCHEMAS)
def test_exponential_schema_has_bounded_output_and_memory(cli_without_daemon, recorder, root):
    recorder.set_tools({"t": {"inputSchema": root, "outputSchema": root}})
    cli_without_daemon.configure(s=recorder.entry)
    deep_argument = "a." + "k0." * 50 + "k0=1"
    for arguments, exit_codes in (["info", "s", "t"], [0]), (["call", "s", "t", deep_argument], [0, 2]):
        process = cli_without_daemon.start(*arguments, preexec_fn=set_memory_limit)
        output = b"".join(process.communicate(timeout=60))
        assert process.returncode in exit_codes, output[-500:]
        assert len(output) < 100_000, output[-500:]
