"""Test-side interfaces of two servers with fault injection: one on stdio and one on HTTP."""

import collections
import contextlib
import json
import socket

from harness import Recorder, build_mock_entry, is_running, wait_until
from servers.rpc import MODERN_VERSION, build_handshake_response, build_text_result, describe_server, encode_message
from servers.web import Handler, Listener

SERVER_DESCRIPTION = describe_server("faulty")


def assert_short_error(result, *substrings):
    """Assert that `result` has an empty stdout and an error of a few lines that contains `substrings`."""
    assert result.stdout == "", result
    assert result.stderr.startswith("error: "), result
    assert len(result.stderr) < 500, result
    assert result.stderr.count("\n") <= 4, result
    assert all(substring in result.stderr for substring in substrings), result


class FaultyStdio(Recorder):
    """See faulty_stdio.py for its tools and behavior settings."""

    def __init__(self, directory):
        super().__init__(directory)
        self.entry.update(build_mock_entry("faulty_stdio.py"))
        self.set_behavior()

    def set_behavior(self, era="legacy", cursors=(), **behavior):
        """Set the behavior of the server processes that start after this call."""
        (self.directory / "behavior.json").write_text(json.dumps({"era": era, "cursors": cursors, **behavior}))

    def list_methods(self):
        return [message.get("method") for message in self.list_received()]

    def wait_until_exited(self):
        pids = self.list_pids() + [message["pid"] for message in self.list_received("forked")]
        assert pids
        wait_until(lambda: not any(map(is_running, pids)))


class Request(Handler):
    """One HTTP request, with methods that send conforming and nonconforming responses."""

    def dispatch(self):
        self.is_streaming = False
        self.message = json.loads(self.body or "{}")
        self.method = self.message.get("method", self.command)
        self.server.requests.append(
            RecordedRequest(self.method, self.path, self.headers, self.message, self.client_address[1])
        )
        self.server.faults.get(self.method, Request.handle_default)(self)

    def build_response(self, text="done", **body):
        """Return the encoded JSON-RPC response to this request: `body`, or else a result with `text`."""
        return encode_message(**{"id": self.message.get("id"), **(body or {"result": build_text_result(text)})})

    def send_chunks(self, *chunks, content_type="text/event-stream", **headers):
        """Send `chunks` of a chunked body. An empty chunk ends the body."""
        if not self.is_streaming:
            self.is_streaming = True
            self.start_response(200, content_type, Transfer_Encoding="chunked", **headers)
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def send_event(self, message):
        """Send `message` as an SSE event, on the stream that the server's transport uses."""
        (self.server.sse_request if self.server.era == "sse" else self).send_chunks(b"data: %s\n\n" % message)

    def drop_connection(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def wait_for_disconnect(self):
        """Send nothing more, and record the method in `disconnected_methods` when the client disconnects."""
        method, self.close_connection = self.method, True
        with contextlib.suppress(OSError):
            self.connection.recv(1)
        self.server.disconnected_methods.append(method)

    def handle_default(self):
        server = self.server
        if server.era == "sse" and self.path == "/messages":
            if "id" in self.message and "method" in self.message:
                self.send_event(self.build_conforming_response())
            self.reply(202)
        elif self.path != server.path:
            self.reply(404, b"<html><title>Not Found</title></html>", "text/html")
        elif server.era == "sse" and self.command == "GET":
            server.sse_request = self
            self.send_chunks(b"event: endpoint\ndata: /messages\n\n")
            self.wait_for_disconnect()
        elif server.era == "sse" or self.command == "GET":
            self.reply(405)
        elif server.era == "modern":
            self._handle_modern()
        else:
            self._handle_legacy()

    def _handle_modern(self):
        if self.headers["MCP-Protocol-Version"] != MODERN_VERSION:
            error = {"code": -32022, "message": "unsupported version", "data": {"supported": [MODERN_VERSION]}}
            self.reply(400, self.build_response(error=error))
        elif self.method == "server/discover":
            self.reply(200, self.build_response(**build_handshake_response(self.message, "modern", SERVER_DESCRIPTION)))
        else:
            self.reply(200, self._execute_request())

    def _handle_legacy(self):
        session = self.headers["Mcp-Session-Id"]
        if self.method == "initialize":
            session = f"session-{len(self.server.requests)}"
            self.server.sessions.add(session)
            self.reply(200, self.build_conforming_response(), Mcp_Session_Id=session)
        elif session not in self.server.sessions:
            self.reply(404 if session else 400)
        elif self.command == "DELETE":
            self.server.sessions.remove(session)
            self.reply(200)
        elif "id" in self.message and "method" in self.message:
            self.reply(200, self._execute_request())
        else:
            self.reply(202)

    def build_conforming_response(self):
        """Return the response of a conforming legacy server. For `tools/call`, this executes the tool."""
        if self.method == "initialize":
            return self.build_response(**build_handshake_response(self.message, "legacy", SERVER_DESCRIPTION))
        return self._execute_request()

    def _execute_request(self):
        if self.method == "tools/list":
            return self.build_response(result={"tools": [{"name": "work", "inputSchema": {"type": "object"}}]})
        self.server.execution_count += self.method == "tools/call"
        return self.build_response()


RecordedRequest = collections.namedtuple("RecordedRequest", "method path headers message port")


class FaultyHttp(Listener):
    """A server with one tool, `work`, that conforms until `set_fault` is called. `era` is legacy, modern or sse."""

    def __init__(self, era="legacy", path="/mcp"):
        super().__init__(Request)
        self.era, self.path = era, path
        self.faults, self.sessions, self.requests, self.disconnected_methods = {}, set(), [], []
        self.execution_count = 0  # of the tool `work`
        self.sse_request = None  # the open GET request of the HTTP+SSE transport
        self.url = f"http://{self.address}{path}"
        self.entry = {"url": self.url}

    def set_fault(self, method, fault):
        """Handle `method`, which is a JSON-RPC method, GET or DELETE, with `fault(request)`."""
        self.faults[method] = fault

    def set_fault_once(self, method, fault):
        def handle_first_request(request):
            del self.faults[method]
            fault(request)

        self.set_fault(method, handle_first_request)

    def list_received(self, method):
        return [request for request in self.requests if request.method == method]

    def list_calls(self):
        return self.list_received("tools/call")
