"""`logout` revokes the tokens if the provider supports it, and keeps them only to retry a failed revocation."""

import json

import pytest
from servers.oauth_mock import Site
from servers.oauth_user import get_token_path, log_in


@pytest.fixture
def server(server):
    server.provider.enable_revocation()
    return server


def is_token_store_empty(cli):
    return json.loads(get_token_path(cli).read_text())["entries"] == {}


def test_logout_revokes_both_tokens_of_that_server_only(cli, server):
    provider = server.provider
    cli.configure(work={"url": server.url}, home={"url": server.url})
    log_in(cli, "home")
    home_access_tokens = dict(provider.access_tokens)
    home_refresh_tokens = dict(provider.refresh_tokens)
    log_in(cli, "work")
    result = cli("logout", "work", "--json", "--trace")
    assert result.parse_json() == {"server": "work", "loggedIn": False, "revoked": True}
    assert provider.access_tokens == home_access_tokens
    assert provider.refresh_tokens == home_refresh_tokens
    forms = [request.form for request in provider.list_received("/revocation")]
    assert [form["token_type_hint"] for form in forms] == ["refresh_token", "access_token"]
    assert {form["client_id"] for form in forms} == {f"client-of-{provider.port}"}
    assert not any(secret in result.stderr for secret in provider.issued_secrets)


@pytest.mark.parametrize("grant", ["authorization_code", "client_credentials"])
@pytest.mark.parametrize("secret", ["sesame", "${cmd:echo sesame}"])
def test_confidential_client_authenticates_revocation(cli_without_daemon, server, grant, secret):
    cli_without_daemon.configure(
        work={"url": server.url, "oauth": {"clientId": "c", "clientSecret": secret, "grant": grant}}
    )
    if grant == "client_credentials":
        cli_without_daemon("login", "work")
    else:
        log_in(cli_without_daemon, "work")
    assert "revoked" in cli_without_daemon("logout", "work").stdout
    revocations = server.provider.list_received("/revocation")
    assert {request.headers["Authorization"] for request in revocations} == {"Basic YzpzZXNhbWU="}  # c:sesame


@pytest.mark.parametrize(
    "response, exit_code",
    [
        ((503, ""), 3),
        ((429, ""), 3),
        (None, 3),
        (lambda request: (400, {"error": "invalid_request", "error_description": request.form["token"]}), 1),
    ],
    ids=["503", "429", "disconnect", "400"],
)
def test_failed_revocation_exits_nonzero_and_can_be_retried(cli_without_daemon, server, response, exit_code):
    provider = server.provider
    log_in(cli_without_daemon, server.url)
    provider.routes["/revocation"] = response
    for kind in ("revocation_failed", None):  # JSON output, then text output
        result = cli_without_daemon("logout", server.url, exit_code=exit_code, kind=kind)
        assert not any(secret in result.stdout + result.stderr for secret in provider.issued_secrets)
    cli_without_daemon("call", server.url, "echo", exit_code=4, kind="login_required")
    provider.enable_revocation()
    assert cli_without_daemon("logout", server.url, "--json").parse_json()["revoked"] is True
    assert provider.refresh_tokens == {}
    assert provider.access_tokens == {}
    assert is_token_store_empty(cli_without_daemon)


@pytest.mark.parametrize("has_failed_before", [False, True])
def test_no_revoke_deletes_tokens_without_request(cli_without_daemon, server, has_failed_before):
    log_in(cli_without_daemon, server.url)
    if has_failed_before:
        server.provider.routes["/revocation"] = 503, ""
        cli_without_daemon("logout", server.url, exit_code=3, kind="revocation_failed")
    server.provider.requests.clear()
    assert cli_without_daemon("logout", server.url, "--no-revoke", "--json").parse_json()["revoked"] is False
    assert server.provider.requests == []
    assert is_token_store_empty(cli_without_daemon)


