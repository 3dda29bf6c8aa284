"""A server on the official Python SDK 2, with the defects that SHOP_DEFECTS lists: print, raise and schema."""

import os

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations
from pydantic import BaseModel

DEFECTS = os.environ.get("SHOP_DEFECTS", "").split()
PRICES = {} if "raise" in DEFECTS else {"tea": 3}


class Price(BaseModel):
    price: int


class Shop(MCPServer):
    async def list_tools(self):
        tools = await super().list_tools()
        if "schema" in DEFECTS:
            tools[0].output_schema = {"type": "object", "properties": {"price": {"type": "string"}}}
        return tools


server = Shop("shop")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def get_price(item: str) -> Price:
    """Return the price of an item."""
    return Price(price=PRICES.get(item) or {"coffee": 4}[item])


if "print" in DEFECTS:
    print("starting the shop", flush=True)
server.run()
