"""No token or secret reaches another origin, a log, `--trace`, an error or the cache."""

import base64
import re

import pytest
from servers.oauth_mock import PublicServer, Site, run_protected_server
from servers.oauth_user import get_token_path, log_in
from servers.tls_certificates import CertificateAuthority, create_server_context

from mcpc import ServerSpec, UsageError, apply_url, require_explicit_scheme

ECHO_CALL = ("call", "work", "echo", "text=hello")
API_KEY = "key-5f2b9c1e"
CLIENT_SECRET = "client-secret-8d41"
BASIC_CREDENTIALS = base64.b64encode(f"client:{CLIENT_SECRET}".encode()).decode()


@pytest.fixture
def server():
    with run_protected_server() as server:
        yield server


def log_in_with_secrets(cli, server):
    cli.env.update(KEY=API_KEY, CLIENT_SECRET=CLIENT_SECRET)
    oauth = {"clientId": "client", "clientSecret": "${CLIENT_SECRET}"}
    cli.configure(work={"url": server.url, "headers": {"X-Api-Key": "${KEY}"}, "oauth": oauth})
    return log_in(cli, "work", "--trace", "-v")


def find_secrets(server, *texts):
    """Return the configured secrets, and the tokens and PKCE verifiers of `server`, that occur in `texts`."""
    token_requests = server.provider.list_token_requests("authorization_code")
    verifiers = [request.form["code_verifier"] for request in token_requests]
    secrets = (API_KEY, CLIENT_SECRET, BASIC_CREDENTIALS, *server.provider.issued_secrets, *verifiers)
    return [secret for secret in secrets if secret in "".join(map(str, texts))]


def read_stored_files(cli):
    """Return the text of each file that mcpc has written, except the token file."""
    paths = [path for directory in (cli.home, cli.tmp, cli.cwd) for path in directory.rglob("*") if path.is_file()]
    file_texts = [path.read_text(errors="replace") for path in paths if path != get_token_path(cli)]
    # If the path of HOME is long, the daemon's log is outside these directories.
    return [*file_texts, cli("daemon", "logs", "--tail", 1000).stdout] if cli.use_daemon else file_texts


def test_no_secret_leaks_between_login_and_logout(cli, server):
    results = [log_in_with_secrets(cli, server)]
    server.provider.access_tokens.clear()
    server_commands = [ECHO_CALL, ("info", "work"), ("list-tools", "work"), ("doctor", "work")]
    listing_commands = [(), ("list-servers", "--json"), ("session", "list", "--json")]
    for arguments in (*server_commands, *listing_commands, ("logout", "work")):
        results.append(cli(*arguments, "--trace", "-v"))
    login_result, call_result = results[:2]
    assert "/token" in login_result.stderr
    assert "/token" in call_result.stderr
    assert "tools/call" in call_result.stderr
    stored_texts = read_stored_files(cli)
    assert any("inputSchema" in text for text in stored_texts)
    assert any(re.search(r"started .*work", text) for text in stored_texts) == cli.use_daemon
    outputs = [result.stdout + result.stderr for result in results]
    assert find_secrets(server, *outputs, *stored_texts, get_token_path(cli).read_text()) == []


def test_each_secret_is_sent_only_to_its_recipient(cli_without_daemon, server):
    log_in_with_secrets(cli_without_daemon, server)
    server.provider.access_tokens.clear()
    cli_without_daemon(*ECHO_CALL)
    assert {secret.split("-")[0] for secret in find_secrets(server, *server.requests)} == {"key", "access"}
    provider_secrets = find_secrets(server, *server.provider.requests)
    assert [secret for secret in provider_secrets if secret.startswith(("key-", "access-"))] == []
    assert find_secrets(server, *(request.target for request in server.requests + server.provider.requests)) == []


def test_secrets_echoed_in_server_errors_are_masked(cli, server):
    log_in_with_secrets(cli, server)

    def format_error_text(request):
        return f"bad {request.token} or {request.headers['X-Api-Key']}"

    def build_rpc_error(request):
        error = {"code": -32603, "message": format_error_text(request), "data": {"detail": format_error_text(request)}}
        return 200, {"jsonrpc": "2.0", "id": request.form["id"], "error": error}

    faults = [
        lambda request: (400, format_error_text(request)),
        lambda request: (403, format_error_text(request)),
        lambda request: (500, format_error_text(request)),
        build_rpc_error,
    ]
    outputs = []
    for fault in faults:

        def handle_request(request, fault=fault):
            return server.serve(request) if "discover" in request.body else fault(request)

        server.routes["/mcp"] = handle_request
        for arguments in ((*ECHO_CALL, "--trace"), (*ECHO_CALL, "--json"), ("--refresh",)):
            result = cli(*arguments, exit_code=None)
            assert result.exit_code != 0, result
            assert "bad *** or " in result.stderr, result
            outputs.append(result.stdout + result.stderr)
    assert find_secrets(server, *outputs, *read_stored_files(cli)) == []


