"""Hints and notes for commands that do less than the user may expect."""

import json
import signal

from servers.canned import CannedServer
from servers.notifying_setup import Watch
from terminal import Terminal


def test_add_with_server_flag_suggests_separator(cli_without_daemon):
    result = cli_without_daemon("add", "s", "npx", "-y", "pkg", exit_code=2, kind="unknown_flag")
    assert "put -- before" in result.hint
    assert not cli_without_daemon.config.exists()


def test_search_of_one_server_reports_no_match(cli_without_daemon, recorder):
    cli_without_daemon.configure(s=recorder.entry)
    result = cli_without_daemon("list-tools", "s", "--search", "zebra")
    assert result.stdout == ""
    assert result.stderr == "note: no tool matches 'zebra'\n"


def test_watch_reports_server_without_notifications(cli_without_daemon):
    with CannedServer() as server:
        watch = Watch(cli_without_daemon, server.url)
        watch.wait_for_stderr("no change notifications")
        assert watch.interrupt() == -signal.SIGINT


def test_serve_on_terminal_reports_that_it_waits_for_client(cli_without_daemon):
    terminal = Terminal(cli_without_daemon, "serve", ".")
    terminal.expect("note: waiting for an MCP client on stdin")
    terminal.type("\x04")
    assert terminal.finish() == 0


def test_unreadable_stdin_is_usage_error(cli, recorder):
    cli.configure(s=recorder.entry)
    with open(cli.tmp / "write_only", "wb") as write_only_file:
        process = cli.start("--json", "call", "s", "echo", "-", stdin=write_only_file)
    assert process.wait(60) == 2
    assert recorder.list_calls() == []
    error = json.loads(process.stderr.read())["error"]
    assert error["kind"] == "file_error"
    assert "Bad file descriptor" in error["message"]
