"""Login, refresh and revocation at the real oidc-provider. The MCP server introspects every token."""

import http.cookiejar
import json
import re
import shlex
import subprocess
import urllib.error
import urllib.parse
import urllib.request

import pytest
from harness import SERVERS, find_free_port, run_server
from interop.real_servers import INSTALL_DIRECTORY, NODE
from servers.oauth_mock import RESOURCE_METADATA, PublicServer
from servers.oauth_user import (
    Login,
    expire_stored_tokens,
    get_token_path,
    log_in,
    parse_login_hint,
    start_pending_login,
)

ECHO_CALL = ("call", "work", "echo", "text=hello")
CLIENT_SECRET = "a secret: with+odd%characters"
PORTLESS_REDIRECT_URI = "http://127.0.0.1/back"
SIGNER_COMMAND = shlex.join([str(NODE), str(SERVERS / "oauth_signer.mjs")])
SIGNED_CLIENT = {"clientId": "signed", "clientAssertion": f"${{cmd:{SIGNER_COMMAND}}}"}
KEY_GENERATION_SCRIPT = """
const { privateKey } = crypto.generateKeyPairSync("ec", { namedCurve: "P-256" });
console.log(privateKey.export({ type: "pkcs8", format: "pem" }));
"""


class SameHostRedirectHandler(urllib.request.HTTPRedirectHandler):
    """Follows redirects within the authorization server, so that the redirect to the client raises HTTPError."""

    def redirect_request(self, request, file, code, message, headers, url):
        is_same_host = urllib.parse.urlsplit(url).netloc == request.host
        return super().redirect_request(request, file, code, message, headers, url) if is_same_host else None


def build_opener():
    cookie_processor = urllib.request.HTTPCookieProcessor(http.cookiejar.CookieJar())
    return urllib.request.build_opener(urllib.request.ProxyHandler({}), cookie_processor, SameHostRedirectHandler)


def grant_consent(url):
    """Submit the login and consent forms at the authorization URL `url`. Return the redirect URL for the client."""
    opener = build_opener()
    form = None
    try:
        for _ in range(4):
            with opener.open(url, form, timeout=60) as response:
                url = response.url
                prompt = re.search(r'name="prompt" value="(\w+)"', response.read().decode())[1]
            form = urllib.parse.urlencode({"prompt": prompt, "login": "ada", "password": "any"}).encode()
    except urllib.error.HTTPError as error:
        with error:
            assert error.code == 303, error.read()
            return error.headers["Location"]
    raise AssertionError(f"no redirect to the client after 4 requests; the last URL was {url}")


def approve_device(url):
    """Submit the code, confirmation, login and consent forms at the verification URL `url`."""
    opener = build_opener()
    form = None
    for _ in range(6):
        with opener.open(url, form, timeout=60) as response:
            page = response.read().decode()
        if "Sign-in Success" in page:
            return
        url = urllib.parse.urljoin(url, re.search(r'<form[^>]* action="([^"]+)"', page)[1])
        hidden_fields = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page))
        form = urllib.parse.urlencode({**hidden_fields, "login": "ada", "password": "any"}).encode()
    raise AssertionError(f"no success page after 6 requests; the last URL was {url}")


def generate_private_key():
    return subprocess.run([NODE, "-e", KEY_GENERATION_SCRIPT], check=True, capture_output=True, text=True).stdout


class IntrospectingServer(PublicServer):
    def __init__(self, issuer):
        super().__init__()
        self.issuer = issuer
        metadata = {"resource": self.url, "authorization_servers": [issuer], "scopes_supported": ["read"]}
        self.routes[RESOURCE_METADATA] = 200, metadata

    def fetch_token_info(self, token):
        form = urllib.parse.urlencode({"token": token, "client_id": "post", "client_secret": CLIENT_SECRET}).encode()
        with build_opener().open(f"{self.issuer}/token/introspection", form, timeout=60) as response:
            return json.load(response)

    def serve(self, request):
        token_info = self.fetch_token_info(request.token) if request.token else {}
        if token_info.get("aud") != self.url:
            return 401, "", {"WWW-Authenticate": "Bearer"}
        if request.form["params"].get("name") == "write" and "write" not in token_info["scope"]:
            return 403, "", {"WWW-Authenticate": 'Bearer error="insufficient_scope", scope="write"'}
        return super().serve(request)

    def fetch_active_flags(self, credentials):
        """Return whether the access token of `credentials` is active, and likewise any refresh token."""
        tokens = filter(None, (credentials["access_token"], credentials["refresh_token"]))
        return [self.fetch_token_info(token)["active"] for token in tokens]


@pytest.fixture(scope="module")
def client_key():
    return generate_private_key()


@pytest.fixture(scope="module")
def issuer(client_key):
    port = find_free_port()
    argv = [NODE, SERVERS / "oauth_oidc.mjs", port, INSTALL_DIRECTORY / "node_modules"]
    with run_server(argv, port, env={"CLIENT_KEY": client_key}):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def server(issuer):
    with IntrospectingServer(issuer) as running_server:
        yield running_server


def read_credentials(cli):
    [credentials] = json.loads(get_token_path(cli).read_text())["entries"].values()
    return credentials


def assert_refreshes_and_revokes(cli, server):
    access_tokens = set()
    for _ in range(3):
        assert cli(*ECHO_CALL).stdout == "hello\n"
        access_tokens.add(server.list_calls()[-1].token)
        expire_stored_tokens(cli)
    assert len(access_tokens) == 3
    credentials = read_credentials(cli)
    assert server.fetch_active_flags(credentials) == [True, True]
    assert cli("logout", "work", "--json").parse_json()["revoked"]
    assert server.fetch_active_flags(credentials) == [False, False]
    cli(*ECHO_CALL, exit_code=4, kind="login_required")