def test_secrets_echoed_by_authorization_server_are_masked(cli_without_daemon, server):
    def reject_token_request(request):
        return 400, {"error": "invalid_request", "error_description": f"{request.token} {request.body}"}

    log_in_with_secrets(cli_without_daemon, server)
    server.provider.routes["/token"] = reject_token_request
    result = log_in(cli_without_daemon, "work", "--trace", exit_code=4)
    assert "invalid_request" in result.stderr
    assert "code=***" in result.stderr
    assert find_secrets(server, result.stderr) == []


@pytest.mark.parametrize("status", [307, 308])
def test_cross_origin_redirect_drops_credentials(cli, server, status):
    log_in_with_secrets(cli, server)
    with PublicServer() as other_server:
        server.routes["/mcp"] = status, "", {"Location": other_server.url}
        assert cli(*ECHO_CALL).stdout == "hello\n"
        other_server.routes["/mcp"] = 401, "", {"WWW-Authenticate": server.challenge}
        result = cli(*ECHO_CALL, "--login", env={"BROWSER": "true"}, exit_code=4, kind="login_required")
    assert f"127.0.0.1:{other_server.port}" in result.message
    assert "another origin" in result.hint
    assert find_secrets(server, *other_server.requests) == []


@pytest.mark.parametrize("status", [302, 307])
def test_token_request_does_not_follow_cross_origin_redirect(cli_without_daemon, server, status):
    log_in_with_secrets(cli_without_daemon, server)
    server.provider.access_tokens.clear()
    with Site() as other_site:
        server.provider.routes["/token"] = status, "", {"Location": f"{other_site.origin}/token"}
        result = cli_without_daemon(*ECHO_CALL, exit_code=3, kind="http_error")
    assert other_site.origin in result.message
    assert other_site.requests == []


def test_cross_origin_sse_endpoint_is_rejected(cli_without_daemon):
    with Site() as sse_site, Site() as other_site:
        events = f"event: endpoint\ndata: {other_site.origin}/messages\n\n"
        sse_site.routes["/sse"] = 200, events, {"Content-Type": "text/event-stream"}
        entry = {"url": f"{sse_site.origin}/sse", "type": "sse", "headers": {"X-Api-Key": API_KEY}}
        cli_without_daemon.configure(work=entry)
        result = cli_without_daemon(*ECHO_CALL, exit_code=3, kind="invalid_response")
    assert "another origin" in result.message
    assert f"127.0.0.1:{other_site.port}" in result.message
    assert other_site.requests == []


def test_redirect_from_https_to_http_is_rejected(cli_without_daemon, tmp_path):
    authority = CertificateAuthority(tmp_path / "ca")
    tls_context = create_server_context(authority.create_server_certificate())
    with Site(tls_context) as https_site, PublicServer() as http_server:
        https_site.default_route = 307, "", {"Location": http_server.url}
        cli_without_daemon.configure(work={"url": f"{https_site.origin}/mcp", "caFile": authority.certificate_path})
        result = cli_without_daemon(*ECHO_CALL, exit_code=3, kind="http_error")
    assert f"unsafe redirect to {http_server.origin}" in result.message
    assert http_server.requests == []


def test_credentials_over_http_to_remote_host_require_explicit_scheme():
    def check_url(url):
        require_explicit_scheme(apply_url(ServerSpec("work", ("http",), "", {}), url))

    for url in ("http://mcp.example.com:8000", "mcp.example.com", "localhost:8000"):
        check_url(url)
    with pytest.raises(UsageError, match="no scheme") as error_info:
        check_url("mcp.example.com:8000")
    assert error_info.value.kind == "invalid_url"


def test_secrets_in_url_argument_are_masked_in_errors(cli_without_daemon, server):
    urls = [f"{server.url}?api_key={API_KEY}", server.url.replace("//", f"//client:{CLIENT_SECRET}@")]
    error_outputs = [cli_without_daemon("list-tools", url, "--trace", exit_code=4).stderr for url in urls]
    assert server.requests[0].query == {"api_key": API_KEY}
    assert server.requests[-1].token == f"Basic {BASIC_CREDENTIALS}"
    assert find_secrets(server, *error_outputs, *read_stored_files(cli_without_daemon)) == []


def test_proxy_password_is_absent_from_errors_and_files(cli, server):
    cli.configure(work={"url": server.url})
    with Site() as proxy:
        proxy.default_route = 407, ""
        for scheme in ("http", "socks5"):
            proxy_url = f"{scheme}://client:{API_KEY}@127.0.0.1:{proxy.port}"
            result = cli("--trace", env={"HTTP_PROXY": proxy_url}, exit_code=None)
            assert result.exit_code != 0
            assert "proxy" in result.stderr
            assert find_secrets(server, result.stderr, *read_stored_files(cli)) == []
