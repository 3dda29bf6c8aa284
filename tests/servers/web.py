"""The listener of the HTTP mocks, which run in the test process on loopback."""

import contextlib
import http.server
import socket
import threading


class Handler(http.server.BaseHTTPRequestHandler):
    """One connection. A subclass handles each request in `dispatch`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.dispatch()

    do_GET = do_DELETE = do_CONNECT = do_POST

    def start_response(self, status, content_type, **headers):
        """Send the status line and `headers`, in whose names `_` is replaced by `-`."""
        self.send_response_only(status)
        http_headers = {
            name.replace("_", "-"): value for name, value in {"Content_Type": content_type, **headers}.items()
        }
        for name, value in http_headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def reply(self, status, body=b"", content_type="application/json", **headers):
        self.start_response(status, content_type, **{"Content_Length": len(body), **headers})
        self.wfile.write(body)


class Listener:
    """Serves an ephemeral port for the duration of a `with` block. It does not poll, so it closes immediately."""

    def __init__(self, handler, tls=None):
        self._handler, self.tls = handler, tls
        self.socket = socket.socket()
        self.socket.bind(("127.0.0.1", 0))
        self.port = self.socket.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.closed_event = threading.Event()
        self.connections = []
        self._accept_thread = threading.Thread(target=self._accept, daemon=True)

    def __enter__(self):
        self.socket.listen(64)
        self._accept_thread.start()
        return self

    def __exit__(self, *exc_info):
        self.closed_event.set()
        if self._accept_thread.is_alive():
            with socket.socket() as wakeup_socket:
                wakeup_socket.connect_ex(("127.0.0.1", self.port))
                self._accept_thread.join()
        self.socket.close()

    def _accept(self):
        while not self.closed_event.is_set():
            with contextlib.suppress(ConnectionError):
                threading.Thread(target=self._serve, args=self.socket.accept(), daemon=True).start()

    def _serve(self, sock, address):
        # An OSError means that the client has disconnected.
        with (
            contextlib.suppress(OSError),
            self.tls.wrap_socket(sock, server_side=True) if self.tls else sock as connection,
        ):
            self.connections.append(connection)
            self._handler(connection, address, self)
            socket.socket.shutdown(connection, socket.SHUT_WR)

    def close_connections(self):
        """Shut down every open connection."""
        for sock in self.connections:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)
