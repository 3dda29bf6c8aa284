"""The JUnit XML report of `batch --junit`."""

from xml.etree import ElementTree

import pytest
from debugging.stderr_steps import FAILURE_STEP, SECRET, build_stderr_entry, build_write_request, encode_batch
from servers.rpc import build_text_result


@pytest.fixture
def cli(cli):
    cli.configure(s=build_stderr_entry())
    return cli


def run_failing_batch(cli, batch_text, *flags):
    """Run a batch that exits with 1, and return the `testsuite` element of its report."""
    cli("batch", "--junit", "report.xml", *flags, input=batch_text, exit_code=1)
    return ElementTree.parse(cli.cwd / "report.xml").find("testsuite")


@pytest.mark.parametrize("flags", [["--parallel", 4], ["--text", "--failures"]], ids=["parallel", "text_failures"])
def test_report_has_each_call_in_input_order(cli, flags):
    batch_text = encode_batch(
        build_write_request(id="passes"),
        build_write_request(id=7, expect="@ == 'other'"),
        build_write_request(FAILURE_STEP),
        build_write_request({"result": {"content": [], "isError": True}}, id="no text"),
        {"server": "s", "tool": "wrote"},
    )
    suite = run_failing_batch(cli, batch_text + "not JSON\n", *flags)
    assert [(case.get("name"), [(child.tag, child.get("type")) for child in case]) for case in suite] == [
        ("passes", []),
        ("7", [("failure", "assertion_failed")]),
        ("line 3: write", [("failure", "tool_error")]),
        ("no text", [("failure", "tool_error")]),
        ("line 5: wrote", [("error", "unknown_tool")]),
        ("line 6", [("error", "invalid_batch_line")]),
    ]
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["6", "3", "2"]
    assert 'data: "done"' in suite[1][0].text
    assert suite[2][0].get("message") == "it failed"


def test_report_is_well_formed_for_any_text(cli):
    text = '<a b="c">&]]> \x00\x1b\x0b\ud800\uffff é 😀'
    failure_step = {"result": {**build_text_result(text), "isError": True}}
    requests = [build_write_request(failure_step, id=text), {"server": text, "tool": text}]
    suite = run_failing_batch(cli, encode_batch(*requests))
    assert suite[0].get("name") == '<a b="c">&]]> \\x00\\x1b\\x0b\\ud800\\uffff é 😀'
    assert suite[0][0].text.startswith('<a b="c">&]]> ')
    assert suite[1][0].tag == "error"


def test_report_has_no_secret(cli):
    result = build_text_result(f"key {SECRET}")
    requests = [
        build_write_request({"result": {**result, "isError": True}}, id="tool error"),
        build_write_request({"stderr": "$API_KEY\n"}, {"error": {"code": 1, "message": SECRET}}, id="rpc error"),
        build_write_request({"result": result}, expect="missing", id="assertion"),
    ]
    suite = run_failing_batch(cli, encode_batch(*requests))
    assert [case.get("name") for case in suite if SECRET.encode() in ElementTree.tostring(case)] == []


@pytest.mark.parametrize("arguments", [[], ["missing.jsonl"]], ids=["empty_input", "missing_file"])
def test_usage_error_replaces_earlier_report(cli, arguments):
    report_path = cli.cwd / "report.xml"
    report_path.write_text('<testsuites tests="9"/>')
    cli("batch", *arguments, "--junit", report_path, exit_code=2)
    assert ElementTree.parse(report_path).getroot().get("tests") == "0"


def test_unwritable_report_fails_before_first_call(cli, recorder):
    cli.configure(s=recorder.entry)
    cli("batch", "--junit", cli.cwd, input=encode_batch({"server": "s", "tool": "echo"}), exit_code=2)
    assert recorder.list_calls() == []
