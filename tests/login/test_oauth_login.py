"""`mcpc login` and its flags, and the conditions under which other commands start a login."""

import os
import signal
import socket
import urllib.error
import urllib.parse

import pytest
from harness import find_free_port, wait_until
from login.login_assertions import assert_login_fails
from servers.oauth_browser import visit_url
from servers.oauth_mock import PublicServer
from servers.oauth_user import Login, fetch_redirect_url, get_token_path, install_mock_browser, log_in, parse_login_hint
from terminal import Terminal

CALL = ("call", "work", "echo", "text=hello")


def get_redirect_port(login):
    return urllib.parse.urlsplit(login.query["redirect_uri"]).port


def list_requested_scopes(server):
    return [query["scope"] for query in server.provider.list_authorizations()]


def test_login_prints_authorization_url_and_opens_browser(cli, server):
    list_opened_urls = install_mock_browser(cli)
    cli.configure(work={"url": server.url})
    result = cli("login", "work", "--json")
    assert result.parse_json() == {"server": "work", "loggedIn": True}
    (authorization_url,) = list_opened_urls()
    assert authorization_url in result.stderr
    assert cli(*CALL).stdout == "hello\n"


def test_redirect_listener_binds_loopback_and_ignores_other_requests(cli_without_daemon, server):
    login = Login(cli_without_daemon, "login", server.url, env={"BROWSER": "true"})
    redirect_uri = login.query["redirect_uri"]
    assert redirect_uri.startswith("http://127.0.0.1:")
    port = get_redirect_port(login)
    with socket.socket() as probe_socket:  # a listener bound to 0.0.0.0 would accept this connection
        probe_socket.settimeout(2)
        assert probe_socket.connect_ex(("127.0.0.2", port)) != 0
    with socket.create_connection(("127.0.0.1", port)):  # browsers open idle connections in advance
        for unrelated_url in (redirect_uri, f"http://127.0.0.1:{port}/favicon.ico?code=1"):
            with pytest.raises(urllib.error.HTTPError, match="404"):
                visit_url(unrelated_url)
        page = visit_url(login.url)
        login.finish()
    assert "return to the terminal" in page
    assert not any(secret in page for secret in server.provider.issued_secrets)


def test_no_browser_leaves_redirect_port_closed(cli_without_daemon, server):
    """A browser shows the redirect URL only after its request has ended."""
    list_opened_urls = install_mock_browser(cli_without_daemon)
    login = Login(cli_without_daemon, "login", server.url, "--no-browser")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", get_redirect_port(login))).close()
    login.finish(f"  '{fetch_redirect_url(login.url)}#_=_' \n")
    assert list_opened_urls() == []


@pytest.mark.parametrize(
    "keys_template, expected_text",
    [
        ("\x04", "stdin"),  # Ctrl-D
        ("http://127.0.0.1/callback?code=abc&state=old\n", "'state'"),
        ("http://127.0.0.1/callback?state={state}&error=access_denied&error_description=no\n", "access_denied: no"),
        ("http://127.0.0.1/callback?state={state}&error=call_us&iss=https://example.com\n", "'iss'"),
    ],
)
def test_invalid_redirect_url_sends_no_token_request(cli_without_daemon, server, keys_template, expected_text):
    login = Login(cli_without_daemon, "login", server.url, "--no-browser", "--json")
    result = login.finish(keys_template.format(**login.query), exit_code=4)
    result.assert_error_kind("login_failed")
    assert expected_text in result.message
    assert "call_us" not in result.stderr
    assert server.provider.list_received("/token") == []
    assert not get_token_path(cli_without_daemon).exists()


def test_401_without_terminal_exits_4_with_login_hint(cli, server):
    list_opened_urls = install_mock_browser(cli)
    cli.configure(work={"url": server.url})
    expected_stderr = "error: server 'work' requires a login\nhint: to log in, run: mcpc login work\n"
    assert cli(*CALL, exit_code=4).stderr == expected_stderr
    assert f"mcpc login {server.url}" in cli("list-tools", server.url, exit_code=4, kind="login_required").hint
    assert list_opened_urls() == []
    assert server.provider.requests == []


def test_401_with_login_flag_logs_in_and_continues_call(cli, server):
    cli.configure(work={"url": server.url})
    if cli.use_daemon:
        cli("daemon", "start", env={"BROWSER": "true"})  # the caller's BROWSER must override the daemon's
    list_opened_urls = install_mock_browser(cli)
    assert cli(*CALL, "--login").stdout == "hello\n"
    assert len(list_opened_urls()) == 1
    assert len(server.list_calls()) == 1


