"""Mocks of real providers, each based on public reports of its behavior. No test contacts a real provider."""

import urllib.parse

import pytest
from login.login_assertions import assert_login_fails
from servers.oauth_mock import ISSUER_METADATA, RESOURCE_METADATA
from servers.oauth_user import assert_stays_logged_in, log_in, parse_login_hint

pytestmark = pytest.mark.usefixtures("configured_server")


def transform_token_responses(provider, transform):
    provider.routes["/token"] = lambda request: transform(provider.grant(request)[1])


def is_refresh_request(request):
    return request.form["grant_type"] == "refresh_token"


def test_entra_tenant_template_and_api_resource_are_accepted(cli_without_daemon, server):
    provider = server.provider
    for key in ("registration_endpoint", "code_challenge_methods_supported"):
        del provider.metadata[key]
    issuer = f"{provider.origin}/{{tenantid}}/v2.0"
    provider.set_issuer(issuer)
    provider.routes["/common/v2.0/.well-known/openid-configuration"] = provider.routes.pop(ISSUER_METADATA)
    server.metadata.update(resource="api://app", authorization_servers=[f"{provider.origin}/common/v2.0"])
    provider.override_route("/token", lambda request: "resource" in request.form, (400, {"error": "invalid_target"}))
    flags = ("--client-id", "app", "--resource", "false", "--redirect-uri", "http://localhost/callback")
    cli_without_daemon("login", "work", *flags, "--issuer", issuer)
    assert_stays_logged_in(cli_without_daemon, server)


@pytest.mark.parametrize("error", ["invalid_request", "invalid_grant"])
def test_entra_refresh_requires_originally_requested_scopes(cli_without_daemon, server, error):
    """Entra rejects a refresh with no scope, and also one with the scopes of its own token response."""
    rejection = {"error": error, "error_description": "AADSTS90009: the application is requesting a token for itself"}
    transform_token_responses(server.provider, lambda tokens: (200, {**tokens, "scope": "read api://app/.default"}))
    server.provider.override_route(
        "/token", lambda request: is_refresh_request(request) and request.form.get("scope") != "read", (400, rejection)
    )
    log_in(cli_without_daemon, "work")
    assert_stays_logged_in(cli_without_daemon, server)


def test_entra_expires_in_is_string(cli_without_daemon, server):
    transform_token_responses(server.provider, lambda tokens: (200, {**tokens, "expires_in": "5250", "scope": None}))
    log_in(cli_without_daemon, "work")
    assert_stays_logged_in(cli_without_daemon, server)


def test_cognito_lists_scopes_that_client_may_not_request(cli_without_daemon, server):
    provider = server.provider
    del provider.metadata["code_challenge_methods_supported"], server.metadata["scopes_supported"]
    provider.metadata["scopes_supported"] = ["openid", "email", "phone"]
    provider.override_route(
        "/authorization", lambda request: "phone" in request.query.get("scope", ""), {"error": "invalid_scope"}
    )
    cli_without_daemon("login", "work", "--client-id", "app", "--scope", "openid email")
    assert_stays_logged_in(cli_without_daemon, server)


def test_older_atlassian_server_serves_metadata_of_other_host(cli_without_daemon, server):
    server.challenge = 'Bearer realm="OAuth"'
    del server.routes[RESOURCE_METADATA]
    server.routes[ISSUER_METADATA] = server.provider.routes.pop(ISSUER_METADATA)
    cli_without_daemon(*parse_login_hint(assert_login_fails(cli_without_daemon, "work")))
    assert_stays_logged_in(cli_without_daemon, server)


def test_github_token_response_is_form_encoded(cli_without_daemon, server):
    headers = {"Content-Type": "application/x-www-form-urlencoded; charset=utf-8"}
    transform_token_responses(server.provider, lambda tokens: (200, urllib.parse.urlencode(tokens), headers))
    log_in(cli_without_daemon, "work")
    assert_stays_logged_in(cli_without_daemon, server)


def test_slack_token_is_nested_in_authed_user(cli_without_daemon, server):
    transform_token_responses(
        server.provider, lambda tokens: (200, {"ok": True, "authed_user": {**tokens, "token_type": "user"}})
    )
    log_in(cli_without_daemon, "work")
    assert_stays_logged_in(cli_without_daemon, server)


def test_slack_error_has_status_200(cli_without_daemon, server):
    server.provider.routes["/token"] = 200, {"ok": False, "error": "bad_redirect_uri"}
    assert "bad_redirect_uri" in assert_login_fails(cli_without_daemon, "work").message


def test_gitlab_resource_is_list(cli_without_daemon, server):
    server.metadata["resource"] = [server.url]
    log_in(cli_without_daemon, "work")
    assert server.provider.list_authorizations()[0]["resource"] == server.url


def test_api_gateway_renames_challenge_header(cli_without_daemon, server):
    def serve_with_renamed_headers(request):
        status, body, headers = (*server.serve(request), {})[:3]
        return status, body, {f"x-amzn-Remapped-{name}": value for name, value in headers.items()}

    server.routes["/stage/metadata"] = server.routes.pop(RESOURCE_METADATA)
    server.challenge = f'Bearer resource_metadata="{server.origin}/stage/metadata"'
    server.routes["/mcp"] = serve_with_renamed_headers
    log_in(cli_without_daemon, "work")


@pytest.mark.parametrize(
    "response",
    [(403, {"message": "Forbidden"}), (400, {"error": "invalid_redirect_uri"})],
    ids=["AWS WAF", "allowlist"],
)
def test_registration_rejecting_127_0_0_1_is_retried_with_localhost(cli_without_daemon, server, response):
    server.provider.override_route("/registration", lambda request: "127.0.0.1" in request.body, response)
    cli_without_daemon("login", "work")
    assert server.provider.list_authorizations()[0]["redirect_uri"].startswith("http://localhost:")


def test_keycloak_rejects_registration_with_scope(cli_without_daemon, server):
    rejection = {"error": "insufficient_scope", "error_description": "Policy 'Allowed Client Scopes' rejected request"}
    server.provider.override_route("/registration", lambda request: "scope" in request.form, (403, rejection))
    cli_without_daemon("login", "work")
    assert server.provider.list_authorizations()[0]["scope"] == "read"


def test_snowflake_requires_configured_endpoints(cli_without_daemon, server):
    provider = server.provider
    del provider.routes[ISSUER_METADATA]
    assert "authorizationUrl" in assert_login_fails(cli_without_daemon, "work").hint
    endpoints = {"authorizationUrl": f"{provider.origin}/authorization", "tokenUrl": f"{provider.origin}/token"}
    cli_without_daemon.configure(work={"url": server.url, "oauth": {"clientId": "app", **endpoints}})
    cli_without_daemon("login", "work")
    assert_stays_logged_in(cli_without_daemon, server)


def test_salesforce_serves_metadata_of_other_host(cli_without_daemon, server):
    server.metadata["authorization_servers"] = [server.url]
    server.routes[f"{ISSUER_METADATA}/mcp"] = 200, server.provider.metadata
    cli_without_daemon(*parse_login_hint(assert_login_fails(cli_without_daemon, "work")))
    assert_stays_logged_in(cli_without_daemon, server)


def test_gateway_challenge_uses_negotiate_scheme(cli_without_daemon, server):
    server.challenge = "Negotiate"
    log_in(cli_without_daemon, "work")


def test_403_for_metadata_is_reported(cli_without_daemon, server):
    server.provider.routes[ISSUER_METADATA] = 403, {"detail": "Forbidden"}
    assert "HTTP 403" in assert_login_fails(cli_without_daemon, "work").message
