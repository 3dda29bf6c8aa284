"""A legacy stdio server that keeps notes in memory, and saves them to NOTES_STORE as its arguments specify.

--save-on-start        rewrite the store before the handshake
--save-on-write        save before responding to a call with `note`
--save-after-response  save after responding, once the file that the call's `until` names exists
--save-on-exit         save 0.3 s after the end of stdin
--never-exit           keep running after the end of stdin and after SIGTERM

It exits at startup if it cannot bind NOTES_PORT or lock the file NOTES_LOCK. A call with `elicit` sends an
elicitation request before it adds its note. The tools and the log are those of harness.Recorder.
"""

import fcntl
import os
import sys
import time
from _queue import SimpleQueue

sys.path.append(os.path.dirname(os.path.dirname(__file__)))
from servers import fast_json as json
from servers.rpc import build_text_result, describe_server
from servers.stdio import (
    build_base_handlers,
    get_recorder_path,
    load_json,
    record_message,
    record_start,
    send,
    serve,
    wait_for_file,
)

STORE = os.environ.get("NOTES_STORE", "")
NAME_FORM = {"message": "Name?", "requestedSchema": {"type": "object", "properties": {"name": {"type": "string"}}}}
elicitation_responses = SimpleQueue()
notes = load_json(STORE) if os.path.exists(STORE) else []


def record_event(name):
    record_message({"method": name, "pid": os.getpid(), "time": time.time()})


def save_if(flag):
    if flag in sys.argv:
        with open(STORE, "w") as file:
            file.write(json.dumps(notes))
        record_event("saved")


def call_tool(request):
    arguments = request["params"]["arguments"]
    if arguments.get("elicit"):
        send(id="elicitation", method="elicitation/create", params=NAME_FORM)
        if elicitation_responses.get().get("result", {}).get("action") != "accept":
            return {"result": build_text_result("not accepted")}
    if "note" in arguments:
        notes.append(arguments["note"])
        save_if("--save-on-write")
    send(id=request["id"], result=build_text_result(json.dumps({"pid": os.getpid(), "notes": notes})))
    if "note" in arguments:
        wait_for_file(arguments.get("until"))
        save_if("--save-after-response")
    return None


record_start()
record_event("initializing")
if "NOTES_PORT" in os.environ:
    import socket

    listener = socket.create_server(("127.0.0.1", int(os.environ["NOTES_PORT"])))
if "NOTES_LOCK" in os.environ:
    fcntl.flock(os.open(os.environ["NOTES_LOCK"], os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
if "--never-exit" in sys.argv:
    import signal

    signal.signal(signal.SIGTERM, lambda *_: record_event("sigterm"))
save_if("--save-on-start")
HANDLERS = {
    **build_base_handlers("legacy", describe_server("note_store")),
    "tools/list": lambda request: {"result": {"tools": load_json(get_recorder_path("tools.json"))}},
    "tools/call": call_tool,
    None: elicitation_responses.put,
}
serve(HANDLERS, ["tools/call"])
record_event("eof")
if "--save-on-exit" in sys.argv:
    time.sleep(0.3)
    save_if("--save-on-exit")
if "--never-exit" in sys.argv:
    time.sleep(60)
