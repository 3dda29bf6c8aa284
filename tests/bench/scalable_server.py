"""A server of any size that does no work. Usage: scalable_server.py NAME ITEM_COUNT PAGE_SIZE [PORT].

It lists ITEM_COUNT tools, resources and prompts, and writes ITEM_COUNT lines to stderr if NAME is "verbose". If NAME is
"skills", it also lists ITEM_COUNT skills. If NAME starts with "rich", each tool definition has 2.7 kB, the average of
popular servers.

`echo` returns `text`, or `size` bytes, or `objects` bytes of small objects (as JSON text with `as_text`); with
`elicit`, it first sends an elicitation request. `list_rows` is the same tool with an output schema.
"""

import functools
import hashlib
import http.server
import json
import random
import sys

NAME = sys.argv[1]
ITEM_COUNT = int(sys.argv[2])
PAGE_SIZE = int(sys.argv[3])
VERBS = "create read update delete list search export merge archive assign".split()
NOUNS = "invoice ticket branch customer calendar message report bucket cluster playlist".split()
random_generator = random.Random(NAME)
WORDS = ["".join(random_generator.choices("bdfgklmnprstaeiou", k=7)) for _ in range(300)] + NOUNS


def build_tool(index):
    keys = random_generator.sample(WORDS, 20 if NAME.startswith("rich") else 4)
    properties = {key: {"type": "string", "description": " ".join(random_generator.sample(WORDS, 8))} for key in keys}
    return {
        "name": f"{random_generator.choice(VERBS)}_{random_generator.choice(NOUNS)}_{index}",
        "description": " ".join(random_generator.sample(WORDS, 30)),
        "inputSchema": {"type": "object", "properties": properties, "required": keys[:2]},
    }


def build_skill_text(name):
    return f"---\nname: {name}\ndescription: Process a refund.\n---\n{'Check the invoice. ' * 100}\n"


def build_skill(name):
    uri = f"skill://{name}/SKILL.md"
    data = build_skill_text(name).encode()
    manifest = [{"uri": uri, "digest": f"sha256:{hashlib.sha256(data).hexdigest()}", "size": len(data)}]
    return {"uri": uri, "frontmatter": {"name": name, "description": "Process a refund."}, "resources": manifest}


ECHO_PROPERTIES = {"text": {"type": "string"}, "size": {"type": "integer"}, "rows": {"items": {"type": "integer"}}}
ECHO_PROPERTIES.update(objects={"type": "integer"}, as_text={"type": "boolean"}, elicit={"type": "boolean"})
ECHO_TOOL = {"name": "echo", "inputSchema": {"type": "object", "properties": ECHO_PROPERTIES}}
ROW_PROPERTIES = {"id": {"type": "integer"}, "name": {"type": "string"}, "tags": {"items": {"type": "string"}}}
ROWS_SCHEMA = {"type": "object", "properties": {"rows": {"items": {"type": "object", "properties": ROW_PROPERTIES}}}}
ROWS_TOOL = {**ECHO_TOOL, "name": "list_rows", "outputSchema": ROWS_SCHEMA}
DEFINITIONS_BY_KIND = {
    "tools": [ECHO_TOOL, ROWS_TOOL, *map(build_tool, range(2, ITEM_COUNT))],
    "resources": [{"uri": f"note://{index}", "name": f"note {index}"} for index in range(ITEM_COUNT)],
    "prompts": [{"name": f"prompt{index}"} for index in range(ITEM_COUNT)],
}
CAPABILITIES = {kind: {} for kind in DEFINITIONS_BY_KIND}
if NAME == "skills":
    CAPABILITIES["extensions"] = {"io.modelcontextprotocol/skills": {}}
    DEFINITIONS_BY_KIND["skills"] = [build_skill(f"refund-{index}") for index in range(ITEM_COUNT)]


@functools.cache
def encode_object_result(size, as_text):
    """Return an encoded result of about `size` bytes of small objects."""
    rows = (
        f'{{"id":{index},"name":"row {index}","open":true,"score":{index % 997}.25,"tags":["a","b"]}}'
        for index in range(size // 76)
    )
    data = f'{{"rows":[{",".join(rows)}]}}'
    if as_text:
        return json.dumps({"content": [{"type": "text", "text": data}]}).encode()
    return f'{{"content":[],"structuredContent":{data}}}'.encode()


def send_elicitation():
    params = {"message": "Continue?", "requestedSchema": {"type": "object", "properties": {}}}
    print(json.dumps({"jsonrpc": "2.0", "id": "q", "method": "elicitation/create", "params": params}), flush=True)
    sys.stdin.buffer.readline()


def build_response(request):
    method = request["method"]
    params = request.get("params", {})
    category = method.removesuffix("/list")
    arguments = params.get("arguments", {})
    if "objects" in arguments:
        result = encode_object_result(arguments["objects"], arguments.get("as_text"))
        return b'{"jsonrpc":"2.0","id":%d,"result":%b}' % (request["id"], result)
    if arguments.get("elicit"):
        send_elicitation()
    block = {"type": "text", "text": arguments.get("text") or "x" * arguments.get("size", 1)}
    description = {
        "capabilities": CAPABILITIES,
        "serverInfo": {"name": NAME, "version": "1"},
    }
    result = {
        "initialize": {"protocolVersion": "2025-11-25", **description},
        "ping": {},
        "resources/templates/list": {"resourceTemplates": []},
        "tools/call": {"content": [block]},
        "resources/read": {"contents": [block]},
        "prompts/get": {"messages": [{"role": "user", "content": block}]},
    }.get(method)
    if params.get("uri", "").startswith("skill://"):
        skill_name = params["uri"].split("/")[2]
        content = {"uri": params["uri"], "text": build_skill_text(skill_name)}
        result = {"skill": build_skill(skill_name)} if method == "skills/get" else {"contents": [content]}
    if category in DEFINITIONS_BY_KIND:
        end_index = int(params.get("cursor", 0)) + PAGE_SIZE
        result = {category: DEFINITIONS_BY_KIND[category][end_index - PAGE_SIZE : end_index]}
        if end_index < ITEM_COUNT:
            result["nextCursor"] = str(end_index)
    body = {"error": {"code": -32601, "message": "unknown"}} if result is None else {"result": result}
    return json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}).encode()


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = build_response(request) if "id" in request else b""
        self.send_response(200 if body else 202)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if NAME == "verbose":
    sys.stderr.write("".join(f"INFO request {index} completed\n" for index in range(ITEM_COUNT)))
if len(sys.argv) > 4:
    http.server.ThreadingHTTPServer.request_queue_size = 128
    http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[4])), Handler).serve_forever()
for line in sys.stdin.buffer:
    if "id" in (message := json.loads(line)):
        sys.stdout.buffer.write(build_response(message) + b"\n")
        sys.stdout.buffer.flush()
