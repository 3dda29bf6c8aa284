"""Fixtures for the daemon tests."""

import shutil
import tempfile
from pathlib import Path

import pytest
from daemon.helpers import set_home


@pytest.fixture
def runner(cli_with_daemon, recorder):
    """A runner with the server `s`. Its home is world-readable, and short enough to contain the daemon's socket."""
    home = Path(tempfile.mkdtemp(prefix="home-", dir="/tmp"))
    home.chmod(0o755)
    set_home(cli_with_daemon, home)
    cli_with_daemon.configure(s=recorder.entry)
    yield cli_with_daemon
    cli_with_daemon.stop_daemon()
    for directory in (home, *cli_with_daemon.list_daemon_directories()):
        shutil.rmtree(directory, ignore_errors=True)
