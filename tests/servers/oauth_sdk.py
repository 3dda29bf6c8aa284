"""An MCP server with its authorization server, both from the official Python SDK of either era.

Usage: oauth_sdk.py PORT mcp|sse. The SDK does registration, PKCE, client authentication and the bearer
check. This file adds storage, a consent page, /expire and /counts.
"""

import collections
import secrets
import sys
import time

import uvicorn
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken, AuthorizationCode, RefreshToken, construct_redirect_uri
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.shared.auth import OAuthClientInformationFull, OAuthToken
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse

try:
    from mcp.server.mcpserver import MCPServer
except ImportError:
    from mcp.server.fastmcp import FastMCP as MCPServer

PORT, PATH = int(sys.argv[1]), sys.argv[2]
ORIGIN = f"http://127.0.0.1:{PORT}"
CONSENT_PAGE = "<form method=post><button>Allow</button></form><script>document.forms[0].submit()</script>"
counts = collections.Counter()
pending_authorizations, codes, access_tokens, refresh_tokens = {}, {}, {}, {}
clients = {
    method: OAuthClientInformationFull(
        client_id=method,
        client_secret="a secret: with+odd%characters",
        token_endpoint_auth_method=method,
        redirect_uris=["https://app.example.com/callback"],
        scope="read",
    )
    for method in ("client_secret_basic", "client_secret_post")
}


def create_tokens(client, scopes, resource):
    access_token, refresh_token = secrets.token_hex(16), secrets.token_hex(16)
    access_tokens[access_token] = AccessToken(
        token=access_token, client_id=client.client_id, scopes=scopes, resource=resource
    )
    refresh_tokens[refresh_token] = RefreshToken(token=refresh_token, client_id=client.client_id, scopes=scopes)
    return OAuthToken(access_token=access_token, refresh_token=refresh_token, expires_in=3600)


class Provider:
    async def get_client(self, client_id):
        return clients.get(client_id)

    async def register_client(self, client):
        clients[client.client_id] = client

    async def authorize(self, client, params):
        ticket = secrets.token_hex(8)
        pending_authorizations[ticket] = client, params
        return f"{ORIGIN}/consent?ticket={ticket}"

    async def load_authorization_code(self, client, code):
        return codes.pop(code, None)

    async def exchange_authorization_code(self, client, code):
        return create_tokens(client, code.scopes, code.resource)

    async def load_refresh_token(self, client, token):
        counts["refreshes"] += 1
        return refresh_tokens.pop(token, None)

    async def exchange_refresh_token(self, client, token, scopes):
        return create_tokens(client, scopes, f"{ORIGIN}/{PATH}")

    async def load_access_token(self, token):
        access_token = access_tokens.get(token)
        return access_token if access_token and access_token.resource == f"{ORIGIN}/{PATH}" else None


settings = AuthSettings(
    issuer_url=ORIGIN,
    resource_server_url=f"{ORIGIN}/{PATH}",
    required_scopes=["read"],
    client_registration_options=ClientRegistrationOptions(enabled=True, valid_scopes=["read"]),
)
server = MCPServer("protected", auth_server_provider=Provider(), auth=settings, log_level="ERROR")


@server.tool()
def scopes() -> str:
    return " ".join(get_access_token().scopes)


@server.custom_route("/consent", ["GET", "POST"])
async def handle_consent(request):
    if request.method == "GET":
        return HTMLResponse(CONSENT_PAGE)
    client, params = pending_authorizations.pop(request.query_params["ticket"])
    code, details = secrets.token_hex(16), params.model_dump(exclude={"state"})
    codes[code] = AuthorizationCode(code=code, client_id=client.client_id, expires_at=time.time() + 300, **details)
    return RedirectResponse(construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state), 303)


@server.custom_route("/expire", ["GET"])
async def expire_tokens(request):
    access_tokens.clear()
    counts.clear()
    return JSONResponse({})


@server.custom_route("/counts", ["GET"])
async def show_counts(request):
    return JSONResponse(counts)


app = server.sse_app() if PATH == "sse" else server.streamable_http_app()
uvicorn.run(app, host="127.0.0.1", port=PORT, log_level="error")
