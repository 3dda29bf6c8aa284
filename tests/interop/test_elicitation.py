"""The elicitation requests of server-everything, with and without a terminal."""

import json

import pytest
from interop.real_servers import build_node_entry, run_everything_server
from terminal import Terminal

FORM_CALL = ["call", "e", "trigger-elicitation-request"]
URL_CALL = ["call", "e", "trigger-url-elicitation", "url=https://example.com/pay"]


@pytest.fixture
def stdio_cli(cli):
    cli.configure(e=build_node_entry("mcp-server-everything"))
    cli.env["BROWSER"] = "true"  # a command that opens nothing
    return cli


def parse_received_response(output):
    """Return the elicitation response that the server echoes in `output`."""
    return json.loads(output.rpartition("Raw result: ")[2])


def test_form_exits_6_unless_answered_by_flags(stdio_cli):
    input_required_result = stdio_cli(*FORM_CALL, exit_code=6)
    assert input_required_result.stdout == ""
    assert "check?:bool  Agree to the terms and conditions\n" in input_required_result.stderr
    assert "hero-2: Green Lantern" in input_required_result.stderr
    assert "pet-2: Dogs" in input_required_result.stderr
    assert "name=VALUE" in input_required_result.stderr
    assert input_required_result.stderr.endswith("decline\n")
    answers = ["name=007", "integer=7", "titledMultipleSelectEnum=fish-2", "titledMultipleSelectEnum=fish-3"]
    result = stdio_cli(*FORM_CALL, *(f"--answer={answer}" for answer in answers))
    content = parse_received_response(result.stdout)["content"]
    assert content["name"] == "007"
    assert content["integer"] == 7
    assert content["number"] == 3.14
    assert content["titledMultipleSelectEnum"] == ["fish-2", "fish-3"]
    assert "check" not in content


def test_form_is_answered_on_a_terminal(stdio_cli):
    terminal = Terminal(stdio_cli, *FORM_CALL)
    input_by_field = {"name": "Ada", "check": "n", "number": "2.5", "untitledMultipleSelectEnum": "['Bass', 'Drums']"}
    while (field := terminal.expect(r"\n  (\w+) \(.*\).*: $|Send .*\[e\]dit: ")[1]) is not None:
        terminal.type(input_by_field.get(field, "") + "\n")
    terminal.type("y\n")
    assert terminal.finish() == 0
    content = parse_received_response(terminal.text)["content"]
    assert content["name"] == "Ada"
    assert content["check"] is False
    assert content["number"] == 2.5
    assert content["untitledMultipleSelectEnum"] == ["Bass", "Drums"]
    assert content["integer"] == 42


def test_url_request_exits_6_unless_accepted_by_flag(stdio_cli):
    assert "\n  https://example.com/pay\n" in stdio_cli(*URL_CALL, exit_code=6, kind="input_required").message
    assert parse_received_response(stdio_cli(*URL_CALL, "--answer", "accept").stdout) == {"action": "accept"}


def test_url_required_by_an_error_is_opened_before_the_retry(stdio_cli):
    terminal = Terminal(stdio_cli, *URL_CALL, "errorPath=true")
    for pattern, input_line in [
        (r"prerequisite[^?]*\? \[y/N\] ", "y"),
        ("Press Enter .*: ", ""),
        (r"example\.com/pay\n.*\[y/N\] ", "n"),
    ]:
        terminal.expect(pattern)
        terminal.type(input_line + "\n")
    assert terminal.finish() == 0
    assert parse_received_response(terminal.text) == {"action": "decline"}


@pytest.mark.parametrize("transport", ["sse", "streamableHttp"])
def test_elicitation_is_answered_over_http(cli, transport):
    with run_everything_server(transport) as url:
        cli.configure(e={"url": url})
        cli(*FORM_CALL, exit_code=6, kind="input_required")
        assert parse_received_response(cli(*FORM_CALL, "--answer", "name=Ada").stdout)["content"]["name"] == "Ada"
        assert parse_received_response(cli(*URL_CALL, "--answer", "decline").stdout) == {"action": "decline"}
