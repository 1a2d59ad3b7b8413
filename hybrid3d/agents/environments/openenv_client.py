"""Plays episodes on an OpenEnv server, each over a WebSocket of its own.

The protocol is small, and the `openenv` package needs an older `mcp` than ours, so it is not used.
"""

import asyncio
import json
import shlex
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, Literal

import aiohttp
from pydantic import BaseModel

from hybrid3d.agents.environments import openenv_text
from hybrid3d.agents.environments.base import Environment, EnvironmentFailed, Instance, Row
from hybrid3d.agents.environments.openenv_text import Json
from hybrid3d.agents.environments.server import HOST, Server
from hybrid3d.agents.replies import Reply, failure, warn_once
from hybrid3d.chat.messages import Message
from hybrid3d.config.environments import AGENT, NamedEnvironment, read_options
from hybrid3d.config.keys import ROLLOUT
from hybrid3d.config.schema import Rollout
from hybrid3d.errors import Failure, InputError

RETRY_S = 0.5  # between two tries at a full server, unless one of our own sessions ends sooner
MAX_MESSAGE_BYTES = 2**27


class Options(BaseModel, extra="forbid"):
    url: str | None = None
    command: str | None = None
    prompt: str = ""
    reset: dict[str, Any] = {}
    observation_key: str | None = None
    reward: Literal["sum", "last"] = "sum"


class ServerError(EnvironmentFailed):
    """The server has answered a message with an error."""

    def __init__(self, data: Json) -> None:
        self.code = data.get("code")
        problems = [f"{each['loc']}: {each['msg']}" for each in data.get("errors") or []]
        self.text = "; ".join(problems) or str(data.get("message"))
        super().__init__(f"the OpenEnv server answered {self.code}: {self.text}")


