"""A reverse proxy on loopback that groups HTTP requests into sequential round trips, without a timer."""

import contextlib
import http.client
import json
import threading
import urllib.parse

from servers.web import Handler, Listener

HOLD_TIMEOUT = 20
FRAMING_HEADERS = ("connection", "content-length", "content-type", "keep-alive", "transfer-encoding")
# The response to each key is held until its value has arrived, so a client that serializes the two is detected.
CONCURRENT_METHODS = {"notifications/initialized": "GET", "GET": "notifications/initialized"}


class ForwardedRequest(Handler):
    def dispatch(self):
        proxy = self.server
        method = json.loads(self.body or "{}").get("method", self.command)
        round_index = proxy.record_request(method)
        headers = {name: value for name, value in self.headers.items() if name.lower() != "host"}
        upstream = http.client.HTTPConnection(urllib.parse.urlsplit(proxy.upstream_url).netloc, timeout=60)
        with contextlib.closing(upstream), contextlib.suppress(http.client.HTTPException):
            upstream.request(self.command, self.path, self.body, headers)
            response = upstream.getresponse()
            proxy.statuses.append((method, response.status))
            proxy.hold_response(method, round_index)
            self._relay_response(response)

    def _relay_response(self, response):
        content_type = response.headers.get("Content-Type", "text/plain")
        headers = {name: value for name, value in response.getheaders() if name.lower() not in FRAMING_HEADERS}
        if not response.chunked:
            self.reply(response.status, response.read(), content_type, **headers)
            return
        self.start_response(response.status, content_type, Transfer_Encoding="chunked", **headers)
        while chunk := response.read1():
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")


class RoundTripProxy(Listener):
    """Forwards to `upstream_url`. A request belongs to the round after the latest round that has had a response.

    The response to DELETE is held until the proxy closes.
    """

    def __init__(self):
        super().__init__(ForwardedRequest)
        self.url = f"http://{self.address}/mcp"
        self._condition = threading.Condition()
        self.reset("")

    def reset(self, upstream_url, concurrent_methods=None):
        """Clear the records, and set the upstream server and the held responses. See CONCURRENT_METHODS."""
        self.upstream_url = upstream_url
        self.rounds = []  # the sorted methods of each round
        self.statuses = []  # (method, HTTP status) of each upstream response
        self._concurrent_methods = concurrent_methods or {}
        self._completed_round_count = 0

    def record_request(self, method):
        """Add `method` to the current round, and return that round's index."""
        with self._condition:
            round_index = self._completed_round_count
            if round_index == len(self.rounds):
                self.rounds.append([])
            self.rounds[round_index] = sorted([*self.rounds[round_index], method])
            self._condition.notify_all()
            return round_index

    def list_methods(self):
        return [method for methods in self.rounds for method in methods]

    def hold_response(self, method, round_index):
        """Block until the response to `method` may be sent, and mark the round `round_index` as completed."""
        if method == "DELETE":
            self.closed_event.wait()
        with self._condition:
            awaited_method = self._concurrent_methods.get(method, method)
            self._condition.wait_for(lambda: awaited_method in self.list_methods(), HOLD_TIMEOUT)
            self._completed_round_count = max(self._completed_round_count, round_index + 1)
