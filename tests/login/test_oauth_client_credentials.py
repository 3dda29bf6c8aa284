"""The `client_credentials` grant, which needs no user or browser."""

from servers.oauth_user import get_token_path

CALL = ("call", "work", "echo", "text=hello")
OAUTH_SETTINGS = {"grant": "client_credentials", "clientId": "robot", "clientSecret": "${KEY}"}


def test_token_is_requested_automatically_and_secret_is_not_stored(cli, server):
    provider = server.provider
    cli.env["KEY"] = "top-secret"
    cli.configure(work={"url": server.url, "oauth": OAUTH_SETTINGS})
    assert "echo" in cli().stdout
    cli(*CALL)
    assert len(provider.list_received("/token")) == 1
    provider.access_tokens.clear()
    cli(*CALL)
    cli("call", "work", "write")
    cli(*CALL, env={"KEY": "rotated-secret"})
    requested_scopes = [request.form["scope"] for request in provider.list_token_requests("client_credentials")]
    assert requested_scopes == ["read", "read", "read write", "read"]
    assert provider.list_authorizations() == []
    assert "-secret" not in get_token_path(cli).read_text()


def test_token_is_requested_when_token_file_is_not_writable(cli_without_daemon, server):
    cli_without_daemon.env["KEY"] = "top-secret"
    cli_without_daemon.configure(work={"url": server.url, "oauth": OAUTH_SETTINGS})
    cli_without_daemon("login", "work")
    server.provider.access_tokens.clear()
    lock_path = get_token_path(cli_without_daemon).with_name("tokens.json.lock")
    lock_path.unlink()
    lock_path.mkdir()  # unlike a permission change, this also blocks root
    assert cli_without_daemon(*CALL).stdout == "hello\n"


def test_missing_or_wrong_client_secret_is_reported(cli_without_daemon, server):
    cli_without_daemon.configure(work={"url": server.url, "oauth": {**OAUTH_SETTINGS, "clientSecret": "${KEY:-}"}})
    result = cli_without_daemon(*CALL, exit_code=2, kind="invalid_config")
    assert "oauth.clientId" in result.message
    assert "oauth.clientSecret" in result.message
    server.provider.routes["/token"] = 401, {"error": "invalid_client"}
    cli_without_daemon(*CALL, env={"KEY": "wrong"}, exit_code=4, kind="login_failed")
    result = cli_without_daemon(*CALL, env={"KEY": "wrong"}, exit_code=4)
    assert result.stderr == "error: server 'work': the authorization server rejected the login: invalid_client\n"
