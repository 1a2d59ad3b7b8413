"""Serves one verifiers environment to a rank, on the loopback port that is its argument.

verifiers keeps a client for each key that it has seen, and each of our episodes has a new key. So
it gets one client, which calls this server, and that passes each request on with its episode's key.
"""

import asyncio
import itertools
import os
import random
import secrets
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

try:
    import local_config  # This must come before verifiers.
except ModuleNotFoundError as error:
    sys.exit(f"{sys.executable}: {error}; install verifiers 0.4 there")

import aiohttp
from aiohttp import web
from local_config import Refused
from verifiers.v1.clients import ModelContext
from verifiers.v1.clients.client import SESSION_ID_HEADER
from verifiers.v1.configs.client import EvalClientConfig

HOST = "127.0.0.1"
TOKEN_VARIABLE = "HYBRID3D_HOST_API_KEY"
HELD_OUT_SHARE = 0.2  # the most, of a finite taskset

Json = dict[str, Any]


@dataclass
class Episode:
    base_url: str
    api_key: str
    traces: list[str] = field(default_factory=list)  # the ids of its agents' runs
    callers: set[str] = field(default_factory=set)  # those that have called the model


class Host:
    """Each public coroutine answers the route of its name."""

    _environment: Any
    _http: aiohttp.ClientSession

    def __init__(self, port: int) -> None:
        url = f"http://{HOST}:{port}/v1"
        client = EvalClientConfig(base_url=url, api_key_var=TOKEN_VARIABLE)
        self._context = ModelContext(model="policy", client=client)
        self._resources = AsyncExitStack()
        self._playing: dict[str, asyncio.Task[Any]] = {}
        self._episode_of_trace: dict[str, Episode] = {}
        self._tasks: list[Json] | None = None

    async def open(self, request: Json) -> None:
        key = request["key"]
        try:
            self._environment = local_config.load(request["env"], request["allow_host_code"], key)
        except (ValueError, TypeError, ImportError) as error:
            raise Refused(f"{key}.env: {error}") from None
        connector = aiohttp.TCPConnector(limit=0)
        self._http = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        await self._resources.enter_async_context(self._http)
        await self._resources.enter_async_context(self._environment.serving())

    async def tasks(self, request: Json) -> list[Json]:
        """Return the data of the training tasks, or of those that are held out from them."""
        taskset = self._environment.taskset
        if self._tasks is None:
            most = None if taskset.bounded else request["train"] + request["val"]
            tasks = itertools.islice(taskset, most)
            self._tasks = [task.data.model_dump(mode="json") for task in tasks]
        count = len(self._tasks)
        if taskset.bounded:
            size = min(request["val"], int(count * HELD_OUT_SHARE))
            held_out = set(random.Random(0).sample(range(count), size))
        else:
            held_out = set(range(request["val"]))
        if request["held_out"] and not held_out:
            raise Refused(f"its {count} tasks are too few to hold any out; set data.val_files=[]")
        wanted = request["held_out"]
        return [task for index, task in enumerate(self._tasks) if (index in held_out) == wanted]

    async def play(self, request: Json) -> Json:
        """Play an episode, and return its score, with each of its rewards and metrics."""
        episode = Episode(request["base_url"], request["api_key"])
        playing = asyncio.create_task(self._run(request["task"], episode))
        self._playing[request["id"]] = playing
        try:
            result = await playing
        finally:
            del self._playing[request["id"]]
            for trace_id in episode.traces:
                del self._episode_of_trace[trace_id]
        if len(episode.callers) > 1:
            raise Refused(
                "this verifiers environment runs the model more than once in an episode, as "
                "retries and best-of-n do, and hybrid3d would give all those runs one reward"
            )
        own = [trace for trace in result.traces if trace.id in episode.callers]
        if not (result.ok and own):
            errors = [*result.errors, *(each for trace in result.traces for each in trace.errors)]
            causes = "; ".join(f"{each.type}: {each.message}" for each in errors)
            raise RuntimeError(causes or "its agent never called the model")
        (trace,) = own
        rewards = {name: each.score for name, each in trace.rewards.items() if each is not None}
        if not rewards:
            raise RuntimeError("its environment recorded no reward")
        return trace.metrics | rewards | {"score": trace.reward}

    async def _run(self, data: Json, episode: Episode) -> Any:
        def note(trace: Any) -> None:
            episode.traces.append(trace.id)
            self._episode_of_trace[trace.id] = episode

        environment = self._environment
        task_class = environment.taskset.task_type()
        task = task_class(task_class.data_type()(**data), environment.config.taskset.task)
        (slot,) = environment.slots(task)
        return await environment.run_slot(slot, self._context, on_trace=note)

    async def cancel(self, request: Json) -> None:
        if playing := self._playing.get(request["id"]):
            playing.cancel()
            await asyncio.wait([playing])

    async def close(self, _: Json) -> None:
        await self._resources.aclose()

    async def forward(self, request: web.Request) -> web.Response:
        """Pass a request for the model on to the rank, with the key of the episode that made it."""
        trace_id = request.headers.get(SESSION_ID_HEADER, "")
        episode = self._episode_of_trace.get(trace_id)
        if episode is None:
            raise web.HTTPNotFound(text="the request belongs to no episode")
        episode.callers.add(trace_id)
        url = episode.base_url.removesuffix("/v1") + request.path
        headers = {"Authorization": f"Bearer {episode.api_key}", "Content-Type": "application/json"}
        body = await request.read()
        async with self._http.request(request.method, url, data=body, headers=headers) as answer:
            return web.Response(
                body=await answer.read(), status=answer.status, content_type=answer.content_type
            )


def answering(method: Callable[[Json], Awaitable[Any]]) -> Any:
    """Make a route of a method, whose errors go back to the rank."""

    async def handle(request: web.Request) -> web.Response:
        try:
            return web.json_response({"result": await method(await request.json())})
        except Refused as error:
            return web.json_response({"error": str(error), "is_fatal": True})
        except Exception as error:
            cause = f"verifiers: {type(error).__name__}: {error}"
            return web.json_response({"error": cause, "is_fatal": False})

    return handle


@web.middleware
async def require_the_token(request: web.Request, handler: Any) -> web.StreamResponse:
    given = request.headers.get("X-Api-Key") or request.headers.get("Authorization", "")
    token = os.environ[TOKEN_VARIABLE]
    if not secrets.compare_digest(given.removeprefix("Bearer ").encode(), token.encode()):
        raise web.HTTPUnauthorized
    return await handler(request)


def main(port: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm's goes to all; the step must finish.
    sys.path.append(os.getcwd())  # A taskset may be a module there, but hides no library.
    host = Host(port)
    app = web.Application(middlewares=[require_the_token], client_max_size=2**30)
    for method in host.open, host.tasks, host.play, host.cancel, host.close:
        app.router.add_post(f"/{method.__name__}", answering(method))
    app.router.add_route("*", "/v1/{path:.*}", host.forward)
    web.run_app(app, host=HOST, port=port, backlog=4096, handle_signals=False, print=None)


if __name__ == "__main__":
    main(int(sys.argv[1]))
