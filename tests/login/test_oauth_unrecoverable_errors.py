"""Logins that cannot succeed report the cause, and open no authorization page."""

import pytest
from servers.oauth_mock import ISSUER_METADATA, PublicServer, run_protected_server

from mcpc import Client, ConfigError, LoginRequired


@pytest.fixture
def server(cli_environment):
    with run_protected_server() as server:
        yield server


def capture_login_error(cli, server, error_class=LoginRequired, **oauth):
    """Connect with the settings `oauth`, assert that no token is requested, and return the `error_class` raised."""
    cli.configure(work={"url": server.url, "oauth": oauth})
    with pytest.raises(error_class) as error_info:
        Client("work", oauth=lambda url: pytest.fail(f"opened {url}")).connect()
    assert server.provider.list_received("/token") == []
    return error_info.value


def test_provider_without_s256_is_rejected(cli_without_daemon, server):
    server.provider.metadata["code_challenge_methods_supported"] = ["plain"]
    error = capture_login_error(cli_without_daemon, server)
    assert error.kind == "login_failed"
    assert "PKCE with S256" in error.message


def test_client_credentials_grant_requires_client_secret(cli_without_daemon, server):
    error = capture_login_error(cli_without_daemon, server, ConfigError, grant="client_credentials", clientId="ci")
    assert error.kind == "invalid_config"
    assert "oauth.clientSecret" in error.message


def test_metadata_without_issuer_is_rejected_without_issuer_hint(cli_without_daemon, server):
    del server.provider.metadata["issuer"]
    error = capture_login_error(cli_without_daemon, server)
    assert error.kind == "login_failed"
    assert "no issuer" in error.message
    assert "--issuer" not in error.fix


def test_provider_without_metadata_hints_endpoint_settings(cli_without_daemon, server):
    del server.provider.routes[ISSUER_METADATA]
    error = capture_login_error(cli_without_daemon, server, authServerMetadataUrl=f"{server.provider.origin}/missing")
    assert error.kind == "login_failed"
    assert "oauth.authorizationUrl" in error.fix


def test_rejected_registration_is_retried_once_without_scope(cli_without_daemon, server):
    server.provider.routes["/registration"] = 400, {"error": "invalid_client_metadata"}
    error = capture_login_error(cli_without_daemon, server)
    assert error.kind == "registration_failed"
    assert "invalid_client_metadata" in error.message
    assert [request.form.get("scope") for request in server.provider.list_received("/registration")] == ["read", None]


def test_error_in_redirect_handler_aborts_login(server):
    def raise_display_error(url):
        raise LoginRequired("no display is available")

    with pytest.raises(LoginRequired, match="no display is available"):
        Client(server.url, on_oauth_redirect=raise_display_error).connect()


def test_login_to_public_server_is_unsupported(cli_without_daemon):
    with PublicServer() as server:
        result = cli_without_daemon("login", server.url, "--no-browser", exit_code=2, kind="unsupported_feature")
    assert "no login" in result.message
