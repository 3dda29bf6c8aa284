"""Only the parameters of the Bearer scheme in WWW-Authenticate determine a login."""

import pytest
from servers.oauth_user import log_in

import mcpc as library


@pytest.mark.parametrize(
    "header",
    [
        'Bearer scope="read", DPoP scope="admin", algs="ES256"',
        'DPoP scope="admin", error="insufficient_scope", Bearer scope="read"',
        "bearer scope=read,DPoP scope=admin",
        'Negotiate, Bearer scope="read", NTLM',
        'Negotiate YWJjZA==, Bearer scope="read", Negotiate YWJj',
        'Basic realm="a, Bearer scope=admin", Bearer scope = "read"',
        'Bearer realm="a, Basic b", scope="read", Basic realm="c", scope="admin"',
        'Bearer scope="read", Bearer-PoP scope="admin"',
        'scope="read"',
    ],
)
def test_other_schemes_do_not_override_bearer_parameters(header):
    parameters = library.parse_bearer_challenge(header)
    assert parameters["scope"] == "read"
    assert "error" not in parameters


@pytest.mark.parametrize("header", ['Bearer, DPoP scope="admin"', 'DPoP scope="admin", Bearer realm="a"'])
def test_bearer_without_scope_does_not_inherit_one(header):
    assert "scope" not in library.parse_bearer_challenge(header)


@pytest.mark.parametrize("template", ['{}, DPoP scope="admin"', 'DPoP scope="admin", {}'])
def test_login_requests_scope_of_bearer_scheme(cli_without_daemon, server, template):
    server.challenge = template.format(f'{server.challenge}, scope="files"')
    log_in(cli_without_daemon, server.url)
    assert [query["scope"] for query in server.provider.list_authorizations()] == ["files"]
