"""Authorization servers that publish no metadata, or that register only confidential clients."""

import base64

import pytest
from servers.oauth_mock import RESOURCE_METADATA, run_protected_server
from servers.oauth_user import fetch_redirect_url

from mcpc import Client


@pytest.fixture
def server(cli_environment):
    with run_protected_server() as server:
        yield server


def call_echo(server):
    with Client(server.url, oauth=fetch_redirect_url) as client:
        return client.call_tool("echo", {"text": "hello"})["content"][0]["text"]


def test_2025_03_26_server_uses_default_endpoint_paths(server):
    provider = server.provider
    del server.routes[RESOURCE_METADATA]
    server.challenge = "Bearer"
    provider.iss = server.origin
    server.routes.update({"/authorize": provider.authorize, "/token": provider.grant, "/register": provider.register})
    assert call_echo(server) == "hello"
    assert provider.requests == []


def test_provider_without_public_clients_receives_issued_secret(server):
    provider = server.provider
    provider.metadata["token_endpoint_auth_methods_supported"] = ["client_secret_basic"]
    provider.routes["/registration"] = lambda request: (201, {**request.form, "client_id": "a", "client_secret": "b"})
    assert call_echo(server) == "hello"
    assert provider.list_received("/registration")[0].form["token_endpoint_auth_method"] == "client_secret_basic"
    assert provider.list_received("/token")[0].headers["Authorization"] == f"Basic {base64.b64encode(b'a:b').decode()}"
