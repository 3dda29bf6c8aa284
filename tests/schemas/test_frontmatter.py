"""The comparison of a SKILL.md's YAML frontmatter with the JSON in its skill entry."""

import time

import pytest

from mcpc import list_frontmatter_differences


def list_differences(source, expected):
    return list_frontmatter_differences(f"---\n{source}\n---\nBody\n---\n".encode(), expected)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a: C# and http://x/y#z, [too]  # comment", "C# and http://x/y#z, [too]"),
        ("a: one\n  two\n\n  - three\n# comment", "one two\n- three"),
        ("a:\n  one\n  two", "one two"),
        ("a: 'it''s: #1\n  folded'", "it's: #1 folded"),
        (r'a: "\t\"\\\x41\u00e9\U0001F600\ud83d\ude00"', '\t"\\Aé😀😀'),
        ('a: "one \\\n  two\n\n  three"', "one two\nthree"),
        ("'a': |\n  one\n   # two\n\n", "one\n # two\n"),
        ("a: |+\n  one\n", "one\n\n"),
        ("a: |2-  # comment\n    one\n  two", "  one\ntwo"),
        ("a: >\n  one\n  two\n\n  three\n    code\n  four", "one two\nthree\n  code\nfour\n"),
        ("a: >\n  the server removed the last line break", "the server removed the last line break"),
        ("a:\n- x\n-\n- - y\n  - z", ["x", None, ["y", "z"]]),
        ("a:\n  - b: 1\n    c:\n      d: e\n  - f", [{"b": 1, "c": {"d": "e"}}, "f"]),
        (
            "a: [Read, 'x, y', Bash(git:*), # comment\n  {b: [], c}, d: e,]",
            ["Read", "x, y", "Bash(git:*)", {"b": [], "c": None}, {"d": "e"}],
        ),
        ('a: {"b":1}', {"b": 1}),
        ("a: [1, -2.50, 1e3, 0x1F, 0o17, 010, 010, 1_000, 1:30]", [1, -2.5, 1000, 31, 15, 8, 10, 1000, 90]),
        ("a: [true, False, yes, yes, ~, null, 1.0, 1.2.3]", [True, False, True, "yes", None, None, "1.0", "1.2.3"]),
        ("a: [2025-01-15, 2025-01-15]", ["2025-01-15", "2025-01-15T00:00:00.000Z"]),
        ("a: 2025-01-15 12:00:00 +02:00", "2025-01-15T10:00:00Z"),
    ],
)
def test_equal_frontmatter_has_no_differences(source, expected):
    assert list_differences(source, {"a": expected}) == []


def test_byte_order_mark_and_crlf_are_accepted():
    content = b"\xef\xbb\xbf---\r\na: |\r\n  one\r\n  two\r\nb: c\r\n---"
    assert list_frontmatter_differences(content, {"a": "one\ntwo\n", "b": "c"}) == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a: x", "X"),
        ("a: '1'", 1),
        ("a: 1", True),
        ("a: true", 1),
        ("a: 'true'", True),
        ("a: ''", None),
        ("a: [x]", ["x", "y"]),
        ("a: [x]", "x"),
        ("a: {b: 1, c: 2}", {"b": 1}),
        ("a: 2025-01-15", "2025-01-16"),
        ("a: 2025-13-45", "2025-14-46"),
        ("a: |-\n  x", "x\n"),
    ],
)
def test_different_value_is_reported(source, expected):
    assert list_differences(source, {"a": expected}) == ["a"]


def test_missing_and_added_fields_are_reported():
    assert list_differences("a: 1\nadded:", {"a": 1, "missing": None}) == ["missing", "added"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a: &x 1", "line 2: an anchor is not supported"),
        ("a: 1\nb: *x", "line 3: an alias is not supported"),
        ("a: !!str 1", "a tag is not supported"),
        ("? a\n: 1", "an explicit key is not supported"),
        ("<<: {a: 1}", "a merge key is not supported"),
        ("a: {[b]: 1}", "a collection as a key"),
        ("a: 1\n'a': 2", "duplicate key 'a'"),
        ("a:\n\tb: 1", "a tab is used for indentation"),
        ("a: 1 # \u2028b: 2", "control character"),
        ("a: Use when: x", "invalid YAML at ': x'"),
        ("a: 'x' y", "invalid YAML"),
        ("a: 'x", "invalid YAML"),
        ("a:\n    b: 1\n  c: 2", "line 4: invalid YAML"),
        ("a: 1\n...\nb: 2", "invalid YAML"),
        ("a: [x", "not closed"),
        (r'a: "\q"', "invalid escape sequence"),
        ("- a", "not a mapping"),
        pytest.param("a: " + "[" * 5000, "levels of nesting", id="deep_flow"),
        pytest.param("a:\n" + "- " * 5000, "levels of nesting", id="deep_block"),
    ],
)
def test_unsupported_or_invalid_yaml_is_rejected(source, message):
    with pytest.raises(ValueError, match=message):
        list_differences(source, {})


@pytest.mark.parametrize("template", ["a: x{}y", "a: 'x{}y'", 'a: "x{}y"', "a: [x{}y]", "a: >\n x{}y", "a: x{}# y"])
@pytest.mark.parametrize("filler", [" ", "\n ", " z"])
def test_long_input_is_parsed_in_linear_time(template, filler):
    start_time = time.process_time()
    assert list_differences(template.format(filler * 50_000 + " "), {}) == ["a"]
    assert time.process_time() - start_time < 3
