"""Builders of JSON schemas, and in-process wrappers of mcpc's argument coercion and validation."""

from mcpc import Schema, Tool, UsageError, coerce_arguments, parse_argument_pairs

STR = {"type": "string"}
INT = {"type": "integer"}
NUM = {"type": "number"}
BOOL = {"type": "boolean"}
NULL = {"type": "null"}
TEXT_FRAGMENTS = [*"ab01 \t\n'\"\\$`=:@.,{}[]#*!~-é😀", "true", "null", "1.10", "007", "\\n"]


def build_array_schema(item_schema):
    return {"type": "array", "items": item_schema}


def build_object_schema(*required_keys, **properties):
    return {"type": "object", "properties": properties, "required": list(required_keys)}


def generate_text(rng):
    return "".join(rng.choices(TEXT_FRAGMENTS, k=rng.randint(0, 8)))


def coerce_tokens(root, *tokens):
    """Return the key=value `tokens` as arguments with the types that the schema `root` declares."""
    return coerce_arguments(Schema(root), parse_argument_pairs(tokens, None))


def get_validation_message(root, arguments):
    """Return the reason why the schema `root` rejects `arguments`; None if they are valid."""
    try:
        Tool({"name": "t", "inputSchema": root}).validate_arguments(arguments)
    except UsageError as error:
        assert error.kind == "invalid_arguments"
        assert error.message.startswith("tool 't': ")
        return error.message.removeprefix("tool 't': ")
    return None
