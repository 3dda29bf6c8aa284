"""Config paths, encodings, variable names and file locks on Windows."""

import json
import msvcrt
import subprocess
import time

import pytest
from windows.native import UNICODE_TEXT, get_process_info


def test_config_is_stored_in_appdata(cli_without_daemon, recorder):
    appdata_directory = cli_without_daemon.home / "App Data" / "Roaming"
    cli_without_daemon.env.update(
        APPDATA=str(appdata_directory), LOCALAPPDATA=str(cli_without_daemon.home / "App Data" / "Local")
    )
    cli_without_daemon("add", "s", "--", "C:\\Program Files\\server.exe", UNICODE_TEXT)
    entry = json.loads((appdata_directory / "mcpc" / "mcp_servers.json").read_bytes())["mcpServers"]["s"]
    assert entry["command"] == "C:\\Program Files\\server.exe"
    assert entry["args"] == [UNICODE_TEXT]

    (appdata_directory / "Claude").mkdir()
    (appdata_directory / "Claude" / "claude_desktop_config.json").write_text(
        json.dumps({"mcpServers": {"imported": recorder.entry}})
    )
    cli_without_daemon("import", "claude-desktop")
    assert cli_without_daemon("call", "imported", "echo", "text=a").parse_json() == {"text": "a"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_notepad_and_powershell_encodings_are_read(cli_without_daemon, recorder, encoding):
    config = {"mcpServers": {"s": recorder.entry}}
    (cli_without_daemon.cwd / "c.json").write_text(json.dumps(config, indent=1), encoding)
    arguments = json.dumps({"text": UNICODE_TEXT}, ensure_ascii=False) + "\r\n"
    result = cli_without_daemon("--config", ".\\c.json", "call", "s", "echo", "-", input=arguments.encode("utf-8-sig"))
    assert result.parse_json() == {"text": UNICODE_TEXT}


def test_variable_names_are_case_insensitive(cli, recorder):
    cli.configure(s={**recorder.entry, "env": {**recorder.entry["env"], "Message": "${First_Name}!"}})
    cli.env.update(FIRST_NAME=UNICODE_TEXT, MESSAGE="inherited")
    assert get_process_info(cli)["env"]["MESSAGE"] == f"{UNICODE_TEXT}!"


def test_trust_ignores_case_of_project_path(cli_without_daemon, recorder):
    (cli_without_daemon.cwd / ".mcp.json").write_text(json.dumps({"mcpServers": {"s": recorder.entry}}))
    assert "mcpc trust" in cli_without_daemon("call", "s", "echo", exit_code=2, kind="untrusted_config").hint
    cli_without_daemon("trust")
    assert cli_without_daemon("call", "s", "echo", cwd=str(cli_without_daemon.cwd).swapcase()).parse_json() == {}


def test_concurrent_edits_are_all_applied(cli_without_daemon):
    names = [f"s{index}" for index in range(8)]
    processes = [cli_without_daemon.start("add", name, "http://127.0.0.1:1/mcp") for name in names]
    for process in processes:
        assert process.stderr.read() == b""
        assert process.wait(120) == 0
    assert sorted(json.loads(cli_without_daemon.config.read_bytes())["mcpServers"]) == names


def test_edit_waits_for_file_lock_and_open_reader(cli_without_daemon):
    start_time = time.monotonic()
    cli_without_daemon("add", "first", "http://127.0.0.1:1/mcp")
    unblocked_duration = time.monotonic() - start_time
    lock_files = [path.open("rb") for path in cli_without_daemon.home.rglob("*.lock")]
    assert lock_files
    for lock_file in lock_files:
        msvcrt.locking(lock_file.fileno(), msvcrt.LK_NBLCK, 1)
    add_process = cli_without_daemon.start("add", "second", "http://127.0.0.1:1/mcp")
    with pytest.raises(subprocess.TimeoutExpired):
        add_process.wait(unblocked_duration + 2)  # outlasts an `add` that is not blocked
    with cli_without_daemon.config.open("rb"):  # an open file cannot be replaced
        for lock_file in lock_files:
            lock_file.close()
        with pytest.raises(subprocess.TimeoutExpired):
            add_process.wait(0.3)  # outlasts FileLock's poll interval, but not write_atomically's 1 s of retries
    assert add_process.wait(60) == 0
    assert list(json.loads(cli_without_daemon.config.read_bytes())["mcpServers"]) == ["first", "second"]
