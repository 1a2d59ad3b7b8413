"""One session with an MCP server, from starting or reaching the server until it is lost."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Self

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.stdio import get_default_environment, stdio_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

from hybrid3d.agents.mcp_files import Entry
from hybrid3d.processes import supervised
from hybrid3d.relay import Relay

CONNECT_TIMEOUT_S = 300
# The protocol answers an unknown session with 404, and many servers answer it with 400.
UNKNOWN_SESSION = 400, 404


class Session:
    """A connection that many calls share. Once it is lost, it closes after the last of them."""

    def __init__(self, entry: Entry) -> None:
        self.is_forgotten = False  # The server has refused a request, and has not acted on it.
        self._entry = entry
        self._is_lost = False
        self._calls = 0
        self._client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._stay_connected())

    @property
    def takes_calls(self) -> bool:
        return not (self._is_lost or self._task.done())

    @asynccontextmanager
    async def client(self) -> AsyncIterator[Client]:
        """Wait for the connection, and keep it open during the block."""
        self._calls += 1
        try:
            yield await asyncio.shield(self._client)
        finally:
            self._calls -= 1
            if self._is_lost:
                self.retire()

    def retire(self) -> None:
        """Take no more calls, and close when those under way have had their own answers."""
        self._is_lost = True
        if not self._calls:
            self.close()

    def close(self) -> None:
        """End the session now, and with it any server that it started."""
        self._is_lost = True
        if not self._task.cancelling():  # Cancelling again would interrupt the SDK's clean-up.
            self._task.cancel()

    async def _stay_connected(self) -> None:
        """Hold the session until this task is cancelled, as one task must open and close it."""
        try:
            async with (
                asyncio.timeout(CONNECT_TIMEOUT_S) as starting,
                Client(self._transport()) as client,
            ):
                starting.reschedule(None)
                self._client.set_result(client)
                await asyncio.Future()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if not self._client.done():
                self._client.set_exception(ConnectionError(f"{type(error).__name__}: {error}"))

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        entry = self._entry
        transport: Any
        async with AsyncExitStack() as stack:
            if entry.command:
                transport = _run_server(entry)
            elif entry.type == "sse":
                transport = sse_client(str(entry.url), entry.headers)
            else:
                http = await stack.enter_async_context(self._http_client())
                transport = streamable_http_client(str(entry.url), http_client=http)
            received, sent = await stack.enter_async_context(transport)
            yield _WatchedStream(received, self.retire), sent

    def _http_client(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers=self._entry.headers,
            timeout=None,  # The toolbox limits the number of calls, and their time.
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"response": [self._notice_refusal]},
        )

    async def _notice_refusal(self, response: httpx2.Response) -> None:
        request = response.request
        in_session = request.method == "POST" and MCP_SESSION_ID in request.headers
        if in_session and response.status_code in UNKNOWN_SESSION:
            self.is_forgotten = True
            self.retire()


@asynccontextmanager
async def _run_server(entry: Entry) -> AsyncIterator[Any]:
    """Start a server that gets only the SDK's safe variables and its own, and yield its streams."""
    env = get_default_environment() | entry.env
    (program, *args), supervisors_env = supervised([str(entry.command), *entry.args], env)
    server = StdioServerParameters(command=program, args=args, env=supervisors_env, cwd=entry.cwd)
    relay = Relay(to_stderr=True)
    try:
        with relay:
            async with stdio_client(server, errlog=relay.pipe) as streams:
                yield streams
    finally:
        await asyncio.to_thread(relay.wait)  # A server that cannot start says why there.


class _WatchedStream:
    """Passes on a server's messages, and reports their end, which the SDK's client does not.

    So a server that goes away between two calls costs no call.
    """

    def __init__(self, stream: Any, on_end: Callable[[], None]) -> None:
        self._stream = stream
        self._on_end = on_end

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await anext(self._stream)
        except StopAsyncIteration:
            self._on_end()
            raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stream.aclose()
