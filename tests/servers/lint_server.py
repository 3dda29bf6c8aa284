"""A stdio server with the fixed responses that `lint_setup.LintServer` writes to behavior.json.

`responses` maps a method, followed by a space and the cursor if the request has one, to a response body.
`stdout` is written before the first message.
"""

import os
import sys

sys.path.append(os.path.dirname(os.path.dirname(__file__)))
from servers.rpc import METHOD_NOT_FOUND
from servers.stdio import build_base_handlers, get_recorder_path, load_json, record_start, serve, write_stdout

BEHAVIOR = load_json(get_recorder_path("behavior.json"))


def get_response(request):
    params = request.get("params", {})
    key = f"{request['method']} {params['cursor']}" if "cursor" in params else request["method"]
    return BEHAVIOR["responses"].get(key, METHOD_NOT_FOUND)


record_start()
write_stdout(BEHAVIOR["stdout"].encode())
description = {"capabilities": BEHAVIOR["capabilities"], "serverInfo": {"name": "lint", "version": "1"}}
handlers = {key.partition(" ")[0]: get_response for key in BEHAVIOR["responses"]}
serve({**build_base_handlers(BEHAVIOR["era"], description), **handlers})
