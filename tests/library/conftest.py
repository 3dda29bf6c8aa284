"""Fixtures for the library tests."""

import os
import threading

import pytest
from harness import wait_until


@pytest.fixture
def isolated_environment(cli_without_daemon, monkeypatch, capfd):
    """Give the test a temporary home directory, and assert that it prints nothing and leaks no thread."""
    for name in list(os.environ):
        if name.upper().startswith(("XDG_", "MCPC_")) or "PROXY" in name.upper():
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(cli_without_daemon.home))
    monkeypatch.chdir(cli_without_daemon.cwd)
    initial_threads = set(threading.enumerate())
    yield
    wait_until(lambda: set(threading.enumerate()) <= initial_threads)
    assert capfd.readouterr() == ("", "")
