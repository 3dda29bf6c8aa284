"""Fixtures for the sandbox tests."""

import shutil
import tempfile
from pathlib import Path

import pytest
from harness import CliRunner

pytest.register_assert_rewrite("sandbox.sandboxes")


@pytest.fixture
def host_cli(mcpc_command):
    """A runner outside any sandbox. Its directories are not under /tmp, which some sandboxes leave writable."""
    directory = Path(tempfile.mkdtemp(prefix="mcpc-", dir="/var/tmp"))
    cli = CliRunner(mcpc_command, directory, use_daemon=True)
    (cli.cwd / ".git").mkdir()
    yield cli
    cli.close()
    shutil.rmtree(directory)
