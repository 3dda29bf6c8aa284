"""An HTTPS server from the official Python SDK of either era.

Usage: tls_sdk.py PORT PEM LOG [CA]. It appends a JSON line to LOG for each connection, and at the start and end
of each request. With CA, it requires a client certificate signed by that CA.
"""

import json
import ssl
import sys

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

try:
    from mcp.server.mcpserver import MCPServer
except ImportError:
    from mcp.server.fastmcp import FastMCP as MCPServer

PORT, PEM, LOG, *CA = sys.argv[1:]
server = MCPServer("secure", log_level="ERROR")


@server.tool()
def echo(text: str) -> str:
    return text


def record_event(event, **details):
    with open(LOG, "a") as log:
        print(json.dumps({"event": event, **details}), file=log)


class CountingProtocol(H11Protocol):
    def connection_made(self, transport):
        client = (transport.get_extra_info("peercert") or {}).get("subjectAltName")
        record_event("connection", **({"client": client[0][1]} if client else {}))
        super().connection_made(transport)


async def app(scope, receive, send, inner_app=server.streamable_http_app()):  # noqa: B008
    if scope["type"] != "http":
        return await inner_app(scope, receive, send)
    record_event("request", headers={name.decode(): value.decode() for name, value in scope["headers"]})
    await inner_app(scope, receive, send)
    record_event("answered")


options = {"http": CountingProtocol, "timeout_keep_alive": 300, "log_level": "error"}
if CA:
    options.update(ssl_ca_certs=CA[0], ssl_cert_reqs=ssl.CERT_REQUIRED)
uvicorn.run(app, host="127.0.0.1", port=int(PORT), ssl_certfile=PEM, **options)
