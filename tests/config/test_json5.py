"""The JSON5 parser, and the editor that changes one member and preserves all other text."""

import itertools
import json
import random
import re

import pytest

from mcpc import UsageError, edit_json5, parse_json5

ALPHABET = "ab_ é中😀\"'\\/*{}[],:\n\t\0\u2028"
WHITESPACE_AND_COMMENTS = ["", "", " ", "\n", "\r\n", "\t", "\xa0", "/* }, ' */", "/***/", '// ", ]\n']


def generate_string(rng):
    return "".join(rng.choices(ALPHABET, k=rng.randrange(6)))


def generate_value(rng, depth=0):
    type_index = rng.randrange(7 if depth < 3 else 5)
    if type_index == 5:
        return [generate_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    if type_index == 6:
        return generate_object(rng, depth)
    integer = rng.randint(-(10**25), 10**25)
    real_number = rng.uniform(-9, 9) * 10 ** rng.randint(-30, 30)
    scalars = (rng.choice([True, False, None]), generate_string(rng), generate_string(rng), integer, real_number)
    return scalars[type_index]


def generate_object(rng, depth=0):
    return {generate_string(rng): generate_value(rng, depth + 1) for _ in range(rng.randrange(5))}


def serialize_randomly(value, rng, generate_padding):
    """Return a random JSON5 representation of `value`, with the result of `generate_padding` between tokens."""
    if isinstance(value, (dict, list)):
        if isinstance(value, list):
            brackets = "[]"
            serialized_items = [serialize_randomly(item, rng, generate_padding) for item in value]
        else:
            brackets = "{}"
            serialized_items = [serialize_member(key, item, rng, generate_padding) for key, item in value.items()]
        trailing_comma = rng.choice(["", ","]) if serialized_items else ""
        body = ",".join(generate_padding() + item + generate_padding() for item in serialized_items)
        return brackets[0] + body + trailing_comma + generate_padding() + brackets[1]
    if isinstance(value, str) and rng.random() < 0.5:
        return "'" + re.sub(r"['\\\n]", lambda match: f"\\x{ord(match[0]):02x}", value) + "'"
    if type(value) is int and rng.random() < 0.5:
        return f"{value:+#x}"
    return json.dumps(value, ensure_ascii=rng.random() < 0.5)


def serialize_member(key, value, rng, generate_padding):
    is_unquoted = key.isidentifier() and rng.random() < 0.5
    key_text = key if is_unquoted else serialize_randomly(key, rng, generate_padding)
    return f"{key_text}{generate_padding()}:{generate_padding()}{serialize_randomly(value, rng, generate_padding)}"


def capture_parse_error(text):
    with pytest.raises(UsageError) as error_info:
        parse_json5(text, "input")
    return error_info.value


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[+1, .5, 5., 0x1F, -0XA, 1e3,]", [1, 0.5, 5.0, 31, -10, 1000.0]),
        ("{$a_1: 'it\\'s', é: \"\\v\\0\\/\"}", {"$a_1": "it's", "é": "\v\0/"}),
        ("'one \\\ntwo \\\r\nthree'", "one two three"),
        ("'\\ud83d\\ude00'", "😀"),
        ("'http://example.com/*x*/' // a comment", "http://example.com/*x*/"),
        ('{"a": 1, "a": 1}', {"a": 1}),
        ('{"//": "first comment", "//": "second comment"}', {"//": "second comment"}),
    ],
)
def test_json5_syntax_is_parsed(text, expected):
    assert repr(parse_json5(text, "input")) == repr(expected)


@pytest.mark.parametrize(
    ("text", "position", "reason"),
    [
        ('{\n  "a": 1\n  "b": 2\n}', "3:3", "',' or '}'"),
        ('{\r\n"a": yes}', "2:6", "expected a value"),
        ('{\r"a" 1}', "2:5", "':'"),
        ('{"a": "b\n"}', "1:7", "unterminated string"),
        ("{ /* a: 1 }", "1:3", "unterminated comment"),
        ('{"a": ', "1:7", "unexpected end"),
        ("{,}", "1:2", "expected a key"),
        ("{} {}", "1:4", "unexpected text"),
        ('{\n<<<<<<< HEAD\n"a": 1', "2:1", "merge conflict"),
        ("{ # a\n}", "1:3", "a comment starts with //"),
        ("{“a”: 1}", "1:2", "curly quote"),
        ('"C:\\Users"', "1:4", "escape \\U"),
        ('{"a": 1, "a": 2}', "1:10", "duplicate key 'a'"),
        ("[007]", "1:2", "expected a value"),
        ("[NaN]", "1:2", "expected a value"),
        ("1e999", "1:6", "out of range"),
    ],
)
def test_syntax_error_has_line_and_column(text, position, reason):
    error = capture_parse_error(text)
    assert error.kind == "invalid_json"
    assert error.message.startswith(f"input:{position}: ")
    assert reason in error.message


