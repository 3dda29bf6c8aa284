"""The server process of faulty_peers.FaultyStdio. Each tool has the fault that its name describes.

The file `behavior.json` in its directory is read at each start, so the server can change while its config entry
does not. It contains the era and the faults that are not specific to a tool. These keys alter stdout:
  noise            the number of copies of NON_PROTOCOL_OUTPUT to write before each message
  frame            a template for each message, with the placeholders JSON, PRETTY, PYTHON and SIZE
  frame_method     applies `frame` only to the response to this method
  codec            the encoding of the frame
  call_output      is written at the start of a tool call, with the placeholder REQUEST
  discover_output  is written instead of a response to `server/discover`, with the placeholder REQUEST
"""

import os
import sys
import time

sys.path.append(os.path.dirname(os.path.dirname(__file__)))
from servers import fast_json as json
from servers import stdio
from servers.rpc import MODERN_VERSION, build_handshake_response, build_text_result, describe_server, encode_message
from servers.stdio import get_recorder_path, record_message, wait_for_file, write_stdout

NON_PROTOCOL_OUTPUT = (
    b"Listening on stdio...\n\n\x00\xff\xfe binary\n\x1b[32mINFO\x1b[0m ready\n"
    b'42\nnull\n"text"\n[]\n[1, {}]\n{}\n{"level": "info", "method": "GET", "id": 1}\n{"jsonrpc": "2.0", "id": \n'
)
TOOLS = {}
BEHAVIOR = stdio.load_json(get_recorder_path("behavior.json"))
SERVER_DESCRIPTION = describe_server("faulty", tools={"listChanged": "cancels_subscriptions" in BEHAVIOR})
last_message = {}  # the last message read from stdin


def frame_message(message):
    frame = (
        BEHAVIOR.get("frame", "JSON\n")
        if BEHAVIOR.get("frame_method") in (None, last_message.get("method"))
        else "JSON\n"
    )
    line = json.dumps(message)
    if "PRETTY" in frame:
        from json import dumps

        return frame.replace("PRETTY", dumps(message, indent=2))
    if "PYTHON" in frame:
        return frame.replace("PYTHON", repr(message))
    return frame.replace("SIZE", str(len(line))).replace("JSON", line)


def send(**message):
    framed_message = frame_message({"jsonrpc": "2.0", **message})
    write_stdout(NON_PROTOCOL_OUTPUT * BEHAVIOR.get("noise", 0) + framed_message.encode(BEHAVIOR.get("codec", "utf-8")))


def receive():
    global last_message
    if not (last_message := stdio.receive()):
        time.sleep(600 * BEHAVIOR.get("ignore_shutdown", 0))
        sys.exit()
    return last_message


def start_child():
    """Fork a process that inherits the standard streams, and ignores both EOF and SIGTERM."""
    import signal

    previous_handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if not (pid := os.fork()):
        time.sleep(600)
        os._exit(0)
    signal.signal(signal.SIGTERM, signal.SIG_IGN if BEHAVIOR.get("ignore_shutdown") else previous_handler)
    record_message({"method": "forked", "pid": pid})


def register_tool(function):
    TOOLS[function.__name__] = function


@register_tool
def echo(request, **arguments):
    send(id=request["id"], result=build_text_result(json.dumps(arguments)))


@register_tool
def work(request, sleep=0):
    time.sleep(sleep)
    send(id=request["id"], result=build_text_result("done"))


@register_tool
def verbatim(request, line, repeat="", times=0, end="\n"):
    """Write `line` as Latin-1 with ID replaced by the request id, then `repeat` `times` times, then `end`."""
    write_stdout(line.replace("ID", str(request["id"])).encode("latin-1"))
    chunk = repeat.encode("latin-1")
    repeats_per_write = 2**20 // max(1, len(chunk))
    for written_count in range(0, times, repeats_per_write):
        write_stdout(chunk * min(repeats_per_write, times - written_count))
    write_stdout(end.encode("latin-1"))


@register_tool
def flood_stderr(request):
    for _ in range(64):
        sys.stderr.buffer.write(b"x" * 2**19 + b"\xff\n")
    send(id=request["id"], result=build_text_result("done"))


@register_tool
def flood_notifications(request):
    while True:
        send(method="notifications/message", params={"level": "info", "data": "still here"})
        send(method="notifications/progress", params={"progressToken": "another call", "progress": 1})
        time.sleep(0.01)


@register_tool
def stray_ids(request):
    request_id = request["id"]
    for stray_message in (
        request_id - 1,
        request_id + 1,
        -request_id,
        request_id + 0.5,
        2**70,
        "stray",
        None,
        True,
        [request_id],
        {},
    ):
        send(id=stray_message, result=build_text_result("stray"))
        send(id=stray_message, error={"code": -32603, "message": "stray"})
    send(id=request_id, result=build_text_result("done"))
    send(id=request_id, result=build_text_result("a duplicate response"))


@register_tool
def reuse_id(request, method):
    send(id=request["id"], method=method, params={})
    response = receive() if BEHAVIOR["era"] == "legacy" else {}
    send(id=request["id"], result=build_text_result(json.dumps(response)))


@register_tool
def crash(request, signal=0, child=False):
    if child:
        start_child()
    write_stdout(b'{"jsonrpc": "2.0", "id": %d, "result": {"content": [' % request["id"])
    print("panic: the disk is gone", file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal)
    os._exit(7)


