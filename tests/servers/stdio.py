"""The message loop of the stdio mocks. If RECORDER_DIRECTORY is set, it writes harness.Recorder's log there."""

import _thread
import os
import sys
import time

from servers import fast_json as json
from servers.rpc import METHOD_NOT_FOUND, build_handshake_response, encode_message

RECORDER_DIRECTORY = os.environ.get("RECORDER_DIRECTORY", "").removeprefix("file://")
_write_lock = _thread.allocate_lock()


def get_recorder_path(name):
    return os.path.join(RECORDER_DIRECTORY, name)


def load_json(path):
    with open(path, "rb") as file:
        return json.loads(file.read().decode())


def record_message(message):
    if RECORDER_DIRECTORY:
        with open(get_recorder_path("log"), "ab", 0) as log:
            log.write(json.dumps(message).encode() + b"\n")


def record_start():
    record_message({"method": "started", "pid": os.getpid()})


def is_file_pending(path):
    return path and not os.path.exists(path)


def wait_for_file(path):
    """Wait until the file `path` exists. Return immediately if `path` is empty."""
    while is_file_pending(path):
        time.sleep(0.01)


def write_stdout(data):
    with _write_lock:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def send(**message):
    write_stdout(encode_message(**message) + b"\n")


def receive():
    """Return the next message, or None at EOF."""
    if not (line := sys.stdin.buffer.readline()):
        return None
    record_message(message := json.loads(line.decode()))
    return message


def build_empty_result(request):
    return {"result": {}}


def build_base_handlers(era, description):
    """Return the handlers for the handshake and `ping`."""
    handshake_handlers = dict.fromkeys(
        ("server/discover", "initialize"), lambda request: build_handshake_response(request, era, description)
    )
    return {**handshake_handlers, "ping": build_empty_result}


def serve(handlers, threaded_methods=(), send=send, receive=receive):
    """Dispatch each message to `handlers[method]` until EOF. The key for responses is None.

    A request handler returns the response body, or None to send nothing. Each request whose method is in
    `threaded_methods` runs in its own thread.
    """

    def handle_request(request):
        if body := handlers.get(request["method"], lambda request: METHOD_NOT_FOUND)(request):
            send(id=request["id"], **body)

    while message := receive():
        method = message.get("method")
        if not method or "id" not in message:
            handlers.get(method, build_empty_result)(message)
        elif method in threaded_methods:
            _thread.start_new_thread(handle_request, (message,))
        else:
            handle_request(message)
