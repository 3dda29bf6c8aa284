"""The server process of harness.Recorder.

A call's result is its arguments as JSON text. These arguments change that, if the tool's schema allows them:
  result   is returned as the complete result
  sleep    delays the response by this many seconds
  until    delays the response until this file exists
  whoami   returns the pid, working directory, environment, argv and notes
  note     is appended to the notes
  changed  sends notifications/tools/list_changed

The notes are kept in memory. If RECORDER_STORE names a file, they are loaded from it at startup, and it is
rewritten after each new note. RECORDER_TTL is the `ttlMs` of the tool list. If RECORDER_DIRECTORY contains a
file `hold`, the server prints it and blocks until it is removed; for a file `fail`, it prints it and exits.
"""

import _thread
import os
import sys
import time

sys.path.append(os.path.dirname(os.path.dirname(__file__)))
from servers import fast_json as json
from servers.rpc import build_text_result, describe_server
from servers.stdio import build_base_handlers, get_recorder_path, load_json, record_start, send, serve, wait_for_file

STORE = os.environ.get("RECORDER_STORE", "")
TTL = {"ttlMs": int(os.environ["RECORDER_TTL"]), "cacheScope": "private"} if "RECORDER_TTL" in os.environ else {}
NOTES_LOCK = _thread.allocate_lock()
notes = load_json(STORE) if os.path.exists(STORE) else []


def add_note(note):
    with NOTES_LOCK:
        notes.append(note)
        if STORE:
            with open(STORE, "w") as file:
                file.write(json.dumps(notes))


def print_file_if_exists(name):
    """Print the file `name` of RECORDER_DIRECTORY to stderr. Return False if it does not exist."""
    try:
        with open(get_recorder_path(name)) as file:
            print(file.read(), file=sys.stderr, flush=True)
    except FileNotFoundError:
        return False
    return True


def list_tools(request):
    return {"result": {"tools": load_json(get_recorder_path("tools.json")), **TTL}}


def call_tool(request):
    arguments = request["params"]["arguments"]
    time.sleep(arguments.get("sleep", 0))
    wait_for_file(arguments.get("until"))
    if "note" in arguments:
        add_note(arguments["note"])
    if arguments.get("changed"):
        send(method="notifications/tools/list_changed")
    if arguments.get("whoami"):
        arguments = {
            "pid": os.getpid(),
            "cwd": os.getcwd(),
            "env": {**os.environ},
            "argv": sys.argv[2:],
            "notes": notes,
        }
    return {"result": arguments.get("result") or build_text_result(json.dumps(arguments))}


record_start()
if print_file_if_exists("hold"):
    while os.path.exists(get_recorder_path("hold")):
        time.sleep(0.02)
if print_file_if_exists("fail"):
    sys.exit(1)
serve(
    {
        **build_base_handlers(sys.argv[1], describe_server("recorder")),
        "tools/list": list_tools,
        "tools/call": call_tool,
    },
    ["tools/call"],
)
