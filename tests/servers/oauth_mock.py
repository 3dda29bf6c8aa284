"""An in-process MCP server and authorization server that inject faults and record requests."""

import base64
import contextlib
import hashlib
import json
import secrets
import urllib.parse

from servers import web
from servers.rpc import METHOD_NOT_FOUND, MODERN_VERSION, build_text_result

RESOURCE_METADATA = "/.well-known/oauth-protected-resource/mcp"
ISSUER_METADATA = "/.well-known/oauth-authorization-server"
DEVICE_CODE = "secret-device-code"
USER_CODE = "WDJB-MJHT"


def parse_query(query):
    return dict(urllib.parse.parse_qsl(query))


class Request:
    def __init__(self, handler):
        self.method, self.target, self.headers = handler.command, handler.path, handler.headers
        url_parts = urllib.parse.urlsplit(self.target)
        self.path, self.query = url_parts.path, parse_query(url_parts.query)
        self.body = handler.body.decode()
        self.form = json.loads(self.body) if self.body.startswith("{") else parse_query(self.body)
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")

    def __str__(self):
        return f"{self.method} {self.target}\n{self.headers}{self.body}"


class Handler(web.Handler):
    def dispatch(self):
        request, site = Request(self), self.server
        site.requests.append(request)
        response = site.routes.get(request.path, site.default_route)
        if not (response := response(request) if callable(response) else response):
            self.close_connection = True
            return
        status, body, headers = (*response, {})[:3]
        self.reply(status, (body if isinstance(body, str) else json.dumps(body)).encode(), **headers)


class Site(web.Listener):
    """One origin. A route is (status, body[, headers]), None to disconnect, or a function that returns either."""

    def __init__(self, tls=None):
        super().__init__(Handler, tls)
        self.origin = f"{'https' if tls else 'http'}://{self.address}"
        self.routes, self.default_route = {}, (404, "")
        self.requests = []

    def list_received(self, path):
        return [request for request in self.requests if request.path == path]

    def __exit__(self, *exc_info):
        super().__exit__()
        self.close_connections()


class PublicServer(Site):
    """A modern MCP server without authentication. Its tools `echo` and `write` return their `text`."""

    def __init__(self, tls=None):
        super().__init__(tls)
        self.url = f"{self.origin}/mcp"
        self.routes["/mcp"] = self.serve

    def serve(self, request):
        message, schema = request.form, {"type": "object", "properties": {"text": {"type": "string"}}}
        text = message["params"].get("arguments", {}).get("text", "")
        result = {
            "server/discover": {"supportedVersions": [MODERN_VERSION], "capabilities": {"tools": {}}},
            "tools/list": {
                "tools": [{"name": name, "inputSchema": schema} for name in ("echo", "write")],
                "ttlMs": 600_000,
                "cacheScope": "private",
            },
            "tools/call": build_text_result(text),
        }.get(message["method"])
        return 200, {"jsonrpc": "2.0", "id": message["id"], **({"result": result} if result else METHOD_NOT_FOUND)}

    def list_calls(self):
        return [request for request in self.requests if request.form.get("method") == "tools/call"]


