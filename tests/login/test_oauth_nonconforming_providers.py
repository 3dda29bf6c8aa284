"""Providers that violate the specification in unambiguous ways, which mcpc accepts without any setting."""

import socket
import urllib.parse

import pytest
from harness import find_free_port
from login.login_assertions import assert_login_fails
from servers.oauth_mock import ISSUER_METADATA, RESOURCE_METADATA, Site, parse_query
from servers.oauth_user import assert_stays_logged_in, fetch_redirect_url, log_in, parse_login_hint

import mcpc as library

pytestmark = pytest.mark.usefixtures("configured_server")

OPENID_METADATA = "/.well-known/openid-configuration"
ROOT_RESOURCE_METADATA = "/.well-known/oauth-protected-resource"
FAILED_RESPONSES = {
    "500": (500, "oops"),
    "429": (429, ""),
    "401": (401, ""),
    "firewall": (403, "error code: 1010", {"Content-Type": "text/plain"}),
    "web page": (200, "<html>", {"Content-Type": "text/html"}),
    "other JSON": (200, {"message": "not found"}),
    "disconnect": None,
    "redirect loop": lambda request: (302, "", {"Location": request.path}),
}


def list_requested_scopes(server):
    return [query.get("scope") for query in server.provider.list_authorizations()]


@pytest.mark.parametrize("listed_suffix, issuer_suffix", [("/", ""), ("", "/")])
def test_issuer_may_differ_by_trailing_slash_after_host(cli_without_daemon, server, listed_suffix, issuer_suffix):
    server.metadata["authorization_servers"] = [server.provider.origin + listed_suffix]
    server.provider.set_issuer(server.provider.origin + issuer_suffix)
    log_in(cli_without_daemon, "work")
    assert_stays_logged_in(cli_without_daemon, server)


def test_client_is_kept_when_issuer_gains_trailing_slash(cli_without_daemon, server):
    log_in(cli_without_daemon, "work", "--client-id", "app")
    server.provider.set_issuer(server.provider.origin + "/")
    log_in(cli_without_daemon, "work")
    assert [query["client_id"] for query in server.provider.list_authorizations()] == ["app"] * 2


@pytest.mark.parametrize("issuer_suffix", ["/tenant/", "/Tenant", "/", "//"])
def test_issuer_with_different_path_is_rejected(cli_without_daemon, server, issuer_suffix):
    provider = server.provider
    server.metadata["authorization_servers"] = [f"{provider.origin}/tenant"]
    provider.routes[f"{ISSUER_METADATA}/tenant"] = 200, provider.metadata
    provider.set_issuer(provider.origin + issuer_suffix)
    result = assert_login_fails(cli_without_daemon, "work")
    assert f"another issuer, '{provider.origin}{issuer_suffix}'" in result.message


@pytest.mark.parametrize("pkce_metadata", [{}, {"code_challenge_methods_supported": None}], ids=["absent", "null"])
def test_unlisted_pkce_methods_default_to_s256(cli_without_daemon, server, pkce_metadata):
    del server.provider.metadata["code_challenge_methods_supported"]
    server.provider.metadata.update(pkce_metadata)
    log_in(cli_without_daemon, "work")
    assert server.provider.list_authorizations()[0]["code_challenge_method"] == "S256"


AUTH_METHOD_PREDICATES = {
    "client_secret_post": lambda request: request.form.get("client_secret") == "sesame",
    "client_secret_basic": lambda request: request.headers["Authorization"] == "Basic YzpzZXNhbWU=",
    "none": lambda request: not ("client_secret" in request.form or request.headers["Authorization"]),
}


@pytest.mark.parametrize(
    "rejection", [(401, {"error": "invalid_client"}), (400, {"error": "invalid_request"}), (401, "")], ids=str
)
@pytest.mark.parametrize("auth_method", AUTH_METHOD_PREDICATES)
def test_secret_with_auth_method_none_is_sent_in_accepted_form(cli_without_daemon, server, auth_method, rejection):
    client = {"client_id": "c", "client_secret": "sesame", "token_endpoint_auth_method": "none"}
    server.provider.routes["/registration"] = 201, client
    server.provider.override_route(
        "/token", lambda request: not AUTH_METHOD_PREDICATES[auth_method](request), rejection
    )
    log_in(cli_without_daemon, "work")
    assert_stays_logged_in(cli_without_daemon, server)


