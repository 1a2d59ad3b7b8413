"""Lists and calls the tools of MCP servers."""

import asyncio
from typing import Any

from mcp import ConnectionClosedError, MCPError

from hybrid3d.agents.mcp_files import Entry, read_entries
from hybrid3d.agents.mcp_replies import to_reply
from hybrid3d.agents.mcp_session import Session
from hybrid3d.agents.replies import Reply, failure
from hybrid3d.errors import InputError, RunError

TIMEOUTS_BEFORE_RESTART = 32  # in a row; calls that hang can use up a server's threads


def read_servers(path: str) -> list["Server"]:
    return [Server(f"{path}: {name}", entry) for name, entry in read_entries(path).items()]


class Server:
    """An MCP server, with one session that all episodes share. It reconnects after a loss."""

    def __init__(self, where: str, entry: Entry) -> None:
        self._where = where
        self._entry = entry
        self._code = entry.read_code()
        self._session: Session | None = None
        self._timeouts = 0  # since the last reply

    async def schemas(self) -> list[dict[str, Any]]:
        """Return the descriptions of the server's tools."""
        try:
            async with self._current_session().client() as client:
                page = await client.list_tools()
                tools = list(page.tools)
                while page.next_cursor:
                    page = await client.list_tools(cursor=page.next_cursor)
                    tools += page.tools
            if not tools:
                raise ValueError("it has no tools")
        except Exception as error:
            raise InputError(f"{self._where}: cannot list the tools: {error}") from error
        functions = (
            {"name": t.name, "description": t.description or "", "parameters": t.input_schema}
            for t in tools
        )
        return [{"type": "function", "function": function} for function in functions]

    async def call(self, name: str, arguments: dict[str, Any], _: Any, timeout_s: float) -> Reply:
        """Call a tool, and raise a TimeoutError if that takes too long.

        A call that the server refuses because it has forgotten the session is made again in a new
        one. Raises a ConnectionError if the server goes away, when the tool may have run.
        """
        may_repeat = True
        while True:
            session = self._current_session()
            try:
                return await self._call_in(session, name, arguments, timeout_s)
            except MCPError as error:
                was_cut_off = isinstance(error, ConnectionClosedError)
                if may_repeat and session.is_forgotten and not was_cut_off:
                    may_repeat = False
                elif was_cut_off:
                    session.retire()
                    raise ConnectionError from error
                else:
                    return failure(name, "tool_errors", error.message)

    async def _call_in(
        self, session: Session, name: str, arguments: dict[str, Any], timeout_s: float
    ) -> Reply:
        try:
            async with session.client() as client, asyncio.timeout(timeout_s):
                reply = await to_reply(name, await client.call_tool(name, arguments), client)
        except TimeoutError:
            self._timeouts += 1
            if self._entry.command and self._timeouts >= TIMEOUTS_BEFORE_RESTART:
                session.close()
            raise
        self._timeouts = 0
        return reply

    def _current_session(self) -> Session:
        if self._session is None or not self._session.takes_calls:
            self._check_code()
            self._session = Session(self._entry)
            self._timeouts = 0
        return self._session

    def _check_code(self) -> None:
        """Refuse to start the server again with other code than the run began with."""
        for path, source in self._code.items():
            if not path.is_file() or path.read_bytes() != source:
                raise RunError(
                    f"{self._where} must be started again, but {path} has changed since the run "
                    "began; start the run again to go on with the new code"
                )
