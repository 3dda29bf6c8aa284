"""How the progress and log notifications of a call are printed."""

import json

from servers.elicitation_setup import build_work_arguments, configure_elicitation_server, parametrize_eras
from terminal import Terminal

ERASE_LINE_SEQUENCE = b"\r\x1b[K"


@parametrize_eras
def test_progress_is_shown_on_terminal_and_erased_before_result(cli, release_path, era):
    configure_elicitation_server(cli, era)
    notifications = [{"progress": 0.5}, {"progress": 2, "total": 4, "message": "half\nway \x1b[2J" + " on" * 50}]
    terminal = Terminal(cli, *build_work_arguments(*notifications, until=release_path))
    terminal.expect(r"0\.5.*2/4 half way")
    release_path.touch()
    assert terminal.finish() == 0
    *status_lines, result_line = terminal.raw_output.split(ERASE_LINE_SEQUENCE)
    assert result_line == b'"done"\r\n'
    for status_line in status_lines:
        assert len(status_line.decode()) < 80
        assert b"\x1b" not in status_line
        assert b"\n" not in status_line


def test_progress_is_not_shown_on_dumb_terminal(cli_without_daemon, modern_server):
    terminal = Terminal(cli_without_daemon, *build_work_arguments({"progress": 1}), env={"TERM": "dumb"})
    assert terminal.finish() == 0
    assert terminal.raw_output == b'"done"\r\n'


@parametrize_eras
def test_pipe_receives_logs_only_if_verbose_and_never_progress(cli, era):
    server = configure_elicitation_server(cli, era)
    arguments = build_work_arguments(
        {"level": "info", "data": "a\x1b[2J"}, {"progress": 1}, {"level": "error", "logger": "db", "data": [1]}
    )
    assert cli(*arguments).stderr == ""
    assert "logLevel" not in json.dumps(server.list_calls())
    assert not server.list_received("logging/setLevel")

    result = cli(*arguments, "-v")
    assert result.stdout == '"done"\n'
    assert result.stderr == "note: s [info] a\\x1b[2J\nnote: s [error db] [1]\n"
    session_log_levels = [request["params"]["level"] for request in server.list_received("logging/setLevel")]
    assert session_log_levels == (["debug", "info"] if era == "legacy" else [])
    request_log_level = server.list_calls()[-1]["_meta"].get("io.modelcontextprotocol/logLevel")
    assert request_log_level == (None if era == "legacy" else "debug")
