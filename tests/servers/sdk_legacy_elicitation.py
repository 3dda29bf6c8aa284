"""Usage: sdk_legacy_elicitation.py sdk|fastmcp

A server whose tool calls `ctx.elicit`, which works only in the legacy era.
"""

import sys

from pydantic import BaseModel

if sys.argv[1] == "fastmcp":
    from fastmcp import Context
    from fastmcp import FastMCP as Server
else:
    from mcp.server.mcpserver import Context
    from mcp.server.mcpserver import MCPServer as Server

server = Server("greeter")


class Person(BaseModel):
    name: str


@server.tool()
async def ask_name(ctx: Context) -> str:
    return (await ctx.elicit("What is your name?", Person)).data.name


server.run()
