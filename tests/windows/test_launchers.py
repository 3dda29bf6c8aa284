"""Servers that are started through a .cmd file, like every server that npm installs."""

import os
import sys

import pytest
from harness import SERVERS
from windows.native import SPECIAL_CMD_ARGUMENTS, get_process_info, get_server_script


@pytest.fixture
def launcher_entry(recorder, tmp_path):
    """An entry that starts the recorder through launch.cmd, in a PATH directory with spaces and parentheses."""
    directory = tmp_path / "Program Files (x86)"
    directory.mkdir()
    (directory / "launch.cmd").write_text(f'@"{sys.executable}" -IS "{SERVERS / "recorder.py"}" legacy %*\n')
    (directory / "launch").write_text("#!/bin/sh\n")  # npm also installs a shell script, for Git Bash
    return {"command": "launch", "env": {**recorder.entry["env"], "Path": f"{directory};{os.environ['PATH']}"}}


def test_arguments_are_passed_literally(cli, launcher_entry):
    cli.configure(s={**launcher_entry, "args": SPECIAL_CMD_ARGUMENTS})
    assert get_process_info(cli)["argv"] == SPECIAL_CMD_ARGUMENTS
    assert list(cli.cwd.iterdir()) == []


def test_argument_with_line_break_is_rejected(cli_without_daemon, launcher_entry, recorder):
    cli_without_daemon.configure(s={**launcher_entry, "args": ["a\necho injected"]})
    result = cli_without_daemon("call", "s", "echo", exit_code=2, kind="invalid_arguments")
    assert "line break" in result.message
    assert "launch.cmd" in result.message
    assert recorder.list_pids() == []


def test_empty_pathext_item_does_not_select_shell_script(cli_without_daemon, launcher_entry):
    cli_without_daemon.configure(s=launcher_entry)
    assert cli_without_daemon("call", "s", "echo", env={"PATHEXT": ".EXE;;.CMD;"}).parse_json() == {}


def test_launcher_in_working_directory_is_ignored(cli_without_daemon, launcher_entry):
    (cli_without_daemon.cwd / "launch.cmd").write_text("@exit 9\n")
    cli_without_daemon.configure(s=launcher_entry)
    assert cli_without_daemon("call", "s", "echo").parse_json() == {}


def test_npx_starts_server(cli_without_daemon):
    (cli_without_daemon.cwd / "server.mjs").write_text(f'import "{get_server_script("server-everything").as_uri()}"')
    cli_without_daemon.configure(
        s={"command": "npx", "args": ["--offline", "--no-update-notifier", "-c", "node server.mjs"]}
    )
    assert cli_without_daemon("call", "s", "echo", "message=hi").stdout == "Echo: hi\n"


def test_cmd_slash_c_entry_starts_server(cli_without_daemon, launcher_entry):
    cli_without_daemon.configure(s={**launcher_entry, "command": "cmd", "args": ["/c", "launch", "-y", "@scope/name"]})
    assert get_process_info(cli_without_daemon)["argv"] == ["-y", "@scope/name"]
