"""Lists and calls the tools of `mcpc serve` with the Python SDK's client, and prints the results as JSON.

Usage: python_sdk.py MODE,MODE... COMMAND...
"""

import asyncio
import json
import sys

from mcp import Client, StdioServerParameters


async def call_tools(mode, command, *args):
    async with Client(StdioServerParameters(command=command, args=list(args)), mode=mode) as client:
        tools = await client.list_tools()
        results = [
            await client.call_tool("show_security_rules", {}),
            await client.call_tool("run_command", {"command": "cat note"}),
            await client.call_tool("run_command", {"command": "rm note"}),
        ]
        return {
            "version": client.protocol_version,
            "tools": [tool.name for tool in tools.tools],
            "results": [[bool(result.is_error), *(block.text for block in result.content)] for result in results],
        }


print(json.dumps([asyncio.run(call_tools(mode, *sys.argv[2:])) for mode in sys.argv[1].split(",")]))
