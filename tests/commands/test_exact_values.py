"""Values are preserved exactly from an argument to the request, and from the response to every output."""

import json
import random
import re
import shlex
from pathlib import Path

import pytest
from servers.faulty_peers import FaultyStdio

EDGE_CASE_NUMBERS = [
    *"4503599627370497.5 1.10 1.0 -0.0 1E5 1e+05 1e-999 0.00001 0.1000000000000000055511151231257827".split(),
    "18446744073709551617",
    "100000000000000000000.0",
    "9" * 400,
]
OVERFLOWING_NUMBERS = ["1e999", "-1.50E+400"]


def generate_number(rng):
    def generate_digits():
        return "".join(rng.choices("0001234567899", k=rng.choice([1, 1, 2, 3, 8, 15, 17, 30])))

    fraction = rng.choice(["", f".{generate_digits()}", f".{generate_digits()}"])
    exponent = rng.choice(["", "", rng.choice("eE") + rng.choice(["", "+", "-"]) + generate_digits()[:2]])
    return str(int(rng.choice(["", "-"]) + generate_digits())) + fraction + exponent


def generate_numbers(seed):
    rng = random.Random(seed)
    return EDGE_CASE_NUMBERS + [generate_number(rng) for _ in range(500)]


def parse_exact(text):
    """Parse `text` as strict JSON. Each number becomes a list whose only item is its literal text."""

    def wrap_literal(literal):
        return [literal]

    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_int=wrap_literal, parse_float=wrap_literal, parse_constant=reject_constant)


@pytest.fixture
def get_sent_arguments(cli, recorder):
    """A function that returns the arguments of the last call, parsed from the bytes that the server received."""
    properties = {
        "n": {"type": "array", "items": {"type": "number"}},
        "i": {"type": "integer"},
        "s": {},
        "either": {"type": ["string", "array"]},
    }
    recorder.set_tools({"t": {"properties": properties}})
    script = f'tee -a "{recorder.directory}/wire" | {shlex.join([recorder.entry["command"], *recorder.entry["args"]])}'
    cli.configure(s={**recorder.entry, "command": "sh", "args": ["-c", script]})

    def read_last_arguments():
        cli("request", "s", "ping")  # after this response, tee has written all earlier messages
        calls = [line for line in (recorder.directory / "wire").read_text().splitlines() if "tools/call" in line]
        return parse_exact(calls[-1])["params"]["arguments"]

    return read_last_arguments


def test_numbers_are_exact_in_every_argument_form(cli, get_sent_arguments):
    for seed, form in enumerate(["pairs", "array", "raw", "object", "file", "stdin", "batch"]):
        number_literals = generate_numbers(seed)
        array = f"[{','.join(number_literals)}]"
        (cli.cwd / "n.json").write_text(array)
        call = ["call", "s", "t"]
        arguments, stdin = {
            "pairs": (call + [f"n={number}" for number in number_literals], None),
            "array": (call + [f"n={array}"], None),
            "raw": (call + [f"n:={array}"], None),
            "object": (call + [f"{{n: {array}}}"], None),
            "file": (call + ["n:=@n.json"], None),
            "stdin": (call + ["n:=@-"], array),
            "batch": (["batch"], f'{{"server": "s", "tool": "t", "arguments": {{"n": {array}}}}}'),
        }[form]
        cli(*arguments, input=stdin)
        assert get_sent_arguments() == {"n": parse_exact(array)}, form


def test_fraction_is_not_rounded_for_integer_parameter(cli, recorder, get_sent_arguments):
    for argument in ("i=4503599627370497.5", "i=1.00000000000000000001", "i=1e-999"):
        assert "'i' must be int" in cli("call", "s", "t", argument, exit_code=2, kind="invalid_arguments").message
    assert recorder.list_calls() == []
    cli("call", "s", "t", "i=9007199254740993.0")
    assert get_sent_arguments() == {"i": ["9007199254740993"]}


