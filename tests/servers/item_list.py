"""A server that holds a list of items in memory. Usage: item_list.py REVISION [STORE_PATH]

With STORE_PATH it loads that file once, at startup, and rewrites it before it responds to each `append`.
Concurrent calls of `append` lose an item, so only the client's write lock makes them safe.
"""

import os
import sys
import time

sys.path.append(os.path.dirname(os.path.dirname(__file__)))
from servers import fast_json as json
from servers.rpc import build_text_result, describe_server
from servers.stdio import build_base_handlers, load_json, serve

REVISION = int(sys.argv[1])
STORE_PATH = sys.argv[2] if len(sys.argv) > 2 else ""
APPEND_SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}, "delay": {"type": "number"}}}
TOOLS = [
    {"name": "read", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}},
    {"name": "append", "inputSchema": APPEND_SCHEMA},
]
items = load_json(STORE_PATH) if STORE_PATH else []


def append_item(item, delay=0):
    updated_items = [*items, item]
    time.sleep(delay)
    items[:] = updated_items
    if STORE_PATH:
        with open(f"{STORE_PATH}.{item}", "w") as file:
            file.write(json.dumps(updated_items))
        os.replace(file.name, STORE_PATH)  # a process that is starting must not load a truncated file
    return updated_items


def list_tools(request):
    return {"result": {"tools": TOOLS}}


def call_tool(request):
    params = request["params"]
    description = {
        "items": append_item(**params["arguments"]) if params["name"] == "append" else items,
        "pid": os.getpid(),
        "cwd": os.getcwd(),
        "revision": REVISION,
        "tenant": os.environ.get("TENANT"),
    }
    return {"result": build_text_result(json.dumps(description))}


serve(
    {**build_base_handlers("legacy", describe_server("item_list")), "tools/list": list_tools, "tools/call": call_tool},
    ["tools/call"],
)
os._exit(0)  # interpreter finalization would add milliseconds to each of thousands of restarts
