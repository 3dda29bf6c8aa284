"""Fixtures for the tests of calls."""

import pytest
from calls.in_process_daemon import InProcessDaemon
from servers.elicitation_setup import configure_elicitation_server


@pytest.fixture
def release_path(tmp_path):
    """The file whose creation unblocks the mock server's tool call."""
    return tmp_path / "release"


@pytest.fixture
def modern_server(cli_without_daemon):
    """The modern elicitation server, for behavior that depends on neither the era nor a daemon process."""
    return configure_elicitation_server(cli_without_daemon, "modern")


@pytest.fixture
def in_process_daemon(cli_without_daemon, modern_server, monkeypatch):
    daemon = InProcessDaemon(cli_without_daemon)
    yield daemon
    monkeypatch.undo()
    daemon.close()