def test_pending_revocation_survives_new_login(cli_without_daemon, server):
    provider = server.provider
    log_in(cli_without_daemon, server.url)
    provider.routes["/revocation"] = 503, ""
    cli_without_daemon("logout", server.url, exit_code=3, kind="revocation_failed")
    provider.enable_revocation()
    log_in(cli_without_daemon, server.url)
    cli_without_daemon("logout", server.url)
    assert provider.refresh_tokens == {}
    assert is_token_store_empty(cli_without_daemon)


def test_rejected_pending_revocation_does_not_block_later_one(cli_without_daemon, server):
    provider = server.provider
    log_in(cli_without_daemon, server.url)
    (first_token,) = provider.refresh_tokens
    rejection = 401, {"error": "invalid_client"}
    provider.override_route("/revocation", lambda request: request.form["token"] == first_token, rejection)
    cli_without_daemon("logout", server.url, exit_code=1, kind="revocation_failed")
    log_in(cli_without_daemon, server.url)
    cli_without_daemon("logout", server.url, exit_code=1, kind="revocation_failed")
    assert list(provider.refresh_tokens) == [first_token]


def test_revoking_only_refresh_token_counts_as_success(cli_without_daemon, server):
    rejection = 400, {"error": "unsupported_token_type"}
    server.provider.override_route("/revocation", lambda request: request.form["token"].startswith("access"), rejection)
    log_in(cli_without_daemon, server.url)
    result = cli_without_daemon("logout", server.url)
    assert "revoked" in result.stdout
    assert result.stderr == ""


def test_provider_without_revocation_endpoint_gets_no_request(cli_without_daemon, server):
    del server.provider.metadata["revocation_endpoint"]
    log_in(cli_without_daemon, server.url)
    server.provider.requests.clear()
    result = cli_without_daemon("logout", server.url, "--json")
    assert result.parse_json()["revoked"] is False
    assert result.stderr == ""
    assert server.provider.requests == []


def test_credentials_stored_without_endpoint_are_revoked(cli_without_daemon, server):
    log_in(cli_without_daemon, server.url)
    document = json.loads(get_token_path(cli_without_daemon).read_text())
    for credentials in document["entries"].values():
        del credentials["revocation_endpoint"], credentials["settings"]
    get_token_path(cli_without_daemon).write_text(json.dumps(document))
    cli_without_daemon("logout", server.url)
    assert server.provider.refresh_tokens == {}


def test_revocation_does_not_follow_cross_origin_redirect(cli_without_daemon, server):
    log_in(cli_without_daemon, server.url)
    with Site() as other_site:
        server.provider.routes["/revocation"] = 307, "", {"Location": other_site.origin}
        cli_without_daemon("logout", server.url, exit_code=3, kind="revocation_failed")
    assert other_site.requests == []
    cli_without_daemon("call", server.url, "echo", exit_code=4, kind="login_required")


@pytest.mark.parametrize("credential_change", ["logout", "another login"])
def test_cookies_are_cleared_when_credentials_change(cli_with_daemon, server, credential_change):
    def set_cookie(request):
        status, body, headers = (*server.serve(request), {})[:3]
        return status, body, {**headers, "Set-Cookie": "sid=ada"} if request.token == first_token else headers

    cli_with_daemon.configure(work={"url": server.url})
    log_in(cli_with_daemon, "work")
    (first_token,) = server.provider.access_tokens
    server.routes["/mcp"] = set_cookie
    for _ in range(2):
        cli_with_daemon("call", "work", "echo")
    assert server.list_calls()[-1].headers["Cookie"] == "sid=ada"
    if credential_change == "logout":
        cli_with_daemon("logout", "work")
    else:
        log_in(cli_with_daemon, "work")
    server.requests.clear()
    cli_with_daemon("call", "work", "echo", exit_code=4 if credential_change == "logout" else 0)
    assert {request.headers["Cookie"] for request in server.list_received("/mcp")} == {None}
