"""An MCP server that keeps a count for each session in its memory.

python examples/mcp/app.py mcp-1 9001    # its name and port

It needs the official SDK: pip install 'mcp>=2'
"""

import argparse
from collections import Counter

from mcp.server.mcpserver import Context, MCPServer
from starlette.requests import Request
from starlette.responses import PlainTextResponse

IDLE_SECONDS = 30 * 60  # The hold in lb.yaml is as long.


def build(name: str) -> MCPServer:
    server = MCPServer(name, log_level="WARNING")
    calls: Counter[str] = Counter()

    @server.tool()
    async def count(context: Context) -> str:
        """Say which server this is, and how often this session has asked."""
        session = context.headers["mcp-session-id"]
        calls[session] += 1
        return f"{name} {calls[session]}"

    @server.custom_route("/healthz", methods=["GET"])
    async def health(request: Request) -> PlainTextResponse:
        return PlainTextResponse("ok\n")

    return server


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name")
    parser.add_argument("port", type=int)
    arguments = parser.parse_args()
    build(arguments.name).run(
        "streamable-http", host="127.0.0.1", port=arguments.port, session_idle_timeout=IDLE_SECONDS
    )
