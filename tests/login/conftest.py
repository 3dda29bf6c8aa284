"""The OAuth-protected server of the login tests."""

import pytest
from servers.oauth_mock import run_protected_server
from servers.oauth_user import install_mock_browser


@pytest.fixture
def server():
    with run_protected_server() as server:
        yield server


@pytest.fixture
def configured_server(cli_without_daemon, server):
    """Configure `server` under the name `work`, and install the mock browser."""
    cli_without_daemon.configure(work={"url": server.url})
    install_mock_browser(cli_without_daemon)