def test_ambiguous_json_is_rejected_with_two_working_hints(cli, recorder, get_sent_arguments):
    json_text = '["a b"]'
    hint = cli("call", "s", "t", f"either={json_text}", exit_code=2, kind="invalid_arguments").hint
    assert recorder.list_calls() == []
    array_argument, string_argument = (token for token in shlex.split(hint) if token.startswith("either:="))
    cases = [
        ([array_argument], ["a b"]),
        ([string_argument], json_text),
        ([f"either={json_text}", "--no-check"], json_text),
    ]
    for arguments, expected_value in cases:
        cli("call", "s", "t", *arguments)
        assert get_sent_arguments() == {"either": expected_value}


def test_file_is_decoded_as_utf16_only_with_bom(cli, get_sent_arguments):
    for file_bytes, expected_text in ((b"a\0b\0", "a\0b\0"), (b"\0a\0b", "\0a\0b"), ("é!".encode("utf-16"), "é!")):
        (cli.cwd / "data").write_bytes(file_bytes)
        cli("call", "s", "t", "s@=data")
        assert get_sent_arguments() == {"s": expected_text}


@pytest.fixture
def build_arguments(cli, tmp_path):
    """A function that returns the arguments that make the tool `verbatim` respond with the JSON text `result`."""
    cli.configure(s=FaultyStdio(tmp_path / "faulty").entry)
    return lambda result: json.dumps({"line": f'{{"jsonrpc": "2.0", "id": ID, "result": {result}}}'})


def read_saved_file(command_result):
    return Path(re.search(r"bytes are in (.+)", command_result.stderr)[1]).read_text()


def test_result_numbers_are_exact_in_every_output(cli, build_arguments):
    rows = ",".join(generate_numbers(10) + OVERFLOWING_NUMBERS)
    structured_json = f'{{"rows": [{rows}], "deep": [[[[[[[{{"n": 1.10}}]]]]]]]}}'
    result = f'{{"content": [], "structuredContent": {structured_json}}}'
    call = ["call", "s", "verbatim", build_arguments(result)]
    line = f'{{"id": 1.10, "server": "s", "tool": "verbatim", "arguments": {build_arguments(result)}}}'
    assert parse_exact(cli(*call).stdout) == parse_exact(structured_json)
    assert parse_exact(cli(*call, "--json").stdout) == parse_exact(result)
    assert parse_exact(read_saved_file(cli(*call, "--max-bytes", 500))) == parse_exact(structured_json)
    assert parse_exact(read_saved_file(cli(*call, "--max-bytes", 500, "--json"))) == parse_exact(result)
    assert parse_exact(cli("batch", input=line).stdout) == {"id": ["1.10"], "result": parse_exact(result)}
    assert parse_exact(cli("batch", "--text", input=line).stdout.removeprefix("1.10: ")) == parse_exact(structured_json)
    assert parse_exact(read_saved_file(cli("batch", "--max-bytes", 500, input=line))) == parse_exact(result)

    blocks = f'[{{"type": "text", "text": "Done", "_meta": {structured_json}}}]'
    arguments = build_arguments(f'{{"content": {blocks}, "structuredContent": {structured_json}}}')
    stderr = cli("call", "s", "verbatim", arguments, "-o", "out").stderr
    assert parse_exact((cli.cwd / "out").read_text()) == parse_exact(blocks)
    assert parse_exact(stderr.splitlines()[1]) == parse_exact(structured_json)


def test_numbers_are_exact_in_saved_and_reformatted_text_block(cli, build_arguments):
    block_json = f'{{"total": 1.10, "rows": [{",".join(generate_numbers(11) + OVERFLOWING_NUMBERS)}]}}'
    arguments = build_arguments(json.dumps({"content": [{"type": "text", "text": block_json}]}))
    result = cli("call", "s", "verbatim", arguments, "--max-bytes", 500)
    saved_text = read_saved_file(result)
    assert saved_text.count("\n") > 500
    assert parse_exact(saved_text) == parse_exact(block_json)
    assert '"total":1.10' in result.stdout


def test_non_finite_numbers_are_printed_as_strings(cli, build_arguments):
    arguments = build_arguments('{"content": [], "structuredContent": [NaN, Infinity, -Infinity]}')
    result = parse_exact(cli("call", "s", "verbatim", arguments, "--json").stdout)
    assert result["structuredContent"] == ["NaN", "Infinity", "-Infinity"]