def test_dynamic_client_logs_in_refreshes_and_revokes(cli, server):
    cli.configure(work={"url": server.url})
    cli(*ECHO_CALL, exit_code=4, kind="login_required")
    log_in(cli, "work", authorize=grant_consent)
    assert_refreshes_and_revokes(cli, server)


@pytest.mark.parametrize("client_id", ["basic", "post"])
def test_confidential_client_logs_in_with_portless_redirect_uri(cli_without_daemon, server, client_id):
    oauth = {"clientId": client_id, "clientSecret": CLIENT_SECRET, "redirectUri": PORTLESS_REDIRECT_URI}
    cli_without_daemon.configure(work={"url": server.url, "oauth": oauth})
    login = Login(cli_without_daemon, "login", "work", env={"BROWSER": "true"})
    build_opener().open(grant_consent(login.url), timeout=60).close()
    login.finish()
    assert_refreshes_and_revokes(cli_without_daemon, server)


def test_login_is_retried_without_rejected_offline_access_scope(cli_without_daemon, server):
    oauth = {"clientId": "online", "clientSecret": CLIENT_SECRET, "redirectUri": PORTLESS_REDIRECT_URI}
    cli_without_daemon.configure(work={"url": server.url, "oauth": oauth})
    login = Login(cli_without_daemon, "login", "work", "--no-browser")
    error_redirect_url = grant_consent(login.url)
    assert "invalid_scope" in error_redirect_url
    login.paste_keys(f"{error_redirect_url}\n")
    login.read_authorization_url()
    login.finish(grant_consent(login.url) + "\n")
    assert cli_without_daemon(*ECHO_CALL).stdout == "hello\n"


def test_step_up_login_can_be_refreshed(cli_without_daemon, server):
    cli_without_daemon.configure(work={"url": server.url})
    log_in(cli_without_daemon, "work", authorize=grant_consent)
    rejection_result = cli_without_daemon("call", "work", "write", exit_code=4)
    log_in(cli_without_daemon, *parse_login_hint(rejection_result)[1:], authorize=grant_consent)
    cli_without_daemon("call", "work", "write")
    assert_refreshes_and_revokes(cli_without_daemon, server)


def test_concurrent_processes_do_not_reuse_rotated_refresh_token(cli_without_daemon, server):
    """The authorization server revokes the grant if it receives the same refresh token twice."""
    cli_without_daemon.configure(work={"url": server.url, "timeout": 120})
    log_in(cli_without_daemon, "work", authorize=grant_consent)
    expire_stored_tokens(cli_without_daemon)
    processes = [cli_without_daemon.start(*ECHO_CALL) for _ in range(6)]
    assert [process.communicate(timeout=150) for process in processes] == [(b"hello\n", b"")] * 6
    assert server.fetch_active_flags(read_credentials(cli_without_daemon)) == [True, True]


def test_logout_revokes_client_credentials_token(cli_without_daemon, server):
    oauth = {"grant": "client_credentials", "clientId": "machine", "clientSecret": CLIENT_SECRET}
    cli_without_daemon.configure(work={"url": server.url, "oauth": oauth})
    cli_without_daemon(*ECHO_CALL)
    credentials = read_credentials(cli_without_daemon)
    cli_without_daemon("logout", "work")
    assert server.fetch_active_flags(credentials) == [False]


def test_device_flow_registers_client_refreshes_and_revokes(cli, server):
    """The authorization server sends no `interval`, so mcpc polls after the default of 5 s."""
    cli.configure(work={"url": server.url})
    login = Login(cli, "login", "work", "--device")
    approve_device(login.url)
    result = login.finish()
    assert f"code {login.query['user_code']}" in result.stderr
    assert read_credentials(cli)["client"]["registered"]
    assert_refreshes_and_revokes(cli, server)


def test_callback_completes_pending_login(cli, server):
    cli.configure(work={"url": server.url})
    authorization_url = cli("login", "work", "--no-browser", exit_code=4).stdout.strip()
    assert cli("login", "--callback", grant_consent(authorization_url)).stdout == "Logged in to work.\n"
    assert_refreshes_and_revokes(cli, server)


def test_client_assertion_authenticates_login_refresh_and_revocation(cli, server, client_key):
    """The authorization server accepts each assertion only once."""
    cli.env["CLIENT_KEY"] = client_key
    cli.configure(work={"url": server.url, "oauth": {**SIGNED_CLIENT, "redirectUri": PORTLESS_REDIRECT_URI}})
    cli("login", "work", "--callback", grant_consent(start_pending_login(cli, "work")))
    assert_refreshes_and_revokes(cli, server)


def test_client_credentials_grant_requires_assertion_with_registered_key(cli_without_daemon, server, client_key):
    oauth = {**SIGNED_CLIENT, "grant": "client_credentials"}
    cli_without_daemon.configure(work={"url": server.url, "oauth": oauth})
    assert cli_without_daemon(*ECHO_CALL, env={"CLIENT_KEY": client_key}).stdout == "hello\n"
    env = {"CLIENT_KEY": generate_private_key()}
    result = cli_without_daemon(*ECHO_CALL, env=env, exit_code=4, kind="login_failed")
    assert "invalid_client" in result.message
