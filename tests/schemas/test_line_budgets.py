"""Seeded property tests: a tool's line fits its byte budget, and omits the least useful parts first."""

import random
import re

from mcpc import Tool, render_search_results

SCALAR_TYPES_BY_SUFFIX = {"": "string", ":int": "integer", ":num": "number", ":bool": "boolean"}


def generate_words(rng, max_count):
    return rng.choices(["id", "name", "größe", "名前", "filter", "x", "recipients"], k=rng.randint(1, max_count))


def generate_schema(rng, depth):
    """Return a schema, and a pattern for the start of its type in a signature."""
    random_value = rng.random() if depth else 1
    if random_value < 0.2:
        return generate_object_schema(rng, depth - 1, rng.choice([1, 4, 12]))[0], r":\{"
    if random_value < 0.3:
        return {"type": "array", "items": generate_schema(rng, depth - 1)[0]}, r":\["
    if random_value < 0.35:
        return {"anyOf": [generate_object_schema(rng, depth - 1, 4)[0] for _ in range(3)]}, r":\{"
    if random_value < 0.4:
        return {"$ref": "#/$defs/def4"}, r":\{"
    if random_value < 0.5:
        return {"enum": [f"choice{number}" for number in range(rng.choice([2, 9, 200]))]}, r":choice0\|"
    type_suffix = rng.choice(list(SCALAR_TYPES_BY_SUFFIX))
    return {"type": SCALAR_TYPES_BY_SUFFIX[type_suffix]}, f"{type_suffix}[,)]"


def generate_object_schema(rng, depth, size, max_required_keys=6):
    """Return an object schema with `size` properties, and a pattern for each required key."""
    members = {f"{'_'.join(generate_words(rng, 2))}{number}": generate_schema(rng, depth) for number in range(size)}
    required_keys = rng.sample(list(members), rng.randint(0, min(size, max_required_keys)))
    properties = {key: node for key, (node, _) in members.items()}
    node = {"type": "object", "properties": properties, "required": required_keys}
    return node, [rf"(\(|, ){key}{members[key][1]}" for key in required_keys]


def generate_tool(rng, max_required_keys=6):
    root, key_patterns = generate_object_schema(rng, 2, rng.choice([2, 8, 30, 80]), max_required_keys)
    root["$defs"] = {"def4": {"type": "object", "properties": {"next": {"$ref": "#/$defs/def4"}}}}
    name = "_".join(generate_words(rng, 4))
    description = " ".join(generate_words(rng, 60))
    annotations = {"destructiveHint": rng.random() < 0.5}
    return Tool(
        {"name": name, "description": description, "inputSchema": root, "annotations": annotations}
    ), key_patterns


def find_missing_keys(line, key_patterns):
    return [pattern for pattern in key_patterns if not re.search(pattern, line)]


def test_tool_line_fits_700_bytes_and_keeps_required_keys():
    rng = random.Random(1)
    truncated_count = 0
    for tool, key_patterns in (generate_tool(rng, 12) for _ in range(150)):
        line = tool.format_line(699, 64)
        assert len(line.encode()) < 700, line
        assert find_missing_keys(line, key_patterns) == [], line
        assert "def4" not in line
        truncated_count += not line.startswith(tool.format_full_signature())
    assert 50 < truncated_count < 130


def test_search_output_fits_2500_bytes_and_keeps_required_keys():
    rng = random.Random(2)
    for _ in range(20):
        tools = [generate_tool(rng) for _ in range(5)]
        search_output = "".join(render_search_results([("a server", tool) for tool, _ in tools], 0))
        assert len(search_output.encode()) <= 2500
        assert len(search_output.splitlines()) == 5
        for line, (_, key_patterns) in zip(search_output.splitlines(), tools):
            assert find_missing_keys(line, key_patterns) == [], search_output


def test_budgets_apply_when_names_alone_exceed_them():
    keys = [f"{'é' * 40}{number}" for number in range(50)]
    tool = Tool({"name": "名" * 500, "description": "😀" * 500, "inputSchema": {"required": keys}})
    assert len(tool.format_line(699, 64).encode()) < 700
    assert len("".join(render_search_results([("s" * 60, tool)] * 5, 0)).encode()) <= 2500


def test_truncation_omits_nested_keys_then_optional_keys_then_summary():
    body_schema = {"properties": {"deep": {"properties": {f"key{number}": {"type": "string"} for number in range(9)}}}}
    properties = {
        "first": {"type": "boolean"},
        "second": {},
        "third": {},
        "body": body_schema,
        "n": {"type": "integer"},
    }
    schema = {"properties": properties, "required": ["body", "n"]}
    tool = Tool({"name": "t", "description": "Does it", "inputSchema": schema})
    assert tool.format_line(100, 64) == "t(first?:bool, second?:any, third?:any, body:{deep?:{…}}, n:int) Does it"
    assert tool.format_line(70, 64) == "t(first?:bool, second?:any, third?:any, body:{…}, n:int) Does it"
    assert tool.format_line(55, 64) == "t(first?:bool, body:{…}, n:int, …2 more) Does it"
    assert tool.format_line(34, 64).startswith("t(body:{…}, n:int, …3 more)")
