"""Sources of assertions, and faults in the grants that send them. tests/conformance covers the grants themselves."""

import shlex
import sys

import pytest
from servers.oauth_mock import Provider, Site
from servers.oauth_user import get_token_path

import mcpc

CALL = ("call", "work", "echo", "text=hello")
ID_JAG_TYPE = "urn:ietf:params:oauth:token-type:id-jag"
ID_JAG_RESPONSE = {"access_token": "secret-grant", "issued_token_type": ID_JAG_TYPE, "token_type": "N_A"}
FILE_GRANT = {"grant": "jwt_bearer", "assertion": "${file:~/assertion}"}


def build_print_command(*variable_names):
    """Return a ${cmd:...} that prints the values of `variable_names`."""
    script = "import os, sys; print(*map(os.getenv, sys.argv[1:]))"
    return f"${{cmd:{shlex.join([sys.executable, '-ISc', script, *variable_names])}}}"


def list_assertions(provider):
    return [request.form["assertion"] for request in provider.list_received("/token")]


def echo_request(request):
    return 400, {"error": "invalid_grant", "error_description": request.body[-250:]}


@pytest.fixture
def connect_client(cli_without_daemon, cli_environment, server):
    """A function that connects a library client to `server`, with its arguments as the entry's `oauth`."""
    (cli_without_daemon.home / "assertion").write_text("secret-assertion\n")

    def connect_with_settings(**oauth):
        cli_without_daemon.configure(work={"url": server.url, "oauth": oauth})
        with mcpc.Client("work") as client:
            client.list_tools()

    return connect_with_settings


@pytest.fixture
def identity_provider():
    with Site() as site:
        site.routes["/token"] = 200, ID_JAG_RESPONSE
        yield site


@pytest.fixture
def enterprise_settings(identity_provider):
    token_url = f"{identity_provider.origin}/token"
    return {**FILE_GRANT, "grant": "enterprise", "idpTokenUrl": token_url, "idpClientId": "app"}


@pytest.mark.parametrize(
    "source",
    ["${JOB_TOKEN}", "${file:~/assertion}", build_print_command("JOB_TOKEN")],
    ids=["variable", "file", "command"],
)
def test_token_is_reused_only_for_same_assertion(cli_with_daemon, server, source):
    cli_with_daemon.configure(work={"url": server.url, "oauth": {"grant": "jwt_bearer", "assertion": source}})
    for assertion, call_count in (("secret-job-1", 2), ("secret-job-2", 1)):
        (cli_with_daemon.home / "assertion").write_text(assertion)
        for _ in range(call_count):
            cli_with_daemon(*CALL, env={"JOB_TOKEN": assertion})
    assert list_assertions(server.provider) == ["secret-job-1", "secret-job-2"]
    assert "secret-job" not in get_token_path(cli_with_daemon).read_text()


def test_command_receives_oauth_variables_and_runs_for_each_token_request(connect_client, server):
    command = build_print_command("MCPC_OAUTH_ISSUER", "MCPC_OAUTH_RESOURCE", "MCPC_OAUTH_CLIENT_ID")
    for _ in range(2):
        connect_client(grant="jwt_bearer", assertion=command, clientId="app")
        server.provider.access_tokens.clear()
    assert list_assertions(server.provider) == [f"{server.provider.origin} {server.url} app"] * 2


def test_echoed_assertions_are_masked(cli, server):
    (cli.home / "assertion").write_text("secret-assertion")
    oauth = {**FILE_GRANT, "clientId": "app", "clientAssertion": build_print_command("SIGNED")}
    cli.configure(work={"url": server.url, "oauth": oauth})
    server.provider.routes["/token"] = echo_request
    result = cli(*CALL, "--trace", env={"SIGNED": "secret-signature"}, exit_code=4, kind="login_failed")
    assert "&assertion=***" in result.message
    assert "&client_assertion=***" in result.message
    assert "secret-" not in result.stdout + result.stderr
    assert len(server.provider.list_received("/token")) == 1


@pytest.mark.parametrize("claims_configured_issuer", [False, True])
def test_assertion_is_sent_only_to_configured_issuer(connect_client, server, claims_configured_issuer):
    with Provider() as configured_provider:
        if claims_configured_issuer:
            server.provider.set_issuer(configured_provider.origin)
        with pytest.raises(mcpc.LoginRequired):
            connect_client(**FILE_GRANT, issuer=configured_provider.origin)
    assert list_assertions(server.provider) == []


@pytest.mark.parametrize(
    "response, expected_pattern",
    [
        (echo_request, r"identity provider rejected.*subject_token=\*\*\*.*client_secret=\*\*\*"),
        ((200, {**ID_JAG_RESPONSE, "issued_token_type": "access_token"}), f"expected {ID_JAG_TYPE}"),
    ],
    ids=["echoed_secrets", "wrong_token_type"],
)
def test_failed_token_exchange_sends_no_grant(
    connect_client, server, identity_provider, enterprise_settings, response, expected_pattern
):
    identity_provider.routes["/token"] = response
    with pytest.raises(mcpc.LoginRequired, match=expected_pattern):
        connect_client(**enterprise_settings, idpClientSecret="secret-of-idp")
    assert server.provider.list_received("/token") == []


def test_identity_provider_that_rejects_posted_secret_receives_basic_auth(
    connect_client, server, identity_provider, enterprise_settings
):
    identity_provider.routes["/token"] = lambda request: (
        (200, ID_JAG_RESPONSE) if request.token.startswith("Basic ") else (401, {"error": "invalid_client"})
    )
    connect_client(**enterprise_settings, idpClientSecret="secret-of-idp")
    assert list_assertions(server.provider) == ["secret-grant"]
    received_text = "".join(map(str, server.provider.requests + server.requests))
    assert "secret-assertion" not in received_text
    assert "secret-of-idp" not in received_text


def test_token_request_has_only_scopes_that_identity_provider_granted(
    connect_client, server, identity_provider, enterprise_settings
):
    """RFC 7521, section 4.1: the requested scope must not exceed that of the grant."""
    identity_provider.routes["/token"] = 200, {**ID_JAG_RESPONSE, "scope": "read"}
    connect_client(**enterprise_settings, scopes=["read", "write"])
    [token_request] = server.provider.list_received("/token")
    assert token_request.form["scope"] == "read"


@pytest.mark.parametrize(
    "oauth, expected_pattern",
    [
        ({"grant": "password"}, "must be one of"),
        ({"grant": "jwt_bearer"}, "requires key 'oauth.assertion'"),
        ({"grant": "enterprise", "assertion": "text"}, "requires key 'oauth.idpTokenUrl'"),
        ({"assertion": "text"}, "requires 'oauth.grant'"),
        ({"clientAssertion": "text"}, "requires key 'oauth.clientId'"),
        ({"grant": "jwt_bearer", "assertion": "prefix ${cmd:true}"}, "one complete"),
        ({"grant": "jwt_bearer", "assertion": "${file:~/missing}"}, "cannot read the file of key 'oauth.assertion'"),
        ({"grant": "jwt_bearer", "assertion": "${UNSET:-}"}, "empty value"),
    ],
)
def test_invalid_settings_send_no_token_request(connect_client, server, oauth, expected_pattern):
    with pytest.raises(mcpc.McpcError, match=expected_pattern):
        connect_client(**oauth)
    assert server.provider.list_received("/token") == []
