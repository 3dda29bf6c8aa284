"""A loopback TCP proxy that adds latency to HTTP traffic, and counts a client's sequential round trips."""

import contextlib
import dataclasses
import math
import queue
import re
import socket
import socketserver
import threading
import time

ROUND_TRIP_SECONDS = 0.1
REQUEST_LINE_PATTERN = re.compile(rb"[A-Z]+ \S+ HTTP/1\.1\r\n")


@dataclasses.dataclass
class Exchange:
    """When the client sent a request, and when it received the first byte of the response."""

    request_time: float
    response_time: float = math.inf


def forward_with_delay(source, destination, on_receive):
    """Copy `source` to `destination` until EOF. Each chunk is delayed by half a round trip, independently of others."""
    chunks = queue.SimpleQueue()

    def send_chunks():
        with contextlib.suppress(OSError):
            while True:
                delivery_time, chunk = chunks.get()
                time.sleep(max(0, delivery_time - time.perf_counter()))
                if not chunk:
                    return destination.shutdown(socket.SHUT_WR)
                destination.sendall(chunk)

    sender = threading.Thread(target=send_chunks, daemon=True)
    sender.start()
    with contextlib.suppress(OSError):
        while chunk := source.recv(65536):
            on_receive(chunk)
            chunks.put((time.perf_counter() + ROUND_TRIP_SECONDS / 2, chunk))
    chunks.put((time.perf_counter() + ROUND_TRIP_SECONDS / 2, b""))
    sender.join()


class ConnectionHandler(socketserver.BaseRequestHandler):
    exchange = None

    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.upstream_port)) as upstream:
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            response_arguments = (upstream, self.request, self.record_response)
            response_thread = threading.Thread(target=forward_with_delay, args=response_arguments, daemon=True)
            response_thread.start()
            forward_with_delay(self.request, upstream, self.record_request)
            response_thread.join()

    def record_request(self, chunk):
        if REQUEST_LINE_PATTERN.match(chunk):
            self.exchange = Exchange(time.perf_counter())
            self.server.exchanges.append(self.exchange)

    def record_response(self, chunk):
        if chunk.startswith(b"HTTP/1.1 "):
            self.exchange.response_time = time.perf_counter() + ROUND_TRIP_SECONDS / 2


class LatencyProxy(socketserver.ThreadingTCPServer):
    """Forwards `url` to `upstream_port` within a `with` block. Opening a connection has no delay."""

    daemon_threads = True

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), ConnectionHandler)
        self.upstream_port = upstream_port
        self.url = f"http://127.0.0.1:{self.server_address[1]}/mcp"
        self.exchanges = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    def count_round_trips(self, start_time, end_time):
        """Return the length of the longest sequence of non-overlapping exchanges from `start_time` to `end_time`."""
        round_trip_count = 0
        previous_response_time = start_time
        for exchange in sorted(self.exchanges, key=lambda exchange: exchange.response_time):
            if exchange.request_time >= previous_response_time and exchange.response_time <= end_time:
                round_trip_count += 1
                previous_response_time = exchange.response_time
        return round_trip_count