class Provider(Site):
    """An authorization server that grants consent immediately. With `rotates_tokens`, refresh tokens are single-use."""

    def __init__(self, tls=None):
        super().__init__(tls)
        self.metadata = {
            "issuer": self.origin,
            **{f"{name}_endpoint": f"{self.origin}/{name}" for name in ("authorization", "token", "registration")},
            "code_challenge_methods_supported": ["S256"],
        }
        self.routes = {
            ISSUER_METADATA: (200, self.metadata),
            "/registration": self.register,
            "/authorization": self.authorize,
            "/token": self.grant,
        }
        self.iss, self.lifetime, self.rotates_tokens = self.origin, 3600, True
        self.codes, self.access_tokens, self.refresh_tokens = {}, {}, {}
        self.issued_secrets = []  # every code and token issued so far

    def generate_secret(self, prefix):
        self.issued_secrets.append(secret := f"{prefix}-{secrets.token_hex(12)}")
        return secret

    def register(self, request):
        return 201, {**request.form, "client_id": f"client-of-{self.port}"}

    def authorize(self, request):
        code, authorization = self.generate_secret("code"), request.query
        self.codes[code] = authorization
        return self.redirect_to_client(request, code=code)

    def redirect_to_client(self, request, **parameters):
        parameters = urllib.parse.urlencode({**parameters, "state": request.query["state"], "iss": self.iss})
        return 302, "", {"Location": f"{request.query['redirect_uri']}?{parameters}"}

    def set_issuer(self, issuer):
        self.iss = self.metadata["issuer"] = issuer

    def override_route(self, path, predicate, response):
        """Return `response` for requests to `path` matching `predicate` (/authorization: as a redirect query)."""
        route = self.routes[path]

        def dispatch_request(request):
            if not predicate(request):
                return route(request)
            return self.redirect_to_client(request, **response) if path == "/authorization" else response

        self.routes[path] = dispatch_request

    def enable_revocation(self):
        self.metadata["revocation_endpoint"] = f"{self.origin}/revocation"
        self.routes["/revocation"] = self.revoke

    def revoke(self, request):
        for tokens in (self.access_tokens, self.refresh_tokens):
            tokens.pop(request.form["token"], None)
        return 200, ""

    def grant(self, request):
        form = request.form
        if form["grant_type"] == "authorization_code":
            authorization = self.codes.pop(form["code"])
            challenge = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).decode()
            is_valid = (challenge.rstrip("="), form["redirect_uri"]) == (
                authorization["code_challenge"],
                authorization["redirect_uri"],
            )
            scope = authorization.get("scope", "") if is_valid else None
        elif form["grant_type"] == "refresh_token":
            scope = (self.refresh_tokens.pop if self.rotates_tokens else self.refresh_tokens.get)(
                form["refresh_token"], None
            )
        else:
            scope = form.get("scope", "")
        if scope is None:
            return 400, {"error": "invalid_grant"}
        response = {"access_token": self.generate_secret("access"), "token_type": "Bearer", "expires_in": self.lifetime}
        self.access_tokens[response["access_token"]] = scope
        if self.rotates_tokens or form["grant_type"] != "refresh_token":
            response["refresh_token"] = self.generate_secret("refresh")
            self.refresh_tokens[response["refresh_token"]] = scope
        return 200, response

    def list_token_requests(self, grant_type):
        return [request for request in self.list_received("/token") if request.form["grant_type"] == grant_type]

    def list_authorizations(self):
        return [request.query for request in self.list_received("/authorization")]


class ProtectedServer(PublicServer):
    """Requires an access token from `provider`. The tool `write` also requires the scope `write`."""

    def __init__(self, provider, tls=None):
        super().__init__(tls)
        self.metadata = {"resource": self.url, "scopes_supported": ["read"]}
        self.routes[RESOURCE_METADATA] = 200, self.metadata
        self.challenge = f'Bearer resource_metadata="{self.origin}{RESOURCE_METADATA}"'
        self.set_provider(provider)

    def set_provider(self, provider):
        self.provider, self.metadata["authorization_servers"] = provider, [provider.origin]

    def serve(self, request):
        if (scope := self.provider.access_tokens.get(request.token)) is None:
            return 401, "", {"WWW-Authenticate": self.challenge}
        if request.form["params"].get("name") == "write" and "write" not in scope.split():
            return 403, "", {"WWW-Authenticate": f'{self.challenge}, error="insufficient_scope", scope="write"'}
        return super().serve(request)


def enable_device_flow(provider, *poll_responses, **authorization_fields):
    """Make `provider` return `poll_responses` to the first token requests, and then issue tokens."""
    authorization = {
        "device_code": DEVICE_CODE,
        "user_code": USER_CODE,
        "verification_uri": f"{provider.origin}/verify",
        "expires_in": 600,
        "interval": 0,
        **authorization_fields,
    }
    provider.metadata["device_authorization_endpoint"] = f"{provider.origin}/device"
    provider.routes["/device"] = 200, authorization
    remaining_responses = list(poll_responses)
    provider.routes["/token"] = lambda request: (
        remaining_responses.pop(0) if remaining_responses else provider.grant(request)
    )


@contextlib.contextmanager
def run_protected_server(tls=None):
    with Provider(tls) as provider, ProtectedServer(provider, tls) as server:
        yield server