@pytest.mark.parametrize("scalar", ["1", "'only JSON5'"])
def test_nesting_is_limited_to_200_levels(scalar):
    assert str(parse_json5("[" * 200 + scalar + "]" * 200, "input")).count("[") == 200
    for depth in (201, 100_000):
        error = capture_parse_error("[" * depth + scalar + "]" * depth)
        assert error.kind == "limit_exceeded"
        assert "200 levels" in error.message


def test_long_sequences_of_comments_and_escapes_are_parsed():
    assert parse_json5("/**/ " * 5000 + "'" + "a\\n" * 5000 + "'", "input") == "a\n" * 5000


@pytest.mark.parametrize("seed", range(4))
def test_random_serialization_round_trips(seed):
    rng = random.Random(seed)
    for _ in range(300):
        value = generate_value(rng)
        json_text = serialize_randomly(value, rng, lambda: rng.choice(WHITESPACE_AND_COMMENTS))
        assert repr(parse_json5(json_text, "input")) == repr(value), json_text


@pytest.mark.parametrize("seed", range(4))
def test_mutated_json_is_rejected_or_matches_json_module(seed):
    rng = random.Random(seed)
    compared_count = 0
    rejected_count = 0
    for _ in range(800):
        json_text = json.dumps(generate_object(rng))
        offset = rng.randrange(len(json_text))
        json_text = json_text[:offset] + rng.choice(["", *'"\\{}[],:-.0e \n']) + json_text[offset + rng.randrange(3) :]
        try:
            parsed_value = parse_json5("/**/" + json_text, "input")  # the comment bypasses the fast path through `json`
        except UsageError as error:
            assert error.kind == "invalid_json", json_text
            message_pattern = r"input:\d+:\d+: " if json_text.strip() else "input contains only comments"
            assert re.match(message_pattern, error.message), json_text
            rejected_count += 1
            continue
        try:
            expected_value = json.loads(json_text)
        except ValueError:
            continue
        assert repr(parsed_value) == repr(expected_value), json_text
        compared_count += 1
    assert compared_count > 100
    assert rejected_count > 100


@pytest.mark.parametrize("seed", range(4))
def test_edit_changes_one_member_and_preserves_comments(seed):
    rng = random.Random(seed)
    comment_ids = itertools.count()

    def generate_padding():
        comments = [f"/* <{next(comment_ids)}> */", f" // <{next(comment_ids)}>, }}\n"]
        return rng.choice(["", " ", "\n  ", "\r\n", *comments])

    for _ in range(60):
        expected_document = {
            "before": generate_value(rng),
            "servers": {name: 1 for name in "abc" if rng.random() < 0.5},
            "z": 0,
        }
        json_text = (
            generate_padding() + serialize_randomly(expected_document, rng, generate_padding) + generate_padding()
        )
        for _ in range(6):
            name = rng.choice("abcde")
            new_entry = None if name in expected_document["servers"] and rng.random() < 0.7 else generate_object(rng)
            edited_text = edit_json5(json_text, "input", ("servers", name), new_entry)
            if new_entry is None:
                del expected_document["servers"][name]
            else:
                expected_document["servers"][name] = new_entry
            assert parse_json5(edited_text, "input") == expected_document, (json_text, edited_text)
            removed_comments = set(re.findall(r"<\d+>", json_text)) - set(re.findall(r"<\d+>", edited_text))
            # Removing a member also removes the comments on both sides of its colon.
            assert len(removed_comments) <= (2 if new_entry is None else 0), (json_text, edited_text)
            json_text = edited_text


@pytest.mark.parametrize("indent", [2, 4, "\t"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_edit_preserves_strict_json_and_its_formatting(indent, newline):
    def format_config(**servers):
        return (json.dumps({"servers": servers, "z": 1}, indent=indent) + "\n").replace("\n", newline)

    first_entry = {"args": ["x"]}
    second_entry = {"env": {"K": "V"}}
    with_both_entries = format_config(a=first_entry, b=second_entry)
    assert edit_json5(format_config(a=first_entry), "input", ("servers", "b"), second_entry) == with_both_entries
    assert edit_json5(with_both_entries, "input", ("servers", "b"), None) == format_config(a=first_entry)
    assert edit_json5(with_both_entries, "input", ("servers", "a"), None) == format_config(b=second_entry)


@pytest.mark.parametrize("text", ["", "\n", "// only a comment"])
def test_edit_of_blank_text_creates_object(text):
    edited_text = edit_json5(text, "input", ("servers", "a"), 1)
    assert parse_json5(edited_text, "input") == {"servers": {"a": 1}}
    assert text.strip() in edited_text


def test_edit_rejects_member_of_array():
    with pytest.raises(UsageError, match="input: 'servers' must be an object") as error_info:
        edit_json5('{"servers": []}', "input", ("servers", "a"), 1)
    assert error_info.value.kind == "invalid_config"