def test_401_on_terminal_logs_in_and_continues_call(cli, server):
    install_mock_browser(cli)
    cli.configure(work={"url": server.url})
    terminal = Terminal(cli, *CALL)
    terminal.expect("(?s)To log in.*\nhello\n")
    assert terminal.finish() == 0


def test_ctrl_c_cancels_login_and_releases_port(cli, server):
    cli.configure(work={"url": server.url, "oauth": {"redirectUri": f"http://localhost:{find_free_port()}/back"}})
    terminal = Terminal(cli, *CALL, env={"BROWSER": "true"})
    terminal.expect("To log in")
    terminal.type("\x03")
    assert terminal.finish() == -signal.SIGINT
    install_mock_browser(cli)
    wait_until(lambda: cli(*CALL, "--login", exit_code=None).stdout == "hello\n")


def test_parallel_calls_share_one_login(cli, server):
    list_opened_urls = install_mock_browser(cli)
    cli.configure(work={"url": server.url})
    batch_input = '{"server": "work", "tool": "echo"}\n' * 4
    assert cli("batch", "--parallel", 4, "--login", input=batch_input).stdout.count('"result"') == 4
    assert len(list_opened_urls()) == 1


@pytest.mark.parametrize("arguments", [(), ("search", "echo"), ("list-tools",), ("-f", "hosts"), ("doctor",)], ids=str)
def test_multi_server_commands_never_start_login(cli, server, arguments):
    list_opened_urls = install_mock_browser(cli)
    cli.configure(work={"url": server.url})
    (cli.cwd / "hosts").write_text(server.url)
    terminal = Terminal(cli, *arguments, "--login")
    terminal.expect("requires a login")
    assert terminal.finish() != 0
    assert list_opened_urls() == []
    assert server.provider.requests == []


@pytest.mark.parametrize("settings", [{"headers": {"authorization": "Bearer static"}}, {"oauth": False}], ids=str)
def test_authorization_header_or_oauth_false_disables_oauth(cli_without_daemon, server, settings):
    cli_without_daemon.configure(work={"url": server.url})
    log_in(cli_without_daemon, "work")
    cli_without_daemon.configure(work={"url": server.url, **settings})
    server.requests.clear()
    server.provider.requests.clear()
    assert "HTTP 401" in cli_without_daemon(*CALL, "--login", exit_code=4, kind="login_required").message
    assert "'oauth'" in cli_without_daemon("login", "work", exit_code=2, kind="invalid_usage").message
    assert {request.token for request in server.requests} == {"static" if "headers" in settings else ""}
    assert server.provider.requests == []


def test_running_daemon_applies_login_and_logout_immediately(cli_with_daemon, server):
    cli_with_daemon.configure(work={"url": server.url})
    cli_with_daemon(exit_code=4)
    daemon_pid = cli_with_daemon("daemon", "status", "--json").parse_json()["pid"]
    for _ in range(2):
        log_in(cli_with_daemon, "work")
        assert "echo" in cli_with_daemon().stdout
        cli_with_daemon(*CALL)
        assert server.list_calls()[-1].token == list(server.provider.access_tokens)[-1]
        assert cli_with_daemon("logout", "work").stdout == "Logged out of work.\n"
        assert "mcpc login work" in cli_with_daemon(exit_code=4).stderr
        for arguments in (CALL, ("list-tools", "work")):
            assert "mcpc login work" in cli_with_daemon(*arguments, exit_code=4, kind="login_required").hint
    assert cli_with_daemon("logout", "work").stdout == "Not logged in to work.\n"
    assert cli_with_daemon("daemon", "status", "--json").parse_json()["pid"] == daemon_pid


def test_insufficient_scope_hints_login_with_that_scope(cli, server):
    cli.configure(work={"url": server.url})
    log_in(cli, "work")
    result = cli("call", "work", "write", "text=x", exit_code=4, kind="login_required")
    assert parse_login_hint(result) == ["login", "work", "--scope", "write"]
    log_in(cli, "work", "--scope", "write")
    assert cli("call", "work", "write", "text=x").stdout == "x\n"
    assert list_requested_scopes(server) == ["read", "read write"]


def test_new_login_keeps_previous_scopes_until_logout(cli_without_daemon, server):
    log_in(cli_without_daemon, server.url, "--scope", "read,write", "--scope", "admin")
    log_in(cli_without_daemon, server.url)
    cli_without_daemon("logout", server.url)
    log_in(cli_without_daemon, server.url)
    assert list_requested_scopes(server) == ["read write admin", "read write admin", "read"]


