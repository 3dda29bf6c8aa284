"""A server on the Python SDK 2 whose tools send notifications. With a port argument it serves HTTP, otherwise stdio."""

import sys

from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("notifying-sdk")


@server.resource("note://{name}")
def note(name: str) -> str:
    return f"the note {name}"


@server.tool()
async def touch(uri: str, ctx: Context) -> str:
    """Announce that a resource has changed."""
    await ctx.notify_resource_updated(uri)
    return "touched"


@server.tool()
async def grow(name: str, ctx: Context) -> str:
    """Add a tool, and announce it."""
    server.add_tool(lambda: name, name=name)
    await ctx.notify_tools_changed()
    return "grown"


@server.tool(name="start-notification-stream")
async def start_notification_stream(interval: int, count: int, ctx: Context) -> str:
    """Send `count` log messages."""
    for number in range(1, count + 1):
        await ctx.request_context.session.send_log_message("info", f"tick {number}", related_request_id=ctx.request_id)
    return "sent"


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
