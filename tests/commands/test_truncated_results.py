"""A result over --max-bytes: its preview, its shape summary, the saved file and the warning."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from commands.result_builders import build_result_call, build_text_block, configure_result_server

ROWS = [{"id": number, "name": f"row {number}", "tags": ["a"], "owner": None} for number in range(300)]
PAGE = {"items": ROWS, "nextCursor": "c2Vjb25k", "note": "n" * 300}
SHAPE = '{"items":[300 × {"id":int, "name":str, "tags":[str], "owner":null}], "nextCursor":"c2Vjb25k", "note":str(300)}'
CSV_TEXT = "".join(f"{number},row\n" for number in range(20_001))
TRUNCATION_WARNING = re.compile(r"^warning: .*truncated.* \d+ bytes are in (.+)", re.MULTILINE)
PAGE_RESULTS = {
    "text": {"content": [build_text_block(json.dumps(PAGE))]},
    "indented-text": {"content": [build_text_block(json.dumps(PAGE, indent=2))]},
    "second-block": {"content": [build_text_block("Found 300."), build_text_block(json.dumps(PAGE))]},
    "structured": {"content": [], "structuredContent": PAGE},
    "text-and-structured": {"content": [build_text_block(json.dumps(PAGE))], "structuredContent": PAGE},
    "embedded": {"content": [{"type": "resource", "resource": {"uri": "x://a", "text": json.dumps(PAGE)}}]},
}
parametrize_output_formats = pytest.mark.parametrize("flags", [[], ["--json"]], ids=["text", "json"])


def prepare_result_call(cli, recorder, tool_result):
    """Write `tool_result` to a file, and return the arguments of a call that makes `recorder` return it."""
    configure_result_server(cli, recorder)
    (cli.cwd / "result.json").write_text(json.dumps(tool_result))
    return "call", "s", "any", "result:=@result.json"


@pytest.fixture
def truncate_result(cli_without_daemon, recorder):
    """A function that returns the truncated text of a result, and the path of the saved file that stderr names."""

    def run_call(tool_result, *flags):
        arguments = prepare_result_call(cli_without_daemon, recorder, tool_result)
        result = cli_without_daemon(*arguments, "--max-bytes", 1000, *flags)
        output = result.parse_json()["content"][0]["text"] if "--json" in flags else result.stdout
        return output, Path(TRUNCATION_WARNING.search(result.stderr)[1])

    return run_call


def parse_suggested_command(output):
    """Return the expression and the path of the suggested command on the last line of `output`."""
    argv = shlex.split(output.splitlines()[-1])
    assert argv[:2] == ["mcpc", "jmespath"]
    return argv[2], Path(argv[3])


def parse_saved_path(output):
    return Path(re.search(r"the complete result is in (.+) \]", output)[1])


def test_max_bytes_prints_preview_and_saves_complete_result(cli, recorder):
    configure_result_server(cli, recorder)
    arguments = build_result_call(build_text_block("é" * 50), build_text_block("end"))
    output = cli(*arguments, "--max-bytes", 11, "--output-dir", "saved").stdout
    assert output.startswith("ééééé\n[truncated at 11 of 105 bytes;")
    saved_path = parse_saved_path(output)
    assert saved_path.parent == cli.cwd / "saved"
    assert saved_path.read_bytes() == cli(*arguments, "--max-bytes", 105, env={"MCPC_MAX_BYTES": 5}).stdout_bytes
    assert cli(*arguments, env={"MCPC_MAX_BYTES": 4}).stdout.startswith("éé\n[truncated")


def test_truncated_json_result_keeps_structure_and_is_error_field(cli_without_daemon, recorder):
    configure_result_server(cli_without_daemon, recorder)
    block = build_text_block("x" * 500)
    arguments = build_result_call(block, isError=True)
    truncated_result = cli_without_daemon(*arguments, "--json", "--max-bytes", 40, exit_code=1).parse_json()
    assert truncated_result["isError"] is True
    saved_path = parse_saved_path(truncated_result["content"][0]["text"])
    assert json.loads(saved_path.read_text())["content"] == [block]


@parametrize_output_formats
@pytest.mark.parametrize("tool_result", PAGE_RESULTS.values(), ids=PAGE_RESULTS)
def test_truncated_json_shows_shape_and_is_saved_in_short_lines(truncate_result, tool_result, flags):
    output, saved_path = truncate_result(tool_result, *flags)
    assert f"\nShape: {SHAPE}\n" in output
    assert len(output.encode()) <= 1100 + 2 * len(str(saved_path))  # --max-bytes excludes the truncation marker
    assert "row 299" in saved_path.read_text()
    expression, json_path = parse_suggested_command(output)
    assert expression in ("items[:3]", "structuredContent.items[:3]")
    assert json.loads(json_path.read_text())
    matching_lines = [line for line in json_path.read_text().splitlines() if "row 123" in line]
    assert matching_lines
    assert min(map(len, matching_lines)) < 100


@pytest.mark.parametrize(
    "value, expected_expression",
    [
        (ROWS, "[:3]"),
        ({"a": {"b": ROWS}, "c": [1, 2]}, "a.b[:3]"),
        ({"it's quoted": {"@odata": ROWS}}, '"it\'s quoted"."@odata"[:3]'),
        ([{"rows": ROWS}], "[0].rows[:3]"),
        ({row["name"]: row["id"] for row in ROWS}, "keys(@)[:50]"),
        ({"byName": {row["name"]: row for row in ROWS}}, "byName.keys(@)[:50]"),
    ],
    ids=lambda parameter: parameter if isinstance(parameter, str) else "",
)
def test_suggested_command_selects_longest_array_or_map(truncate_result, value, expected_expression):
    output, saved_path = truncate_result({"content": [build_text_block(json.dumps(value))]})
    expression, json_path = parse_suggested_command(output)
    assert expression == expected_expression
    assert json_path == saved_path
    assert json.loads(saved_path.read_text()) == value


def test_shape_marks_keys_of_only_some_rows_as_optional(truncate_result):
    rows = [{**ROWS[0], "error": "not found", "parts": [1, 2]}, *ROWS[1:]]
    output, _ = truncate_result({"content": [build_text_block(json.dumps(rows))]})
    assert '"owner":null, "error"?:str, "parts"?:[int]}]\n' in output


def test_text_that_starts_like_json_is_saved_verbatim(truncate_result):
    log_text = "[INFO] started\n" * 200
    output, saved_path = truncate_result({"content": [build_text_block(log_text)]})
    assert "Shape" not in output
    assert saved_path.suffix == ".txt"
    assert saved_path.read_text() == log_text


@parametrize_output_formats
def test_preview_excludes_meta_and_icons(truncate_result, flags):
    metadata = {"_meta": {"trace": "m" * 2000}, "icons": [{"src": "data:image/png;base64," + "Q" * 2000}]}
    links = [{**metadata, "type": "resource_link", "uri": f"x://{'u' * 50}/{number}"} for number in range(30)]
    cases = [
        ({"content": [build_text_block(CSV_TEXT)]}, "0,row\n"),
        ({"content": links}, "x://uu"),
        (PAGE, '{"items":'),
    ]
    for fields, expected_prefix in cases:
        output, _ = truncate_result({**metadata, **fields}, *flags)
        assert output.startswith(expected_prefix)
        assert "mmm" not in output
        assert "QQQ" not in output


def test_large_structured_content_is_truncated_on_stderr(cli_without_daemon, recorder):
    tool_result = {"content": [build_text_block("Found 300.")], "structuredContent": PAGE}
    arguments = prepare_result_call(cli_without_daemon, recorder, tool_result)
    result = cli_without_daemon(*arguments, "--max-bytes", 1000)
    assert result.stdout == "Found 300.\n"
    assert f"Shape: {SHAPE}" in result.stderr
    assert len(result.stderr) < 2000


@parametrize_output_formats
def test_max_bytes_variable_truncates_pipe_but_not_file(cli, recorder, flags):
    arguments = [*prepare_result_call(cli, recorder, {"content": [build_text_block(CSV_TEXT)]}), *flags]
    env = {"MCPC_MAX_BYTES": 4000}
    output_path = cli.cwd / "output.csv"

    def run_with_stdout_file(*extra_flags):
        """Run the call with stdout redirected to `output_path`, and return its stderr."""
        with output_path.open("wb") as file:
            process = cli.start(*arguments, *extra_flags, env=env, stdin=subprocess.DEVNULL, stdout=file)
            stderr = process.communicate(timeout=60)[1].decode()
        assert process.returncode == 0, stderr
        return stderr

    piped_result = cli(*arguments, env=env)
    assert len(piped_result.stdout) < 6000
    assert TRUNCATION_WARNING.search(piped_result.stderr)
    assert run_with_stdout_file() == ""
    assert output_path.read_text() == cli(*arguments).stdout
    assert TRUNCATION_WARNING.search(run_with_stdout_file("--max-bytes", 4000))
    assert len(output_path.read_text()) < 6000