@pytest.mark.parametrize("source", ["flags", "config"])
def test_preregistered_client_is_used_and_persisted(cli_without_daemon, server, source):
    provider = server.provider
    redirect_uri = "https://app.example.com/back"
    oauth = {"clientId": "app", "clientSecret": "${KEY}", "scopes": ["a", "b"], "redirectUri": redirect_uri}
    flags = ("--client-id", "app", "--client-secret-env", "KEY", "--scope", "a b", "--redirect-uri", redirect_uri)
    cli_without_daemon.env["KEY"] = "top secret"
    cli_without_daemon.configure(work={"url": server.url, "oauth": oauth if source == "config" else {}})
    log_in(cli_without_daemon, "work", *(flags if source == "flags" else ()))
    log_in(cli_without_daemon, "work")
    for query in provider.list_authorizations():
        assert query["client_id"] == "app"
        assert query["redirect_uri"] == redirect_uri
        assert query["scope"].startswith("a b")
    authorization_headers = [request.headers["Authorization"] for request in provider.list_received("/token")]
    assert authorization_headers == ["Basic YXBwOnRvcCUyMHNlY3JldA=="] * 2  # app:top%20secret
    assert provider.list_received("/registration") == []


@pytest.mark.parametrize("is_supported", [True, False])
def test_client_metadata_url_is_client_id_if_supported(cli_without_daemon, server, is_supported):
    metadata_url = "https://app.example.com/client.json"
    server.provider.metadata["client_id_metadata_document_supported"] = is_supported
    log_in(cli_without_daemon, server.url, "--client-metadata-url", metadata_url)
    assert (server.provider.list_authorizations()[0]["client_id"] == metadata_url) == is_supported


@pytest.mark.parametrize("has_endpoint", [True, False], ids=["rejected", "unsupported"])
def test_registration_failure_hints_client_flags(cli_without_daemon, server, has_endpoint):
    server.provider.routes["/registration"] = 403, {"error": "unapproved_software_statement"}
    if not has_endpoint:
        del server.provider.metadata["registration_endpoint"]
    result = cli_without_daemon("login", server.url, "--no-browser", exit_code=4, kind="registration_failed")
    assert ("unapproved_software_statement" in result.message) == has_endpoint
    for flag in ("--client-id", "--client-secret-env", "--redirect-uri", "--client-metadata-url"):
        assert flag in result.hint


def test_redirect_uri_that_cannot_be_bound_is_rejected(cli_without_daemon, server):
    env = {"BROWSER": "true"}
    remote_uri = "https://app.example.com/back"
    result = assert_login_fails(cli_without_daemon, server.url, "--redirect-uri", remote_uri, env=env)
    assert remote_uri in result.message
    assert "--no-browser" in result.hint
    result = assert_login_fails(cli_without_daemon, server.url, "--redirect-uri", f"{server.origin}/back", env=env)
    assert f"listen on {server.address}" in result.message
    assert "port" in result.hint


def test_inapplicable_login_exits_2(cli_without_daemon, server):
    cli_without_daemon.configure(stdio={"command": os.devnull})
    assert "local" in cli_without_daemon("login", "stdio", exit_code=2, kind="invalid_usage").message
    result = cli_without_daemon("login", server.url, "--client-secret-env", "KEY", exit_code=2, kind="missing_variable")
    assert "KEY" in result.message
    with PublicServer() as public_server:
        assert (
            "no login"
            in cli_without_daemon("login", public_server.url, exit_code=2, kind="unsupported_feature").message
        )


def test_login_succeeds_when_only_tool_calls_require_token(cli_without_daemon, server):
    def require_token_for_calls(request):
        return server.serve(request) if request.form["method"] == "tools/call" else PublicServer.serve(server, request)

    server.routes["/mcp"] = require_token_for_calls
    cli_without_daemon("call", server.url, "echo", exit_code=4, kind="login_required")
    log_in(cli_without_daemon, server.url)
    assert cli_without_daemon("call", server.url, "echo", "text=x").stdout == "x\n"


def test_rejected_new_token_does_not_cause_login_loop(cli_without_daemon, server):
    list_opened_urls = install_mock_browser(cli_without_daemon)
    server.routes["/mcp"] = 401, "", {"WWW-Authenticate": f'{server.challenge}, error="invalid_token"'}
    result = log_in(cli_without_daemon, server.url, "--json", exit_code=4)
    result.assert_error_kind("login_failed")
    assert "new credentials" in result.message
    result = cli_without_daemon("list-tools", server.url, "--login", exit_code=4, kind="login_required")
    assert "new access token: invalid_token" in result.message
    assert len(list_opened_urls()) == 1
