"""An in-process HTTP server of either era with the Skills extension, whose entries and contents a test can change."""

import base64
import hashlib
import threading

from servers.oauth_mock import Site
from servers.rpc import build_handshake_response, build_text_result, describe_server

EXTENSIONS = {"io.modelcontextprotocol/skills": {}}
NOT_FOUND = {"error": {"code": -32602, "message": "not found"}}


def build_manifest_item(uri, data):
    return {"uri": uri, "digest": f"sha256:{hashlib.sha256(data).hexdigest()}", "size": len(data)}


class SkillServer(Site):
    """Lists `entries`, one a page if `page_size` is 1, and serves `contents`. `responses` overrides methods."""

    def __init__(self):
        super().__init__()
        self.url = f"{self.origin}/mcp"
        self.routes["/mcp"] = self.serve
        self.era = "modern"
        self.description = describe_server("self-reported", resources={}, extensions=EXTENSIONS)
        self.tools = [{"name": "echo", "description": "Repeat a text.", "inputSchema": {"type": "object"}}]
        self.entries = {}
        self.contents = {}
        self.responses = {}
        self.page_size = 1000
        self.listing_gate = threading.Event()  # skills/list blocks while this is clear
        self.listing_gate.set()

    def __exit__(self, *exc_info):
        self.listing_gate.set()
        super().__exit__(*exc_info)

    def add_skill(self, path, description="Process a refund.", files=None):
        """Publish the skill at `path` with the additional `files`, which map paths to bytes. Return its entry."""
        name = path.rpartition("/")[2]
        skill_text = f"---\nname: {name}\ndescription: {description}\n---\nBody of {path}.\n"
        files = {"SKILL.md": skill_text.encode(), **(files or {})}
        contents = {f"skill://{path}/{file_path}": data for file_path, data in files.items()}
        self.contents.update(contents)
        uri = f"skill://{path}/SKILL.md"
        manifest = [build_manifest_item(*item) for item in contents.items()]
        self.entries[uri] = {
            "uri": uri,
            "frontmatter": {"name": name, "description": description},
            "resources": manifest,
        }
        return self.entries[uri]

    def serve(self, request):
        message = request.form
        if "id" not in message:
            return (202, "") if message else (405, "")
        response = self.responses.get(message["method"]) or self.build_response(message)
        return 200, {"jsonrpc": "2.0", "id": message["id"], **response}

    def build_response(self, message):
        method = message["method"]
        params = message.get("params", {})
        uri = params.get("uri")
        if method == "tools/list":
            return {"result": {"tools": self.tools}}
        if method == "tools/call":
            return {"result": build_text_result("echoed")}
        if method == "skills/list":
            return {"result": self.build_page(int(params.get("cursor", 0)))}
        if method == "skills/get":
            return {"result": {"skill": self.entries[uri]}} if uri in self.entries else NOT_FOUND
        if method == "resources/read":
            return {"result": {"contents": [self.build_content(uri)]}} if uri in self.contents else NOT_FOUND
        return build_handshake_response(message, self.era, self.description)

    def build_page(self, start_index):
        self.listing_gate.wait()
        end_index = start_index + self.page_size
        page = {"skills": list(self.entries.values())[start_index:end_index]}
        if end_index < len(self.entries):
            page["nextCursor"] = str(end_index)
        return page

    def build_content(self, uri):
        try:
            return {"uri": uri, "text": self.contents[uri].decode()}
        except UnicodeDecodeError:
            return {"uri": uri, "blob": base64.b64encode(self.contents[uri]).decode()}

    def list_methods(self):
        return [request.form.get("method") for request in self.requests]

    def list_read_uris(self):
        messages = [request.form for request in self.requests]
        return [message["params"]["uri"] for message in messages if message.get("method") == "resources/read"]
