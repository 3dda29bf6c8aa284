"""A stdio server that responds to tools/call, resources/read and items/list as `data_setup.DataServer` specifies.

responses.json maps a cursor, as JSON, to the text of a response body. The cursor is the argument `cursor`, `offset`
or `page.after`. `until` delays the response until that file exists. `page_count` generates that many pages,
each with `item_count` items of 10 KB.
"""

import os
import sys

sys.path.append(os.path.dirname(os.path.dirname(__file__)))
from servers import fast_json as json
from servers.rpc import build_text_result, describe_server
from servers.stdio import build_base_handlers, get_recorder_path, load_json, serve, wait_for_file, write_stdout


def list_tools(request):
    return {"result": {"tools": load_json(get_recorder_path("tools.json"))}}


def generate_page(page_count, offset=0, item_count=0):
    items = [{"offset": offset, "text": "x" * 10_000}] * item_count
    return build_text_result(json.dumps({"items": items, "next": offset + 1 if offset + 1 < page_count else None}))


def handle_request(request):
    params = request.get("params", {})
    arguments = params.get("arguments", params)
    wait_for_file(arguments.get("until"))
    if "page_count" in arguments:
        return {"result": generate_page(**arguments)}
    cursor = arguments.get("cursor", arguments.get("offset", arguments.get("page", {}).get("after")))
    body = load_json(get_recorder_path("responses.json")).get(json.dumps(cursor))
    if body is None:
        return {"error": {"code": -32602, "message": f"unknown cursor {cursor!r}"}}
    write_stdout(f'{{"jsonrpc": "2.0", "id": {json.dumps(request["id"])}, {body[1:]}\n'.encode())
    return None


serve(
    {
        **build_base_handlers("legacy", describe_server("data", resources={})),
        **dict.fromkeys(("tools/call", "resources/read", "items/list"), handle_request),
        "tools/list": list_tools,
    },
    ["tools/call"],
)