def test_configured_secret_is_sent_if_only_method_none_is_listed(cli_without_daemon, server):
    server.provider.metadata["token_endpoint_auth_methods_supported"] = ["none"]
    log_in(cli_without_daemon, "work", "--client-id", "c", "--client-secret-env", "KEY", env={"KEY": "sesame"})
    assert server.provider.list_received("/token")[0].form["client_secret"] == "sesame"


@pytest.mark.parametrize("failure", FAILED_RESPONSES)
def test_discovery_continues_after_failed_url(cli_without_daemon, server, failure):
    for site, first_path, fallback_path in (
        (server, RESOURCE_METADATA, ROOT_RESOURCE_METADATA),
        (server.provider, ISSUER_METADATA, OPENID_METADATA),
    ):
        site.routes[fallback_path] = site.routes[first_path]
        site.routes[first_path] = FAILED_RESPONSES[failure]
    log_in(cli_without_daemon, "work")


def test_discovery_continues_after_unreachable_challenge_url(cli_without_daemon, server):
    server.challenge = f'Bearer resource_metadata="http://127.0.0.1:{find_free_port()}/metadata"'
    log_in(cli_without_daemon, "work")


def test_discovery_accepts_relative_challenge_url(cli_without_daemon, server):
    server.challenge = f'Bearer resource_metadata="{RESOURCE_METADATA}"'
    log_in(cli_without_daemon, "work")


def test_http_metadata_url_of_https_server_is_fetched_over_https():
    """Typical behind a TLS-terminating proxy. Loopback allows plain http, so this test mocks the HTTP client."""
    origin = "https://mcp.example.com"
    issuer = "https://login.example.com"
    documents = {
        origin + RESOURCE_METADATA: {"resource": f"{origin}/mcp", "authorization_servers": [issuer]},
        issuer + ISSUER_METADATA: {"issuer": issuer, "token_endpoint": f"{issuer}/token"},
    }

    class MockOAuthHttpClient(library.OAuthHttpClient):
        def fetch_json(self, url):
            assert url.startswith("https:")
            return (200, documents[url]) if url in documents else (404, {})

    spec = library.ServerSpec("work", ("http",), "", {}, url=f"{origin}/mcp")
    header = f'Bearer resource_metadata="http://mcp.example.com{RESOURCE_METADATA}"'
    discovery = library.AuthServerDiscovery(spec, MockOAuthHttpClient(spec, None, None), spec.oauth)
    assert discovery.discover(library.AuthChallenge(spec, spec.url, header)).issuer == issuer


def test_failed_resource_metadata_falls_back_to_server_origin(cli_without_daemon, server):
    server.challenge = "Bearer"
    server.default_route = 500, "no such route"
    del server.routes[RESOURCE_METADATA]
    server.provider.set_issuer(server.origin)
    server.routes[ISSUER_METADATA] = 200, server.provider.metadata
    log_in(cli_without_daemon, "work")


@pytest.mark.parametrize("response", [(404, ""), (503, "")], ids=str)
def test_second_provider_is_used_if_first_has_no_metadata(cli_without_daemon, server, response):
    with Site() as failing_provider:
        failing_provider.default_route = response
        server.metadata["authorization_servers"].insert(0, failing_provider.origin)
        log_in(cli_without_daemon, "work")


def test_discovery_continues_after_metadata_of_other_issuer(cli_without_daemon, server):
    """A gateway may serve its own metadata for every path under its well-known URL."""
    provider = server.provider
    provider.routes[f"{ISSUER_METADATA}/realm"] = 200, dict(provider.metadata)
    issuer = f"{provider.origin}/realm"
    provider.set_issuer(issuer)
    provider.routes[f"/realm{OPENID_METADATA}"] = 200, provider.metadata
    server.metadata["authorization_servers"] = [issuer]
    log_in(cli_without_daemon, "work")


def test_oauth_metadata_is_found_under_issuer_path(cli_without_daemon, server):
    provider = server.provider
    issuer = f"{provider.origin}/realm"
    provider.set_issuer(issuer)
    provider.routes[f"/realm{ISSUER_METADATA}"] = provider.routes.pop(ISSUER_METADATA)
    server.metadata["authorization_servers"] = [issuer]
    log_in(cli_without_daemon, "work")


def test_first_error_is_reported_if_all_metadata_urls_fail(cli_without_daemon, server):
    server.provider.routes[ISSUER_METADATA] = 503, ""
    assert "HTTP 503" in cli_without_daemon("login", "work", exit_code=3, kind="http_error").message


