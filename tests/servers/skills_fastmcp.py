"""A FastMCP server that publishes the skills in the directory argv[1]: over stdio, or over HTTP on port argv[2]."""

import sys

from fastmcp import FastMCP
from fastmcp.skills.provider import SkillsDirectoryProvider

server = FastMCP("handbook")
server.add_provider(SkillsDirectoryProvider(sys.argv[1]))


@server.tool
def find_order(order_id: str) -> str:
    """Find an order by its id."""
    return order_id


if len(sys.argv) > 2:
    server.run("http", host="127.0.0.1", port=int(sys.argv[2]), show_banner=False)
else:
    server.run(show_banner=False)
