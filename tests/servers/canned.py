"""An in-process modern HTTP server with fixed results, for lists and responses that no real server returns."""

from servers.oauth_mock import Site

CACHE_HINTS = {"ttlMs": 0, "cacheScope": "private"}
LIST_RESULT_KEYS = {
    "tools/list": "tools",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
    "prompts/list": "prompts",
}


class CannedServer(Site):
    """Responds to each method with its value in `results`, or with error -32601. Its lists are initially empty."""

    def __init__(self):
        super().__init__()
        self.url, self.routes["/mcp"] = f"{self.origin}/mcp", self.serve
        self.description = {
            "supportedVersions": ["2026-07-28"],
            "capabilities": {"tools": {}, "resources": {}, "prompts": {}},
        }
        self.results = {method: {key: [], **CACHE_HINTS} for method, key in LIST_RESULT_KEYS.items()}
        self.results.update({"server/discover": self.description, "tools/call": {"content": []}})

    def set_items(self, method, *items):
        self.results[method] = {LIST_RESULT_KEYS[method]: items, **CACHE_HINTS}

    def serve(self, request):
        result = self.results.get(request.form["method"])
        body = {"error": {"code": -32601, "message": "no such method"}} if result is None else {"result": result}
        return 200, {"jsonrpc": "2.0", "id": request.form.get("id"), **body}

    def list_requests(self, method):
        return [request for request in self.requests if request.form.get("method") == method]
