"""An MCP server that replies with files, and that can run over stdio, HTTP or SSE."""

import base64
import json
import os
import socket
import subprocess
import sys
import threading
import time

import uvicorn
from mcp.server import MCPServer
from mcp.types import (
    AudioContent,
    BlobResourceContents,
    CallToolResult,
    EmbeddedResource,
    ImageContent,
    ResourceLink,
    TextContent,
    TextResourceContents,
)

server = MCPServer("files", log_level="CRITICAL")


def blob(data, kind):
    text = base64.b64encode(data).decode()
    return EmbeddedResource(
        resource=BlobResourceContents(uri="file:///b", blob=text, mime_type=kind)
    )


PARTS = {
    "text": TextContent(text="Found:"),
    "file": EmbeddedResource(resource=TextResourceContents(uri="file:///a.txt", text="a file")),
    "blob": blob("blöb".encode(), None),
    "latin": blob("blöb".encode("latin-1"), "text/plain; charset=latin-1"),
    "binary": blob(b"\x00\xff", "application/octet-stream"),
    "image": ImageContent(data="AAAA", mime_type="image/png"),
    "link": ResourceLink(name="notes", uri="notes://today"),
    "dead link": ResourceLink(name="gone", uri="notes://gone", description="Old notes."),
}


@server.resource("notes://today")
def notes() -> str:
    return "linked text"


@server.tool()
def read(parts: list[str]) -> CallToolResult:
    return CallToolResult(content=[PARTS[name] for name in parts])


@server.tool()
def show(data: str) -> CallToolResult:
    image = ImageContent(data=data, mime_type="image/png")
    sound = AudioContent(data="AAAA", mime_type="audio/wav")
    return CallToolResult(content=[PARTS["text"], image, sound])


@server.tool()
def environment() -> str:
    print("starting with", os.environ.get("GIVEN"), file=sys.stderr, flush=True)
    return json.dumps(dict(os.environ))


@server.tool()
def start_children() -> str:
    """Start a child and an orphan, and from now on outlast the end of standard input."""
    threading.Thread(target=time.sleep, args=[600], daemon=False).start()
    child = subprocess.Popen(["sleep", "600"])
    orphan = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True)
    return f"{os.getpid()} {child.pid} {orphan.decode()}"


@server.tool()
def die() -> str:
    os._exit(3)


def with_sessions(app, unknown_session):
    """Make an app one of those that keep sessions, by refusing the newer protocol that has none."""

    async def serve(scope, receive, send):
        async def send_status(message):
            if message.get("status") == 404:
                message = message | {"status": unknown_session}
            await send(message)

        if dict(scope.get("headers", [])).get(b"mcp-protocol-version", b"") < b"2026":
            return await app(scope, receive, send_status)
        await send({"type": "http.response.start", "status": 400})
        await send({"type": "http.response.body"})

    return serve


if len(sys.argv) == 1:
    server.run()
else:
    kind, listener = sys.argv[1:]
    app = server.sse_app() if kind == "sse" else server.streamable_http_app()
    if kind.isdigit():
        app = with_sessions(app, int(kind))
    config = uvicorn.Config(app, log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(listener))])
