"""The MCP server of benchmarks.tools. Each call takes as long as the file DELAY says."""

import asyncio
import os
import random
from pathlib import Path

from mcp.server import MCPServer

server = MCPServer("shop")


def delay_s():
    return float(Path(os.environ["DELAY"]).read_text())


async def look_up(key):
    await asyncio.sleep(delay_s())
    return random.Random(key)


@server.tool()
async def find_customer(email: str) -> str:
    """Get the customer_id for an email address."""
    return f'{{"customer_id": "C{(await look_up(email)).randrange(100, 999)}"}}'


@server.tool()
async def last_order(customer_id: str) -> str:
    """Get the order_id of a customer's last order."""
    return f'{{"order_id": "R{(await look_up(customer_id)).randrange(100, 999)}"}}'


@server.tool()
async def order_status(order_id: str) -> str:
    """Get the status of an order."""
    return f'{{"status": "{(await look_up(order_id)).choice(["shipped", "packed", "lost"])}"}}'


if __name__ == "__main__":
    server.run()
