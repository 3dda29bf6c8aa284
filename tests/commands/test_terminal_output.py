"""Color, escaping of control characters, and line wrapping on a terminal."""

import json
import re

from commands.result_builders import CONTROL_SEQUENCES, build_result_call, build_text_block, configure_result_server
from terminal import Terminal


def run_on_terminal(cli, *arguments, exit_code=0, env=None):
    terminal = Terminal(cli, *arguments, env=env)
    assert terminal.finish() == exit_code, terminal.text
    return terminal


def has_color(terminal):
    return bool(re.search(rb"\x1b\[[0-9;]*m", terminal.raw_output))


def assert_no_control_sequences(terminal):
    assert not re.search("\x1b\\]|\x1b\\[2J|[\x07\x9b\u202e]|\rb", terminal.raw_output.decode())


def test_color_requires_terminal_that_enables_it(cli, recorder):
    configure_result_server(cli, recorder)
    assert has_color(run_on_terminal(cli, "list-tools", "s"))
    assert not has_color(run_on_terminal(cli, "list-tools", "s", env={"NO_COLOR": "1"}))
    assert b"\x1b" not in run_on_terminal(cli, "list-tools", "s", "--refresh", env={"TERM": "dumb"}).raw_output
    piped_result = cli("list-tools", "s", "--refresh", env={"TERM": "xterm"})
    assert piped_result.stdout == "any()\n"
    assert piped_result.stderr == ""


def test_control_characters_in_result_are_escaped(cli, recorder):
    configure_result_server(cli, recorder)
    terminal = run_on_terminal(cli, *build_result_call(build_text_block(CONTROL_SEQUENCES + "\tc")))
    assert_no_control_sequences(terminal)
    assert "a\\x1b]0;title\\x07\\x1b[2J\\x9b\\rb\\u202e\tc\n" in terminal.text
    failing_call = build_result_call(build_text_block(CONTROL_SEQUENCES), isError=True)
    assert_no_control_sequences(run_on_terminal(cli, *failing_call, exit_code=1))


def test_json_is_indented_escaped_and_valid(cli_without_daemon, recorder):
    configure_result_server(cli_without_daemon, recorder)
    block = build_text_block(CONTROL_SEQUENCES)
    terminal = run_on_terminal(cli_without_daemon, *build_result_call(block), "--json")
    assert_no_control_sequences(terminal)
    assert json.loads(terminal.text[terminal.text.index("{\n  ") :]) == {"content": [block]}


def test_control_characters_in_tool_definition_are_escaped(cli_without_daemon, recorder):
    parameter = {"enum": [CONTROL_SEQUENCES], "description": CONTROL_SEQUENCES}
    schema = {"properties": {CONTROL_SEQUENCES: parameter}, "required": [CONTROL_SEQUENCES]}
    tool_name = "t" + CONTROL_SEQUENCES
    recorder.set_tools({tool_name: {"description": CONTROL_SEQUENCES, "inputSchema": schema}})
    cli_without_daemon.configure(s=recorder.entry)
    for arguments in ([], ["s"], ["search", "title"], ["info", "s", tool_name]):
        terminal = run_on_terminal(cli_without_daemon, *arguments)
        assert_no_control_sequences(terminal)
        assert "title" in terminal.text


def test_listings_are_wrapped_to_terminal_width(cli_without_daemon, recorder):
    schema = {"properties": {f"key_{index}": {} for index in range(12)}}
    recorder.set_tools({f"tool_{index}": schema for index in range(20)})
    cli_without_daemon.configure(s=recorder.entry)
    run_on_terminal(cli_without_daemon)  # fills the cache, so that the listings below print no status line
    for arguments in ([], ["list-tools"]):
        output = run_on_terminal(cli_without_daemon, *arguments).text
        output_lines = [line for line in output.splitlines() if not line.startswith("Next")]
        assert len(output_lines) > 2
        assert max(map(len, output_lines)) < 80
