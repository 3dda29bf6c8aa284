"""Fixtures for the tests of sessions."""

import copy
import shutil
from pathlib import Path

import pytest
from sessions.helpers import TOOLS


@pytest.fixture
def server(recorder):
    """A recorder with the write `echo` and the read-only tool `read`."""
    recorder.set_tools(TOOLS)
    return recorder


@pytest.fixture
def cli_of_second_install(cli_with_daemon, tmp_path):
    """A runner with the home of `cli_with_daemon` and another installation of mcpc, which has its own daemon."""
    cli = copy.copy(cli_with_daemon)
    cli.mcpc_command = [
        *cli_with_daemon.mcpc_command[:-1],
        shutil.copy(cli_with_daemon.mcpc_command[-1], str(tmp_path / "second-install")),
    ]
    yield cli
    cli.close()


@pytest.fixture
def cli_without_daemon_access(cli_of_second_install):
    """A caller that, as in a sandbox, can neither reach the daemon of `cli_with_daemon` nor start its own."""
    for directory in map(Path, cli_of_second_install.list_daemon_directories()):
        directory.parent.mkdir(0o700, parents=True, exist_ok=True)
        directory.mkdir()
        directory.chmod(0o755)  # mcpc uses only a private directory
    return cli_of_second_install
