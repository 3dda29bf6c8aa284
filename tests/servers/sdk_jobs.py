"""Tools with side effects, for either Python SDK. With a port argument it serves HTTP, otherwise stdio.

Each step of a tool appends a line to the file `log`, so that tests detect a step that ran twice.
"""

import json
import sys
import time
from pathlib import Path

import anyio
from pydantic import BaseModel

try:
    from mcp.server.mcpserver import Context, MCPServer
    from mcp_types import ElicitRequest, ElicitRequestFormParams, InputRequiredResult

    server = MCPServer("jobs", log_level="ERROR")
    http_options = {"port": int(sys.argv[1])} if sys.argv[1:] else {}
except ImportError:  # the SDK 1, which has only the legacy era
    from mcp.server.fastmcp import Context, FastMCP

    server = FastMCP("jobs", log_level="ERROR", port=int(sys.argv[1]) if sys.argv[1:] else 0)
    http_options = {}


class Channel(BaseModel):
    channel: str


class Audience(BaseModel):
    audience: str


def append_log_line(log, line):
    with open(log, "a") as file:
        file.write(line + "\n")


def build_version(log):
    version = f"v{Path(log).read_text().count('built') + 1}" if Path(log).exists() else "v1"
    append_log_line(log, f"built {version}")
    return version


def build_input_required(message, form, state):
    request = ElicitRequest(params=ElicitRequestFormParams(message=message, requested_schema=form.model_json_schema()))
    return InputRequiredResult(input_requests={"it": request}, request_state=json.dumps(state))


def release_in_rounds(log, ctx):
    if not ctx.request_state:
        version = build_version(log)
        return build_input_required(f"Publish {version}?", Channel, {"version": version})
    state, response = json.loads(ctx.request_state), ctx.input_responses["it"]
    version = state["version"]
    if response.action != "accept":
        return f"stopped at {version}"
    if "published" not in state:
        append_log_line(log, f"published {version} on {response.content['channel']}")
        return build_input_required(f"Announce {version}?", Audience, {**state, "published": True})
    append_log_line(log, f"announced {version} to {response.content['audience']}")
    return f"released {version}"


@server.tool()
async def release(log: str, ctx: Context):
    """Build, elicit, publish, elicit again, and announce."""
    if getattr(ctx, "protocol_version", "") >= "2026":
        return release_in_rounds(log, ctx)
    version = build_version(log)
    response = await ctx.elicit(f"Publish {version}?", Channel)
    if response.action != "accept":
        return f"stopped at {version}"
    append_log_line(log, f"published {version} on {response.data.channel}")
    response = await ctx.elicit(f"Announce {version}?", Audience)
    if response.action != "accept":
        return f"stopped at {version}"
    append_log_line(log, f"announced {version} to {response.data.audience}")
    return f"released {version}"


@server.tool()
async def migrate(log: str, until: str, blocking: bool = False) -> str:
    """Send nothing until the file `until` exists. With `blocking`, block the event loop too."""
    append_log_line(log, "began")
    try:
        while not Path(until).exists():
            if blocking:
                time.sleep(0.01)
            else:
                await anyio.sleep(0.01)
    except anyio.get_cancelled_exc_class():
        append_log_line(log, "cancelled")
        raise
    append_log_line(log, "ended")
    return "migrated"


server.run("streamable-http" if sys.argv[1:] else "stdio", **http_options)
