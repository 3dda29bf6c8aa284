"""A stdio mock that writes to stderr and stdout on request. If STARTUP_TEXT is set, it is first written to stderr.

The tool `write` executes its `steps` in order, and returns "done" unless a step responds. A step has one key:
  stderr, stdout  writes this text, in which $NAME is an environment variable
  until           waits until this file exists
  result, error   responds with this result or JSON-RPC error
  exit            exits with this code

The tool `flood` starts a thread that writes `text` * `count` to stderr forever. Without `text`, it only uses CPU time.
"""

import _thread
import os
import sys

sys.path.append(os.path.dirname(os.path.dirname(__file__)))
from servers.rpc import build_text_result, describe_server
from servers.stdio import build_base_handlers, serve, wait_for_file, write_stdout

TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in ("write", "flood")]


def write_stderr(text):
    sys.stderr.buffer.write(os.path.expandvars(text).encode(errors="surrogateescape"))
    sys.stderr.buffer.flush()


STEP_HANDLERS = {
    "stderr": write_stderr,
    "stdout": lambda text: write_stdout(os.path.expandvars(text).encode()),
    "until": wait_for_file,
    "exit": os._exit,
}


def execute_steps(steps=()):
    for step in steps:
        [(key, value)] = step.items()
        if key in ("result", "error"):
            return step
        STEP_HANDLERS[key](value)
    return {"result": build_text_result("done")}


def start_flood(text="", count=1):
    chunk = text.encode() * count

    def write_forever():
        while True:
            if chunk:
                os.write(2, chunk)

    _thread.start_new_thread(write_forever, ())
    return {"result": build_text_result("started")}


def call_tool(request):
    handler = {"write": execute_steps, "flood": start_flood}[request["params"]["name"]]
    return handler(**request["params"].get("arguments", {}))


write_stderr(os.environ.get("STARTUP_TEXT", ""))
serve(
    {
        **build_base_handlers("legacy", describe_server("stderr")),
        "tools/list": lambda request: {"result": {"tools": TOOLS}},
        "tools/call": call_tool,
    },
    ["tools/call"],
)
