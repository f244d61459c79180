"""An MCP server for the tests, which writes each call to the file that CALLS names."""

import os
import sys

from mcp.server import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("notes")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def read(name: str) -> str:
    """Read a note."""
    with open(os.environ["CALLS"], "a") as calls:
        print(name, file=calls)
    return f"note {name}"


@server.tool()
def crash() -> str:
    os._exit(1)


def settings(calls):
    return {"notes": {"command": sys.executable, "args": [__file__], "env": {"CALLS": str(calls)}}}


if __name__ == "__main__":
    print("Starting", file=sys.stderr)
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
