"""The checks of `doctor` that need no config entry: a URL, the output directory and the daemon."""

import os
import signal

import pytest
from harness import build_timers_env
from servers.canned import CannedServer


@pytest.fixture
def cli(cli_with_daemon):
    cli_with_daemon.env["PATH"] = str(cli_with_daemon.tmp)  # excludes any other mcpc executable
    return cli_with_daemon


def test_url_is_checked_and_mcpc_launcher_on_path_is_accepted(cli):
    launcher = cli.tmp / "mcpc"
    launcher.write_text("from mcpc import main\n")
    launcher.chmod(0o755)
    with CannedServer() as server:
        [report] = cli("doctor", server.url, "--json").parse_json()["servers"]
    assert report["state"] == "ok"
    assert report["tools"] == 0
    assert report["era"] == "modern"


def test_unwritable_output_directory_is_reported(cli):
    (cli.cwd / "file").touch()
    result = cli("doctor", env={"MCPC_OUTPUT_DIR": cli.cwd / "file" / "out"}, exit_code=1)
    assert "hint: set MCPC_OUTPUT_DIR" in result.stdout


def test_unresponsive_daemon_is_reported(cli):
    daemon_pid = cli("daemon", "start", "--json").parse_json()["pid"]
    os.kill(daemon_pid, signal.SIGSTOP)
    try:
        stdout = cli("doctor", env=build_timers_env(greeting=0.1), exit_code=1).stdout
    finally:
        os.kill(daemon_pid, signal.SIGCONT)
    assert "daemon is unresponsive\nhint: " in stdout
    assert "mcpc daemon restart" in stdout
