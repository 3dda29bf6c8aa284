"""The examples in the help run as printed, against the servers that they name."""

import os
import subprocess

import pytest
from harness import find_free_port, kill_process_group, run_server
from interop.real_servers import build_node_entry, build_skills_entry
from servers.oauth_mock import run_protected_server
from servers.oauth_user import install_mock_browser

from mcpc import COMMAND_HELP

EXAMPLE_HOST = "localhost:3000"


@pytest.fixture
def cli(cli_with_daemon, tmp_path):
    """Return a runner that has `mcpc` on PATH, and the servers `files`, `demo`, `handbook` and `tracker`."""
    launcher = tmp_path / "bin" / "mcpc"
    launcher.parent.mkdir()
    launcher.symlink_to(cli_with_daemon.mcpc_command[-1])
    cli_with_daemon.env["PATH"] = f"{launcher.parent}{os.pathsep}{cli_with_daemon.env['PATH']}"
    (cli_with_daemon.cwd / "README.md").write_text("# Example\n")
    install_mock_browser(cli_with_daemon)
    with run_protected_server() as tracker:
        cli_with_daemon.configure(
            files=build_node_entry("mcp-server-filesystem", cli_with_daemon.cwd),
            demo=build_node_entry("mcp-server-everything"),
            handbook=build_skills_entry(),
            tracker={"url": tracker.url},
        )
        yield cli_with_daemon


def read_examples(cli, *topic):
    """Return the script under the heading `Examples:` of a help page."""
    section = cli("help", *topic).stdout.partition("\nExamples:\n")[2].partition("\n\n")[0]
    script = "\n".join(line.removeprefix("  ") for line in section.splitlines())
    assert "mcpc" in script
    return script


def start_script(cli, script):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(["sh", "-ec", script], env=cli.env, cwd=cli.cwd, start_new_session=True, **streams)


def assert_script_succeeds(cli, script):
    process = start_script(cli, script)
    try:
        output = process.communicate(timeout=120)[0].decode()
    finally:
        kill_process_group(process)
    assert process.returncode == 0, output


def test_main_examples_succeed(cli):
    assert_script_succeeds(cli, read_examples(cli))


@pytest.mark.parametrize("command", sorted(COMMAND_HELP.keys() - {"scan", "watch"}))
def test_command_examples_succeed(cli, command):
    assert_script_succeeds(cli, read_examples(cli, command))


def test_scan_example_succeeds(cli):
    port = find_free_port()
    entry = build_node_entry("mcp-server-everything", "streamableHttp")
    with run_server([entry["command"], *entry["args"]], port, env={**cli.env, "PORT": str(port)}):
        assert_script_succeeds(cli, read_examples(cli, "scan").replace(EXAMPLE_HOST, f"localhost:{port}"))
    assert "get-sum" in (cli.cwd / "servers.json").read_text()


def test_watch_example_subscribes(cli):
    process = start_script(cli, read_examples(cli, "watch"))
    try:
        first_line = process.stdout.readline()
    finally:
        kill_process_group(process)
    assert first_line.startswith(b"note: watching")