@register_tool
def respond_and_exit(request):
    write_stdout(encode_message(id=request["id"], result=build_text_result("done")))
    os._exit(1)


@register_tool
def close_output(request):
    os.close(1)
    time.sleep(600)


@register_tool
def late(request):
    """Respond after the request has been cancelled."""
    receive()
    send(id=request["id"], result=build_text_result("too late"))


@register_tool
def freeze(request):
    time.sleep(600)


@register_tool
def block(request, until):
    """Read no input until the file `until` exists, then create `until`.passed."""
    wait_for_file(until)
    open(until + ".passed", "w").close()
    send(id=request["id"], result=build_text_result("done"))


@register_tool
def confirm(request):
    """Send a legacy elicitation request, and ignore every message except its response."""
    send(id="elicitation", method="elicitation/create", params={"message": "Sure?", "requestedSchema": {}})
    while (response := receive()).get("id") != "elicitation":
        pass
    send(id=request["id"], result=build_text_result(response["result"]["action"]))


@register_tool
def progress(request, steps, pause):
    for step in range(steps):
        params = {"progressToken": request["params"]["_meta"]["progressToken"], "progress": step}
        send(method="notifications/progress", params=params)
        time.sleep(pause)
    send(id=request["id"], result=build_text_result("done"))


@register_tool
def require_input(request, rounds):
    completed_rounds = int(request["params"].get("requestState", 0))
    input_required_result = {"resultType": "input_required", "requestState": str(completed_rounds + 1)}
    send(id=request["id"], result=input_required_result if completed_rounds < rounds else build_text_result("done"))


def call_tool(request):
    write_stdout(BEHAVIOR.get("call_output", "").replace("REQUEST", json.dumps(request)).encode())
    TOOLS[request["params"]["name"]](request, **request["params"]["arguments"])


def list_tools(request):
    cursors, cursor = BEHAVIOR["cursors"], request["params"].get("cursor")
    if cursors == "endless":
        page = {"tools": [], "nextCursor": str(int(cursor or 0) + 1)}
    elif cursors:
        page_index = 0 if cursor is None else cursors.index(cursor) + 1
        page = {"tools": [{"name": f"on_page_{page_index}"}], "nextCursor": [*cursors, None][page_index]}
    else:
        page = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]}
    send(id=request["id"], result=page)
    time.sleep(600 * BEHAVIOR.get("stall_after_listing", 0))


def discover(request):
    probe_behavior = BEHAVIOR.get("probe")
    if "discover_output" in BEHAVIOR:
        return write_stdout(BEHAVIOR["discover_output"].replace("REQUEST", json.dumps(request)).encode() + b"\n")
    if probe_behavior == "exit":
        sys.exit("unknown method")
    elif probe_behavior == "hang":
        print("ValidationError: 'server/discover' is no method", file=sys.stderr, flush=True)
        time.sleep(600)
    elif probe_behavior == "slow":  # log the probe, and respond after `initialize` has also arrived
        print("ERROR? no, only slow: server/discover", file=sys.stderr, flush=True)
        initialize_request = receive()
        time.sleep(1)
        send(id=request["id"], **build_handshake_response(request, BEHAVIOR["era"], SERVER_DESCRIPTION))
        return send(
            id=initialize_request["id"],
            **build_handshake_response(initialize_request, BEHAVIOR["era"], SERVER_DESCRIPTION),
        )
    elif probe_behavior == "reordered":
        initialize_request = receive()
        send(id=initialize_request["id"], **initialize(initialize_request))
        time.sleep(0.1)
    elif probe_behavior == "ignore":
        return None
    elif probe_behavior:
        return probe_behavior
    return build_handshake_response(request, BEHAVIOR["era"], SERVER_DESCRIPTION)


def initialize(request):
    if BEHAVIOR["era"] != "legacy":
        error = {
            "code": BEHAVIOR.get("initialize_error_code", -32022),
            "message": "no handshake",
            "data": {"supported": [MODERN_VERSION]},
        }
        return {"error": error}
    if "capability_rejection" in BEHAVIOR and request["params"]["capabilities"].get("elicitation"):
        if BEHAVIOR["capability_rejection"] == "exit":
            sys.exit('Unrecognized field "form"')
        return send(id=None, error={"code": -32700, "message": 'Unrecognized field "form"'})
    return {
        "result": {
            "protocolVersion": BEHAVIOR.get("version") or request["params"]["protocolVersion"],
            **SERVER_DESCRIPTION,
        }
    }


def cancel_subscription(request):
    """Acknowledge the subscription, and cancel it once the file `cancel` exists in the directory."""
    meta = {"io.modelcontextprotocol/subscriptionId": request["id"]}
    send(method="notifications/subscriptions/acknowledged", params={**request["params"], "_meta": meta})
    wait_for_file(get_recorder_path("cancel"))
    send(method="notifications/cancelled", params={"requestId": request["id"]})


HANDLERS = {
    "server/discover": discover,
    "initialize": initialize,
    "ping": stdio.build_empty_result,
    "subscriptions/listen": cancel_subscription,
    "tools/list": list_tools,
    "tools/call": call_tool,
}
if BEHAVIOR.get("ignore_shutdown"):
    start_child()
stdio.record_start()
time.sleep(BEHAVIOR.get("start_seconds", 0))
if BEHAVIOR.get("startup_error"):
    sys.exit(BEHAVIOR["startup_error"])
stdio.serve(HANDLERS, send=send, receive=receive)