class OpenEnv(Environment):
    """This knows a server's actions, and hands out its sessions."""

    action_schema: Json
    _url: str

    def __init__(self, entry: NamedEnvironment, config: Rollout) -> None:
        super().__init__(entry, config)
        self.options = read_options(entry, Options)
        if bool(self.options.url) == bool(self.options.command):
            raise InputError(f"{entry.kwargs_key} needs either a url or a command")
        if self.options.command and "{port}" not in self.options.command:
            raise InputError(f"{entry.kwargs_key}.command must listen at {HOST}, on port {{port}}")
        self.server: Server | None = None
        self._http: aiohttp.ClientSession | None = None
        self._places = asyncio.Semaphore(config.agent.max_environments)
        self._queue = asyncio.Lock()  # Only the first of those that wait asks a full server.
        self._session_ended = asyncio.Event()
        self._sessions = 0

    async def open(self) -> None:
        key = self.entry.kwargs_key
        if command := self.options.command:
            self.server = Server(shlex.split(command), f"{key}.command")
            await self.server.wait_until_it_listens(self.config.agent.timeout)
        self._url = self.server.url if self.server else str(self.options.url).rstrip("/")
        is_local = HOST in self._url or "//localhost" in self._url
        connector = aiohttp.TCPConnector(limit=0)
        self._http = aiohttp.ClientSession(connector=connector, trust_env=not is_local)
        try:
            async with self._http.get(f"{self._url}/schema", raise_for_status=True) as response:
                self.action_schema = (await response.json())["action"]
            if self.action_schema.get("title") in openenv_text.TOOL_ACTIONS:
                await self._list_tools()
        except (aiohttp.ClientError, TimeoutError, KeyError, EnvironmentFailed) as error:
            raise InputError(f"{key}: no OpenEnv server answers at {self._url}: {error}") from None
        limits = self.config.multi_turn
        if not (self.schemas or limits.max_assistant_turns or limits.max_user_turns):
            warn_once(
                f"an OpenEnv episode goes on until the server ends it, or until its tokens run "
                f"out; {ROLLOUT}.multi_turn.max_assistant_turns can end it sooner"
            )

    async def _list_tools(self) -> None:
        async with self.session() as socket, asyncio.timeout(self.config.agent.timeout):
            listed = await exchange(socket, "step", {"type": "list_tools"})
        tools = listed["observation"]["tools"]
        self.schemas = {tool["name"]: openenv_text.tool_schema(tool) for tool in tools}

    @asynccontextmanager
    async def session(self) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        """Wait until the server has room, and yield the socket of a new session."""
        async with self._places:
            socket = None if self._queue.locked() else await self._try_to_connect()
            if socket is None:
                socket = await self._wait_for_room()
            self._sessions += 1
            try:
                yield socket
            finally:
                await self._end_session(socket)

    async def _wait_for_room(self) -> aiohttp.ClientWebSocketResponse:
        """Queue for a full server. Only the time in which none of its sessions is ours counts."""
        clock = asyncio.get_running_loop().time
        limit_s = self.config.agent.timeout
        async with self._queue:
            deadline = clock() + limit_s
            while clock() < deadline:
                self._session_ended.clear()
                if socket := await self._try_to_connect():
                    return socket
                if self._sessions:
                    deadline = clock() + limit_s + RETRY_S
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._session_ended.wait(), RETRY_S)
        raise EnvironmentFailed(f"others have kept the OpenEnv server full for {AGENT}.timeout")

    async def _try_to_connect(self) -> aiohttp.ClientWebSocketResponse | None:
        """Return the socket of a new session, or None if the server is full."""
        assert self._http, "`open` comes first"
        async with self.reporting("a new session", self.config.agent.timeout, f"{AGENT}.timeout"):
            socket = await self._http.ws_connect(f"{self._url}/ws", max_msg_size=MAX_MESSAGE_BYTES)
            try:  # A session that exists refuses this message, and does nothing else.
                await exchange(socket, "hello", {})
            except ServerError as error:
                if error.code == "UNKNOWN_TYPE":
                    return socket
                await socket.close()
                if error.code != "CAPACITY_REACHED":
                    raise
            except BaseException:
                await socket.close()
                raise
        warn_once(
            "the OpenEnv server is full, so episodes wait for each other; its app's "
            "max_concurrent_envs says how many it holds"
        )
        return None

    async def _end_session(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        """Ask the server to close its environment, and wait until it hangs up after that."""
        seconds = self.config.agent.close_timeout
        try:
            if not socket.closed:
                async with self.reporting("close", seconds, f"{AGENT}.close_timeout"):
                    await socket.send_json({"type": "close"})
                    async for _ in socket:
                        pass
        finally:
            self._sessions -= 1
            self._session_ended.set()
            await socket.close()

    @asynccontextmanager
    async def reporting(self, what: str, timeout_s: float, key: str) -> AsyncIterator[None]:
        """Limit the time of a request, and make an episode's failure of what goes wrong in it."""
        try:
            async with asyncio.timeout(timeout_s):
                yield
        except TimeoutError:
            raise EnvironmentFailed(f"OpenEnv's {what} took over {key}={timeout_s:g} s") from None
        except (aiohttp.ClientError, OSError) as error:
            if self.server:
                self.server.raise_if_dead()
            raise EnvironmentFailed(f"OpenEnv's {what} failed: {error}") from None

    def new_instance(self) -> Instance:
        return OpenEnvInstance(self)

    async def close(self) -> None:
        await super().close()
        if self._http:
            await self._http.close()

    def kill(self) -> None:
        if self.server:
            self.server.kill()


async def exchange(socket: aiohttp.ClientWebSocketResponse, kind: str, data: Json) -> Json:
    """Send a message, and return the data of its answer, or raise a ServerError."""
    with suppress(ConnectionError):  # A full server has answered and hung up already.
        await socket.send_json({"type": kind, "data": data})
    received = await socket.receive()
    if received.type is not aiohttp.WSMsgType.TEXT:
        raise ConnectionError("the server has hung up")
    answer = json.loads(received.data)
    if answer["type"] == "error":
        raise ServerError(answer["data"])
    return answer["data"]


class OpenEnvInstance(Instance):
    """This is one session. The model acts through its tools, or else with each whole turn."""

    _socket: aiohttp.ClientWebSocketResponse

    def __init__(self, environment: OpenEnv) -> None:
        self._environment = environment
        self._options = environment.options
        self._session = AsyncExitStack()
        self._one_at_a_time = asyncio.Lock()
        self._rewards: list[float] = []
        self._is_lost = False  # An answer may still be on its way, so only `close` may follow.

    async def reset(self, row: Row) -> str:
        environment = self._environment
        self._socket = await self._session.enter_async_context(environment.session())
        seed = {"seed": row["seed"]} if row.get("seed") is not None else {}
        arguments = self._options.reset | seed | (row.get("reset") or {})
        timeout_s = environment.config.agent.timeout
        async with environment.reporting("reset", timeout_s, f"{AGENT}.timeout"):
            first = await exchange(self._socket, "reset", arguments)
        parts = [self._options.prompt]
        if not environment.schemas:
            parts.append(openenv_text.instructions(environment.action_schema))
        parts.append(self._text_of(first))
        text = "\n\n".join(filter(None, parts))
        return f"\n\n{text}" if text and row.get("prompt") else text

    async def call(self, name: str, arguments: dict[str, Any]) -> Reply:
        action = {"type": "call_tool", "tool_name": name, "arguments": arguments}
        try:
            result = await self._act(action)
        except _Refused as error:
            return failure(name, error.event, error)
        observation = result["observation"]
        if problem := observation.get("error"):
            return failure(name, "tool_errors", problem["message"])
        return openenv_text.tool_reply(observation.get("result"), result.get("reward") or 0.0)

    async def step(self, text: str) -> Reply | None:
        if self._environment.schemas:
            return None
        action = openenv_text.action_of(text, self._environment.action_schema)
        if action is None:
            return Reply("Error: the answer has no JSON object.", 0.0, ("broken_calls",))
        try:
            result = await self._act(action)
        except _Refused as error:
            return Reply(f"Error: {error}", 0.0, (error.event,))
        return Reply(self._text_of(result), result.get("reward") or 0.0, ("tool_calls",))

    async def _act(self, action: Json) -> Json:
        """Take a step, and note its reward and whether it has ended the episode."""
        environment = self._environment
        limit = environment.config.multi_turn.tool_timeout, f"{ROLLOUT}.multi_turn.tool_timeout"
        async with self._one_at_a_time:
            if self._is_lost:
                raise EnvironmentFailed("its session has been closed")
            if self.is_done:
                raise _Refused("the episode is over", "dropped_calls")
            try:
                async with environment.reporting("step", *limit):
                    result = await exchange(self._socket, "step", action)
            except ServerError as error:
                if error.code not in EVENT_OF_CODE:
                    raise
                raise _Refused(error.text, EVENT_OF_CODE[error.code]) from None
            except BaseException:
                self._is_lost = True
                raise
            if result.get("reward") is not None:
                self._rewards.append(float(result["reward"]))
            self.is_done = bool(result.get("done"))
            return result

    def _text_of(self, result: Json) -> str:
        key = None if self._environment.schemas else self._options.observation_key
        return openenv_text.observation_text(result["observation"], key)

    async def score(self, messages: list[Message]) -> dict[str, Any]:
        counted = self._rewards[-1:] if self._options.reward == "last" else self._rewards
        return {"score": float(sum(counted)), "done": self.is_done}

    async def close(self) -> None:
        self._is_lost = True
        try:
            await self._session.aclose()
        except Failure as error:
            self.close_problem = str(error)


# The errors after which a session goes on, and the metric that counts each.
EVENT_OF_CODE = {"VALIDATION_ERROR": "broken_calls", "EXECUTION_ERROR": "tool_errors"}


class _Refused(Exception):
    """An action has not been taken. The model is told why, and may try another."""

    def __init__(self, text: str, event: str) -> None:
        super().__init__(text)
        self.event = event
