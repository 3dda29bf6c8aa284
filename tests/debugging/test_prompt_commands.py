"""The commands `info`, `search`, `logs` and `restart` of the interactive prompt."""

import re

from debugging.stderr_steps import build_stderr_entry


def test_info_and_search_describe_tools(cli, recorder):
    recorder.set_tools({"add_note": {"type": "object", "properties": {"title": {"description": "The heading"}}}})
    cli.configure(s=recorder.entry)
    assert "The heading" in cli("connect", "s", input="info add_note title\n").stdout
    assert "add_note(" in cli("connect", "s", input="search add a note\n").stdout


def test_logs_of_configured_server_has_output_from_before_restart(cli):
    cli.configure(s=build_stderr_entry(STARTUP_TEXT="starting\n"))
    output = cli("connect", "s", input="write\nrestart\nlogs\n").stdout
    assert len(set(re.findall(r"(?m)^\[process (\d+),.*\nstarting$", output))) == 2


def test_restart_of_command_starts_new_process_with_same_flags(cli):
    entry = build_stderr_entry()
    arguments = ["-e", "STARTUP_TEXT=starting", entry["command"], *entry["args"]]
    output = cli("connect", *arguments, input='write steps:=[{"stderr":"-old"}]\nlogs\nrestart\nlogs 1\n').stdout
    assert re.fullmatch(r"done\nstarting-old\nRestarted .*\nstarting\n", output)


def test_tool_has_priority_over_command_without_slash(cli, recorder):
    recorder.set_tools({"restart": {"type": "object"}})
    cli.configure(s=recorder.entry)
    cli("connect", "s", input="restart\nrestart\n/restart\nrestart\n")
    methods = [message.get("method") for message in recorder.list_received()]
    events = [method for method in methods if method in ("started", "tools/call")]
    assert events == ["started", "tools/call", "tools/call", "started", "tools/call"]


def test_logs_rejects_invalid_line_count(cli):
    cli.configure(s=build_stderr_entry())
    assert "LINES must be a positive integer" in cli("connect", "s", input="logs 0\n", exit_code=2).stderr
