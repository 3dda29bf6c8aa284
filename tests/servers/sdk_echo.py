"""Usage: sdk_echo.py PORT LOG_PATH

An HTTP server on the Python SDK 1 or 2, whichever is installed. Its tool `echo` appends a line to LOG_PATH.
"""

import sys

OPTIONS = {"port": int(sys.argv[1])}

try:
    from mcp.server.mcpserver import MCPServer
except ImportError:
    from mcp.server.fastmcp import FastMCP

    server = FastMCP("echo", log_level="ERROR", **OPTIONS)
    run_options = {}
else:
    server = MCPServer("echo", log_level="ERROR")
    run_options = OPTIONS


@server.tool()
def echo(message: str) -> str:
    with open(sys.argv[2], "a") as file:
        file.write(f"{message}\n")
    return f"Echo: {message}"


server.run("streamable-http", **run_options)
