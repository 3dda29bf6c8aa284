"""`login --no-browser` off a terminal, and the `login --callback` that completes it."""

import json

from login.login_assertions import assert_login_fails
from servers.oauth_user import fetch_redirect_url, get_token_path, parse_url_query, start_pending_login


def test_callback_with_wrong_state_or_server_keeps_pending_login(cli, server):
    cli.configure(work={"url": server.url}, other={"url": server.url})
    redirect_url = fetch_redirect_url(start_pending_login(cli, "work"))
    result = assert_login_fails(cli, "--callback", redirect_url.replace("state=", "state=0"))
    assert "no pending login" in result.message
    assert parse_url_query(redirect_url)["code"] not in result.stderr
    assert "another server" in assert_login_fails(cli, "other", "--callback", redirect_url).message
    assert "'iss'" in assert_login_fails(cli, "--callback", redirect_url.replace("iss=", "iss=0")).message
    result = cli("login", "--callback", redirect_url.partition("&")[0], exit_code=2, kind="invalid_url")
    assert "quotes" in result.hint
    assert server.provider.list_received("/token") == []
    cli("login", "--callback", redirect_url)
    assert "no pending login" in assert_login_fails(cli, "--callback", redirect_url).message
    assert len(server.provider.list_received("/token")) == 1
    assert "code_verifier" not in get_token_path(cli).read_text()


def test_expired_pending_login_is_rejected_and_removed(cli_without_daemon, server):
    authorization_url = start_pending_login(cli_without_daemon, server.url)
    token_path = get_token_path(cli_without_daemon)
    token_document = json.loads(token_path.read_text())
    [entry] = token_document["entries"].values()
    entry["discard_at"] -= 3601
    token_path.write_text(json.dumps(token_document))
    result = assert_login_fails(cli_without_daemon, "--callback", fetch_redirect_url(authorization_url))
    assert "expired" in result.message
    assert server.provider.list_received("/token") == []
    start_pending_login(cli_without_daemon, server.url)
    assert parse_url_query(authorization_url)["state"] not in token_path.read_text()


def test_callback_uses_config_file_and_flags_of_pending_login(cli_without_daemon, server):
    (cli_without_daemon.cwd / "servers.json").write_text(json.dumps({"mcpServers": {"work": {"url": server.url}}}))
    authorization_url = start_pending_login(
        cli_without_daemon, "work", "--config", "servers.json", "--client-id", "app"
    )
    cli_without_daemon("login", "--callback", fetch_redirect_url(authorization_url), cwd=cli_without_daemon.tmp)
    [token_request] = server.provider.list_received("/token")
    assert token_request.form["client_id"] == "app"


def test_echoed_code_and_verifier_are_masked(cli_without_daemon, server):
    server.provider.routes["/token"] = lambda request: (
        400,
        {"error": "invalid_grant", "error_description": request.body},
    )
    redirect_url = fetch_redirect_url(start_pending_login(cli_without_daemon, server.url))
    result = assert_login_fails(cli_without_daemon, "--callback", redirect_url, "--trace")
    assert "code=***&code_verifier=***" in result.message
    assert parse_url_query(redirect_url)["code"] not in result.stderr


def test_rejected_offline_access_scope_hints_login_without_it(cli_without_daemon, server):
    server.provider.metadata["scopes_supported"] = ["read", "offline_access"]
    server.provider.override_route("/authorization", lambda request: True, {"error": "invalid_scope"})
    redirect_url = fetch_redirect_url(start_pending_login(cli_without_daemon, server.url))
    result = assert_login_fails(cli_without_daemon, "--callback", redirect_url)
    assert "--scope read" in result.hint


def test_unwritable_token_file_prints_no_url(cli_without_daemon, server):
    lock_path = get_token_path(cli_without_daemon).with_name("tokens.json.lock")
    lock_path.mkdir(parents=True)  # unlike a permission change, this also blocks root
    result = cli_without_daemon("login", server.url, "--no-browser", exit_code=None, kind="file_error")
    assert "/authorization" not in result.stdout
