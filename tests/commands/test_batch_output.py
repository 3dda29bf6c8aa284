"""The output of `batch`: line numbers, --stop-on-error, --failures and --text."""

import json

import pytest
from harness import wait_until


def build_line(*block_texts, is_error=False, **fields):
    result = {"content": [{"type": "text", "text": text} for text in block_texts], "isError": is_error}
    return json.dumps({"server": "s", "tool": "any", "arguments": {"result": result}, **fields}) + "\n"


SUCCESS_LINE = build_line("ok")
TOOL_ERROR_LINE = build_line("disk full", is_error=True)
UNKNOWN_TOOL_LINE = build_line(tool="anny")


@pytest.fixture
def run_batch(cli, recorder):
    recorder.set_tools({"any": {}})
    cli.configure(s=recorder.entry)
    return lambda batch_lines, *flags, exit_code=1: cli(
        "batch", *flags, input="".join(batch_lines), exit_code=exit_code
    )


def parse_responses(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_response_has_line_number_if_output_line_differs(run_batch):
    result = run_batch([SUCCESS_LINE, "not json\n", "\n", SUCCESS_LINE, " \r\n", build_line("x", id="a")])
    responses = parse_responses(result)
    assert [response.get("line") for response in responses] == [None, None, 4, 6]
    assert [response.get("id") for response in responses] == [None, None, None, "a"]


@pytest.mark.parametrize("flags", [[], ["--parallel", 4]], ids=["serial", "parallel"])
def test_failures_flag_prints_only_failures_and_count(run_batch, recorder, flags):
    result = run_batch([TOOL_ERROR_LINE, SUCCESS_LINE, "\n", UNKNOWN_TOOL_LINE, SUCCESS_LINE], "--failures", *flags)
    tool_error_response, unknown_tool_response = parse_responses(result)
    assert tool_error_response["line"] == 1
    assert tool_error_response["result"]["isError"] is True
    assert unknown_tool_response["line"] == 4
    assert unknown_tool_response["error"]["exit"] == 2
    assert unknown_tool_response["error"]["kind"] == "unknown_tool"
    assert result.stderr == "note: 2 of 4 calls failed\n"
    assert len(recorder.list_calls()) == 3


def test_failures_flag_saves_no_successful_result(cli, run_batch):
    batch_lines = [build_line("x" * 500)] * 3
    result = run_batch(batch_lines, "--failures", "--max-bytes", 100, "--output-dir", "output", exit_code=0)
    assert result.stdout == ""
    assert result.stderr == "note: 0 of 3 calls failed\n"
    assert list((cli.cwd / "output").iterdir()) == []


@pytest.mark.parametrize(
    "failing_line, call_count", [(TOOL_ERROR_LINE, 2), ("{\n", 1)], ids=["tool_error", "invalid_line"]
)
def test_stop_on_error_starts_no_call_after_failure(run_batch, recorder, failing_line, call_count):
    result = run_batch([SUCCESS_LINE, failing_line, SUCCESS_LINE, SUCCESS_LINE], "--stop-on-error")
    assert len(parse_responses(result)) == 2
    assert len(recorder.list_calls()) == call_count
    assert result.stderr.startswith("warning: ")
    assert "line 2 failed" in result.stderr


def test_stop_on_error_reports_calls_in_progress(cli, run_batch, recorder):
    cli.configure(s={**recorder.entry, "session": {"parallelWrites": True}})
    slow_call_trigger = cli.cwd / "finish_slow_call"
    failure_trigger = cli.cwd / "finish_failing_call"
    slow_line = build_line(arguments={"until": str(slow_call_trigger)})
    failing_line = build_line(arguments={"until": str(failure_trigger), "result": {"content": [], "isError": True}})
    process = cli.start("batch", "--stop-on-error", "--parallel", 2)
    process.stdin.write((failing_line + slow_line + SUCCESS_LINE * 20).encode())
    process.stdin.close()
    wait_until(lambda: len(recorder.list_calls()) == 2)
    failure_trigger.touch()
    assert json.loads(process.stdout.readline())["result"]["isError"]
    slow_call_trigger.touch()
    assert len(process.stdout.readlines()) == 1
    assert process.wait(30) == 1
    assert len(recorder.list_calls()) == 2


@pytest.mark.parametrize("flags", [[], ["--parallel", 4]], ids=["serial", "parallel"])
def test_stop_on_error_does_not_wait_for_more_input(cli, run_batch, flags):
    process = cli.start("batch", "--stop-on-error", *flags)
    process.stdin.write(TOOL_ERROR_LINE.encode())
    process.stdin.flush()
    assert process.wait(20) == 1


def test_text_flag_prefixes_each_line_with_id_or_line_number(run_batch):
    structured_result = {"content": [{"type": "text", "text": "Found 1."}], "structuredContent": {"name": "Ada"}}
    batch_lines = [
        build_line("a\nb", "c"),
        "\n",
        build_line(id="x"),
        TOOL_ERROR_LINE,
        UNKNOWN_TOOL_LINE,
        build_line(id=70, arguments={"result": structured_result}),
    ]
    output_lines = run_batch(batch_lines, "--text").stdout.splitlines()
    assert output_lines[:5] == ["1: a", "1: b", "1: c", "x: ", "4 failed (1): disk full"]
    assert output_lines[-2:] == ["70: Found 1.", '70: {"name":"Ada"}']
    assert "did you mean any?" in output_lines[5]
    assert all(line.startswith("5 failed (2): ") for line in output_lines[5:-2])
    assert run_batch([SUCCESS_LINE, TOOL_ERROR_LINE], "--text", "--failures").stdout == "2 failed (1): disk full\n"
