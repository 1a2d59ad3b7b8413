"""A calculator, as an MCP server on standard input and output."""

from mcp.server import MCPServer

server = MCPServer("calculator", log_level="CRITICAL")


@server.tool()
def multiply(a: int, b: int) -> int:
    """Multiply two integers."""
    return a * b


if __name__ == "__main__":
    server.run()