def test_offline_access_is_added_only_to_default_scopes(cli_without_daemon, server):
    server.provider.metadata["scopes_supported"] = ["read", "offline_access"]
    log_in(cli_without_daemon, "work")
    cli_without_daemon("logout", "work")
    log_in(cli_without_daemon, "work", "--scope", "read")
    cli_without_daemon.configure(other={"url": server.url, "oauth": {"scopes": ["write"]}})
    log_in(cli_without_daemon, "other")
    assert list_requested_scopes(server) == ["read offline_access", "read", "write"]


def test_step_up_login_keeps_offline_access(cli_without_daemon, server):
    server.provider.metadata["scopes_supported"] = ["read", "write", "offline_access"]
    log_in(cli_without_daemon, "work")
    result = cli_without_daemon("call", "work", "write", exit_code=4, kind="login_required")
    cli_without_daemon(*parse_login_hint(result))
    assert set(list_requested_scopes(server)[-1].split()) == {"read", "write", "offline_access"}


@pytest.mark.parametrize(
    "path, response",
    [
        ("/authorization", {"error": "invalid_scope"}),
        ("/authorization", {"error": "invalid_request", "error_description": "invalid_scope"}),
        ("/authorization", {"error": "unauthorized_client", "error_description": "offline_access is not allowed"}),
        ("/registration", (400, {"error": "invalid_client_metadata"})),
        ("/registration", (403, {"error": "insufficient_scope"})),
        ("/token", (400, {"error": "invalid_scope"})),
        ("/token", (400, {"error": "not_allowed", "error_description": "Offline tokens not allowed for the client"})),
    ],
    ids=str,
)
def test_rejected_offline_access_is_dropped(cli_without_daemon, server, path, response):
    def has_offline_access(request):
        parameters = server.provider.codes.get(request.form.get("code")) or request.form or request.query
        return "offline_access" in parameters.get("scope", "")

    server.provider.metadata["scopes_supported"] = ["read", "offline_access"]
    server.provider.override_route(path, has_offline_access, response)
    cli_without_daemon("login", "work")
    assert "offline_access" not in list_requested_scopes(server)[-1]


@pytest.mark.parametrize(
    "flags, error, expected_attempt_count",
    [((), "invalid_scope", 2), ((), "access_denied", 1), (("--scope", "read offline_access"), "invalid_scope", 1)],
)
def test_error_is_reported_if_dropping_offline_access_cannot_help(
    cli_without_daemon, server, flags, error, expected_attempt_count
):
    server.provider.metadata["scopes_supported"] = ["read", "offline_access"]
    server.provider.override_route("/authorization", lambda request: True, {"error": error})
    assert error in assert_login_fails(cli_without_daemon, "work", *flags).message
    assert len(list_requested_scopes(server)) == expected_attempt_count


@pytest.mark.parametrize(
    "host, flags, expected_params",
    [
        ("accounts.google.com", (), {"access_type": "offline", "prompt": "consent"}),
        ("accounts.google.com", ("--authorization-param", "prompt="), {"access_type": "offline"}),
        ("accounts.google.com.example.com", (), {}),
    ],
)
def test_access_type_offline_is_sent_only_to_google(cli_without_daemon, server, host, flags, expected_params):
    def authorize_at_mock(url):  # sends only the query of `url`, to the mock provider
        return fetch_redirect_url(f"{server.provider.origin}/authorization?{urllib.parse.urlsplit(url).query}")

    server.provider.metadata["authorization_endpoint"] = f"https://{host}/o/oauth2/v2/auth"
    log_in(cli_without_daemon, "work", *flags, authorize=authorize_at_mock)
    (query,) = server.provider.list_authorizations()
    assert {key: query[key] for key in ("access_type", "prompt") if key in query} == expected_params


@pytest.mark.parametrize("uri", ["http://127.0.0.1/back", "http://localhost/back", "http://localhost"])
def test_loopback_redirect_uri_without_port_gets_free_port(cli_without_daemon, server, uri):
    cli_without_daemon("login", "work", "--client-id", "app", "--redirect-uri", uri)
    first_uri = urllib.parse.urlsplit(server.provider.list_authorizations()[0]["redirect_uri"])
    with socket.create_server(("127.0.0.1", first_uri.port)):
        cli_without_daemon("login", "work")
    second_uri = urllib.parse.urlsplit(parse_query(server.provider.list_received("/token")[1].body)["redirect_uri"])
    assert first_uri.port != second_uri.port
    assert {uri_parts._replace(netloc=uri_parts.hostname).geturl() for uri_parts in (first_uri, second_uri)} == {uri}
