"""In-process loopback hosts for scans. Each has its own port and one kind of behavior."""

import contextlib
import json
import queue

from servers import web
from servers.rpc import METHOD_NOT_FOUND, build_handshake_response, describe_server, encode_message

CONFORMING_KINDS = ("legacy", "modern", "sse")
FAULTY_KINDS = (
    "refused",
    "unresponsive",
    "keepalive-only",
    "slow-list",
    "endless",
    "401",
    "page",
    "json",
    "500",
    "garbage",
)


class Handler(web.Handler):
    protocol_version = "HTTP/1.0"

    def repeat_event(self, event):
        self.start_response(200, "text/event-stream")
        while not self.server.closed_event.wait(0.05):
            self.wfile.write(event)

    def simulate_fault(self):
        """Simulate the fault of the host's kind. Return False if the host is an MCP server."""
        kind, self.server.headers = self.server.kind, self.headers
        if kind == "unresponsive":
            self.rfile.read()
        elif kind == "keepalive-only":
            self.repeat_event(b": still here\n\n")
        elif kind == "401":
            self.reply(401, content_type="text/plain", WWW_Authenticate="Bearer")
        elif kind == "page":
            self.reply(200, b"<html><title>Welcome</title></html>", "text/html")
        elif kind == "json":
            self.reply(200, b'{"status": "ok"}')
        elif kind == "500":
            self.reply(500, b"out of order", "text/plain")
        elif kind == "garbage":
            self.wfile.write(b"\x00\xff this is not HTTP\r\n")
        else:
            return False
        return True

    def dispatch(self):
        host, request = self.server, json.loads(self.body or "{}")
        if request:
            host.methods.append(request["method"])
        if self.simulate_fault():
            return
        if (host.kind, self.command, self.path) == ("sse", "GET", "/sse"):
            self.send_events()
        elif not request or self.path != ("/messages" if host.kind == "sse" else "/mcp"):
            self.reply(404, content_type="text/plain")
        elif "id" not in request:
            self.reply(202, content_type="text/plain")
        elif (host.kind, request["method"]) == ("slow-list", "tools/list"):  # progress restarts an ordinary timeout
            params = {"progressToken": request["id"], "progress": 1}
            self.repeat_event(b"data: %s\n\n" % encode_message(method="notifications/progress", params=params))
        elif host.kind == "sse":
            host.events.put(host.build_response(request))
            self.reply(202, content_type="text/plain")
        else:
            self.reply(200, host.build_response(request))

    def send_events(self):
        events = self.server.events = queue.SimpleQueue()
        self.start_response(200, "text/event-stream")
        self.wfile.write(b"event: endpoint\ndata: /messages\n\n")
        while event := events.get():
            self.wfile.write(b"data: %s\n\n" % event)


class Host(web.Listener):
    def __init__(self, kind):
        super().__init__(Handler)
        self.kind = kind
        self.methods, self.headers, self.events = [], {}, queue.SimpleQueue()
        self.description = describe_server(kind, str(self.port), resources={}, prompts={})
        self.record = {
            "host": self.address,
            "success": True,
            "server_info": self.description["serverInfo"],
            "tools": [{"name": f"tool-{self.port}", "inputSchema": {"type": "object"}}],
            "resources": [{"uri": f"note://{self.port}", "name": "note"}],
            "prompts": [{"name": f"prompt-{self.port}"}],
        }

    def __enter__(self):
        # A "refused" host binds its port without listening, so that no other process can use the port.
        return self if self.kind == "refused" else super().__enter__()

    def __exit__(self, *exc_info):
        super().__exit__()
        self.events.put(None)

    def build_response(self, request):
        feature = request["method"].removesuffix("/list")
        if request["method"] in ("server/discover", "initialize"):
            body = build_handshake_response(request, self.kind, self.description)
        elif feature not in self.description["capabilities"]:
            body = METHOD_NOT_FOUND
        elif self.kind == "endless":
            self.closed_event.wait(0.05)
            body = {"result": {feature: [], "nextCursor": str(request["id"])}}
        else:
            body = {"result": {feature: self.record[feature]}}
        return encode_message(id=request["id"], **body)


class Hosts(contextlib.ExitStack):
    """A context manager that returns one `Host` for each of `kinds`."""

    def __init__(self, kinds):
        super().__init__()
        self._kinds = kinds

    def __enter__(self):
        return [self.enter_context(Host(kind)) for kind in self._kinds]
