"""Discovery and validation of a server's OAuth metadata."""

import pytest
from servers.oauth_mock import ISSUER_METADATA, RESOURCE_METADATA
from servers.oauth_user import fetch_redirect_url, install_mock_browser

import mcpc as library

# {host} is replaced by the address of the mock authorization server.
INVALID_URLS = [
    "file:///no/such/file",
    "javascript:void(0)//https://{host}/",
    "data:text/html,hello",
    "myapp://{host}/authorization",
    "--incognito",
    "//{host}/authorization",
    " http://{host}/authorization",
    "http://{host}/authorization --incognito",
    "http://{host}/authorization\n",
    "http://{host}\\@{host}/authorization",
    "http://[",
    "https://",
    "",
    None,
    ["http://{host}/authorization"],
]


@pytest.fixture
def server(server, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")
    return server


def call_with_login(url, authorize=fetch_redirect_url):
    with library.Client(url, oauth=authorize) as client:
        return client.call_tool("echo", {"text": "hello"})["content"][0]["text"]


def authorize_without_iss(url):
    return fetch_redirect_url(url).partition("&iss=")[0]


def assert_fails_before_authorization(url, *substrings, kind="login_failed"):
    """Assert that a login to `url` shows no authorization URL, and fails with `kind` and `substrings`."""
    shown_urls = []

    def record_url(authorization_url):
        shown_urls.append(authorization_url)
        return ""

    with pytest.raises(library.LoginRequired) as error_info:
        call_with_login(url, record_url)
    assert shown_urls == []
    assert error_info.value.kind == kind
    for substring in substrings:
        assert substring in error_info.value.message


@pytest.mark.parametrize("field", ["authorization_endpoint", "token_endpoint", "registration_endpoint", "issuer"])
def test_invalid_url_in_metadata_is_rejected(server, field):
    provider = server.provider
    for template in INVALID_URLS:
        url = template.format(host=provider.address) if isinstance(template, str) else template
        if field == "issuer":
            server.metadata["authorization_servers"] = [url]
        else:
            provider.metadata[field] = url
        if field == "registration_endpoint" and not url:
            assert_fails_before_authorization(server.url, "does not support", kind="registration_failed")
        else:
            assert_fails_before_authorization(server.url, "https URL")
    assert {request.path for request in provider.requests} <= {ISSUER_METADATA}


@pytest.mark.parametrize("url", ["file:///no/such/file", "http://[", "myapp://metadata"])
def test_invalid_url_in_resource_or_challenge_is_rejected(server, url):
    server.metadata["resource"] = url
    assert_fails_before_authorization(server.url, "another resource", url)
    server.challenge = f'Bearer resource_metadata="{url}"'
    del server.routes[RESOURCE_METADATA]  # otherwise discovery falls back to this well-known URL
    assert_fails_before_authorization(server.url, "https URL", url)


def test_cli_does_not_open_file_url_in_browser(cli, server):
    list_opened_urls = install_mock_browser(cli)
    cli.configure(work={"url": server.url})
    server.provider.metadata["authorization_endpoint"] = (cli.tmp / "executable").as_uri()
    for arguments in (("login", "work"), ("list-tools", "work", "--login")):
        assert "authorization endpoint 'file://" in cli(*arguments, exit_code=4, kind="login_failed").message
    assert list_opened_urls() == []


@pytest.mark.parametrize(
    "server_url, endpoint, is_safe",
    [
        ("https://mcp.example.com/mcp", "https://login.example.com/token", True),
        ("https://mcp.example.com/mcp", "http://login.example.com/token", False),
        ("https://mcp.example.com/mcp", "http://127.0.0.1:8000/token", False),
        ("http://localhost:8000/mcp", "http://[::1]:9000/token", True),
        ("http://localhost:8000/mcp", "http://localhost.example.com/token", False),
        ("http://localhost:8000/mcp", "http://127.999.0.1/token", False),
        ("http://localhost:8000/mcp", "http://localhost@example.com/token", False),
    ],
)
def test_plain_http_endpoint_requires_loopback_server_and_endpoint(server_url, endpoint, is_safe):
    oauth_http = library.OAuthHttpClient(library.ServerSpec("work", ("http",), "", {}, url=server_url), None, None)
    if is_safe:
        assert oauth_http.require_secure_url(endpoint, "endpoint") == endpoint
    else:
        with pytest.raises(library.LoginRequired) as error_info:
            oauth_http.require_secure_url(endpoint, "endpoint")
        assert error_info.value.kind == "login_failed"


@pytest.mark.parametrize("path", ["/mcp/deeper", "/mc", "/other"])
def test_resource_must_be_prefix_of_server_url(server, path):
    server.metadata["resource"] = server.origin + path
    assert_fails_before_authorization(server.url, "another resource", f"'{server.origin}{path}'")


@pytest.mark.parametrize("methods", [[], ["plain"]])
def test_pkce_methods_without_s256_are_rejected(server, methods):
    server.provider.metadata["code_challenge_methods_supported"] = methods
    assert_fails_before_authorization(server.url, "PKCE")


@pytest.mark.parametrize(
    "response",
    [(404, ""), (200, "<html>"), (200, "[]"), (200, "[" * 100_000)],
    ids=["404", "html", "array", "deeply nested"],
)
def test_provider_without_metadata_is_rejected(server, response):
    server.provider.routes[ISSUER_METADATA] = response
    assert_fails_before_authorization(server.url, "no OAuth metadata", server.provider.origin)


def test_well_known_urls_are_tried_in_specification_order(server):
    provider = server.provider
    issuer = f"{provider.origin}/tenant"
    server.challenge = 'Basic realm="a, b=\\"c\\"", Bearer scope=files'
    server.routes["/.well-known/oauth-protected-resource"] = server.routes.pop(RESOURCE_METADATA)
    server.metadata["authorization_servers"] = [issuer]
    provider.routes["/tenant/.well-known/openid-configuration"] = 200, {**provider.metadata, "issuer": issuer}
    assert call_with_login(server.url, authorize_without_iss) == "hello"
    assert [request.path for request in server.requests + provider.requests if "well-known" in request.path] == [
        "/.well-known/oauth-protected-resource/mcp",
        "/.well-known/oauth-protected-resource",
        "/.well-known/oauth-authorization-server/tenant",
        "/.well-known/openid-configuration/tenant",
        "/tenant/.well-known/openid-configuration",
    ]
    assert provider.list_authorizations()[0]["scope"] == "files"


def test_query_of_authorization_endpoint_is_preserved(server):
    server.provider.metadata["authorization_endpoint"] += "?tenant=7"
    assert call_with_login(server.url) == "hello"
    assert server.provider.list_authorizations()[0]["tenant"] == "7"


@pytest.mark.parametrize("response", [{}, {"access_token": 7}, {"access_token": "a\r\nX-Other: 1"}], ids=str)
def test_token_response_without_valid_token_fails_login(server, response):
    server.provider.routes["/token"] = 200, response
    with pytest.raises(library.LoginRequired, match="rejected the login") as error_info:
        call_with_login(server.url)
    assert error_info.value.kind == "login_failed"


def test_issuer_must_be_server_origin_without_resource_metadata(server):
    del server.routes[RESOURCE_METADATA]
    server.routes[ISSUER_METADATA] = 200, server.provider.metadata
    assert_fails_before_authorization(server.url, "another issuer", server.provider.origin)
    server.provider.metadata["issuer"] = f"{server.origin}/"
    assert call_with_login(server.url, authorize_without_iss) == "hello"
