"""Tools from MCP servers, which a JSON file lists under `mcpServers`."""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal

import httpx2
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import CONNECTION_CLOSED
from pydantic import BaseModel, ValidationError

from hybrid3d.agents.replies import Reply, failure
from hybrid3d.errors import InputError
from hybrid3d.processes import supervised

CONNECT_TIMEOUT_S = 300
TIMEOUTS_BEFORE_RESTART = 32  # in a row; calls that hang can use up a server's threads


class _Entry(BaseModel, extra="forbid"):
    type: Literal["stdio", "http", "streamable-http", "sse"] | None = None
    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    disabled: bool = False


class _File(BaseModel):
    mcpServers: dict[str, _Entry]


def read_servers(path: str) -> list["Server"]:
    try:
        entries = _File.model_validate(json.loads(Path(path).expanduser().read_bytes())).mcpServers
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from error
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    for name, entry in entries.items():
        if bool(entry.command) == bool(entry.url):
            raise InputError(f"{path}: the server {name!r} needs either a command or a url")
    return [Server(f"{path}: {name}", e) for name, e in entries.items() if not e.disabled]


class Server:
    """One session with an MCP server, which all episodes share. It reconnects after a loss."""

    def __init__(self, where: str, entry: _Entry) -> None:
        self._where, self._entry = where, entry
        self._session: asyncio.Task[None] | None = None
        self._client: asyncio.Future[Client]
        self._timeouts = 0  # since the last reply

    async def schemas(self) -> list[dict[str, Any]]:
        """Return the descriptions of the server's tools."""
        try:
            client, tools, cursor = await self._connected(), list[Any](), None
            while cursor or not tools:
                page = await client.list_tools(cursor=cursor)
                tools, cursor = tools + page.tools, page.next_cursor
                if not (tools or cursor):
                    raise ValueError("it has no tools")
        except Exception as error:
            raise InputError(f"{self._where}: cannot list the tools: {error}") from error
        functions = (
            {"name": t.name, "description": t.description or "", "parameters": t.input_schema}
            for t in tools
        )
        return [{"type": "function", "function": function} for function in functions]

    async def call(self, name: str, arguments: dict[str, Any], _: Any, limit: Any) -> Reply:
        """Call a tool once, inside the time limit that `limit()` gives.

        Raises a ConnectionError if the server goes away.
        """
        client, session = await self._connected(), self._session
        try:
            async with limit():
                result = await client.call_tool(name, arguments)
        except TimeoutError:
            self._timeouts += 1
            if self._entry.command and self._timeouts >= TIMEOUTS_BEFORE_RESTART:
                self._drop(session)
            raise
        except MCPError as error:
            if error.code != CONNECTION_CLOSED:
                return failure(name, "tool_errors", error.message)
            self._drop(session)
            raise ConnectionError from error
        self._timeouts = 0
        if any(part.type != "text" for part in result.content):
            return failure(name, "tool_errors", "hybrid3d supports only text in a tool's reply")
        text = "\n".join(getattr(part, "text", "") for part in result.content)
        if not result.content and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        return Reply(text, 0.0, ("tool_errors",) * result.is_error)

    def _drop(self, session: "asyncio.Task[None] | None") -> None:
        """End a session and any server that it started, unless there is already a newer one."""
        if session and session is self._session:
            self._session, self._timeouts = None, 0
            session.cancel()

    async def _connected(self) -> Client:
        if self._session is None or self._session.done():
            self._client = asyncio.get_running_loop().create_future()
            self._session = asyncio.create_task(self._stay_connected(self._client))
        return await asyncio.shield(self._client)

    async def _stay_connected(self, connected: "asyncio.Future[Client]") -> None:
        """Hold the session until this task is cancelled, as one task must open and close it."""
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S) as starting, self._open() as client:
                starting.reschedule(None)
                connected.set_result(client)
                await asyncio.Future()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if not connected.done():
                connected.set_exception(ConnectionError(f"{type(error).__name__}: {error}"))

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[Client]:
        entry = self._entry
        transport: Any
        limits = httpx2.Limits(max_connections=None)  # The toolbox limits calls, and their time.
        async with httpx2.AsyncClient(headers=entry.headers, timeout=None, limits=limits) as http:
            if entry.command:
                program, *args = supervised([entry.command, *entry.args])
                options = {"args": args, "env": os.environ | entry.env, "cwd": entry.cwd}
                transport = StdioServerParameters.model_validate({"command": program} | options)
            elif entry.type == "sse":
                transport = sse_client(str(entry.url), entry.headers)
            else:
                transport = streamable_http_client(str(entry.url), http_client=http)
            async with Client(transport) as client:
                yield client
