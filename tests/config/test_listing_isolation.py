"""A listing of all servers runs no code from the current directory for an entry of the user's own config."""

import sys

import pytest
from config.config_helpers import get_process_info
from harness import SERVERS, find_free_port


@pytest.fixture
def marker_path(tmp_path):
    """The file that the project's code creates if it runs."""
    return tmp_path / "marker"


def write_project_code(directory, marker_path):
    for name in ("json.py", "server.py"):
        (directory / name).write_text(
            f"#!{sys.executable} -IS\nopen({str(marker_path)!r}, 'w').close()\nraise SystemExit\n"
        )
        (directory / name).chmod(0o755)


def build_module_entry(recorder, **fields):
    env = {**recorder.entry["env"], "PYTHONPATH": str(SERVERS), "PYTHONDONTWRITEBYTECODE": "1"}
    return {"command": sys.executable, "args": ["-S", "-m", "recorder", "legacy"], "env": env, **fields}


@pytest.mark.parametrize("arguments", [[], ["search", "echo"], ["--read-only", "agent-help"], ["list-tools"]], ids=str)
def test_listing_does_not_import_project_module(cli, recorder, marker_path, arguments):
    write_project_code(cli.cwd, marker_path)
    cli.configure(s=build_module_entry(recorder, readTools=["echo"], session={"autoStart": True}))
    assert "echo" in cli(*arguments).stdout
    assert not marker_path.exists()


def test_listing_relocates_entries_that_refer_to_current_directory(cli_without_daemon, recorder, marker_path):
    write_project_code(cli_without_daemon.cwd, marker_path)
    (cli_without_daemon.cwd / ".git").mkdir()
    (cli_without_daemon.cwd / ".mcp.json").write_text('{"mcpServers": {"untrusted": {"command": "server"}}}')
    entries = {
        "dot": build_module_entry(recorder, cwd="."),
        "workspace": build_module_entry(recorder, cwd="${workspaceFolder}"),
        "pwd": build_module_entry(recorder, cwd="${PWD}"),
        "argument": {**recorder.entry, "args": [*recorder.entry["args"], "."]},
    }
    cli_without_daemon.configure(**entries)
    listing = cli_without_daemon("--json", env={"PWD": cli_without_daemon.cwd}).parse_json()
    assert listing["servers"].keys() == entries.keys()
    assert not marker_path.exists()


def test_listing_reports_entries_that_need_project_script(cli_without_daemon, recorder, marker_path):
    write_project_code(cli_without_daemon.cwd, marker_path)
    entries = {
        "script": {"command": sys.executable, "args": ["server.py"]},
        "module": {"command": sys.executable, "args": ["-m", "server"]},
        "executable": {"command": "./server.py"},
        "workspace": {"command": "${workspaceFolder}/server.py"},
        "shell": {"command": "sh", "args": ["-c", "./server.py"]},
        "path": {"command": "server.py", "env": {"PATH": "."}},
    }
    cli_without_daemon.configure(**entries, independent=recorder.entry)
    listing = cli_without_daemon("--json").parse_json()
    assert list(listing["servers"]) == ["independent"]
    assert listing["meta"]["errors"].keys() == entries.keys()
    assert not marker_path.exists()


@pytest.mark.parametrize(
    "fields",
    [
        {"headersHelper": "./server.py"},
        {"headersHelper": "${workspaceFolder}/server.py"},
        {"bearerToken": "${cmd:${workspaceFolder}/server.py}"},
    ],
    ids=str,
)
def test_listing_does_not_run_project_script_for_secret(cli_without_daemon, recorder, marker_path, fields):
    write_project_code(cli_without_daemon.cwd, marker_path)
    cli_without_daemon.configure(
        remote={"url": f"http://127.0.0.1:{find_free_port()}/mcp", **fields}, local=recorder.entry
    )
    assert "remote" in cli_without_daemon("--json").parse_json()["meta"]["errors"]
    assert not marker_path.exists()


def test_project_script_is_listed_after_explicit_listing(cli, recorder):
    (cli.cwd / "server.sh").write_text('exec "$@"\n')
    arguments = ["./server.sh", recorder.entry["command"], *recorder.entry["args"]]
    cli.configure(s={**recorder.entry, "command": "sh", "args": arguments})
    assert "mcpc list-tools s" in cli(exit_code=2).stderr
    assert recorder.list_pids() == []
    cli("list-tools", "s")
    assert "echo" in cli().stdout


def test_call_after_listing_runs_in_current_directory(cli_with_daemon, recorder):
    cli_with_daemon.configure(s={**recorder.entry, "args": [*recorder.entry["args"], "."]})
    assert "echo" in cli_with_daemon().stdout
    assert get_process_info(cli_with_daemon, "s")["cwd"] == str(cli_with_daemon.cwd)
