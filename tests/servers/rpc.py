"""JSON-RPC messages that all mock servers share."""

from servers import fast_json as json

MODERN_VERSION = "2026-07-28"
METHOD_NOT_FOUND = {"error": {"code": -32601, "message": "no such method"}}


def encode_message(**message):
    return json.dumps({"jsonrpc": "2.0", **message}).encode()


def build_text_result(text):
    return {"content": [{"type": "text", "text": text}]}


def describe_server(name, version="1", **capabilities):
    """Return a server's `serverInfo` and `capabilities`, which always include tools."""
    return {"capabilities": {"tools": {}, **capabilities}, "serverInfo": {"name": name, "version": version}}


def build_handshake_response(request, era, description):
    """Return the response body of a conforming server of `era` to `server/discover` or `initialize`."""
    if request["method"] == "server/discover" and era == "modern":
        return {"result": {"supportedVersions": [MODERN_VERSION], **description}}
    if request["method"] == "initialize" and era != "modern":
        return {"result": {"protocolVersion": request["params"]["protocolVersion"], **description}}
    return METHOD_NOT_FOUND
