"""Plays the episodes of a verifiers taskset, in a server that runs in the user's other Python."""

import asyncio
import json
import os
import secrets
import shutil
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any
from uuid import uuid4

import aiohttp
from pydantic import BaseModel

from hybrid3d.agents.environments.base import Environment, EnvironmentFailed, Instance, Row
from hybrid3d.agents.environments.server import Server
from hybrid3d.config.environments import AGENT, NamedEnvironment, read_options
from hybrid3d.config.schema import Rollout
from hybrid3d.errors import Failure, InputError, RunError

HOST_PACKAGE = Path(__file__).with_name("verifiers_host")
TOKEN_VARIABLE = "HYBRID3D_HOST_API_KEY"  # verifiers keeps such names from its subprocesses.


class Options(BaseModel, extra="forbid"):
    python: str
    env: dict[str, Any]
    allow_host_code: bool = False


class Verifiers(Environment):
    """This starts the server in `verifiers_host/`, and asks it for tasks and for episodes."""

    needs_endpoint = True

    def __init__(self, entry: NamedEnvironment, config: Rollout) -> None:
        super().__init__(entry, config)
        self._options = read_options(entry, Options)
        self.places = asyncio.Semaphore(config.agent.max_environments)
        self._server: Server | None = None
        self._http: aiohttp.ClientSession | None = None

    async def open(self) -> None:
        key = self.entry.kwargs_key
        token = secrets.token_urlsafe()
        variables = {TOKEN_VARIABLE: token, "PATH": _path_with_uv(self.entry.type_key)}
        # -E keeps our PYTHONPATH, whose packages are of other versions, from that Python.
        command = [self._options.python, "-E", str(HOST_PACKAGE), "{port}"]
        self._server = Server(command, f"{key}.python", variables)
        await self._server.wait_until_it_listens(self.config.agent.timeout)
        self._http = aiohttp.ClientSession(
            self._server.url,
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {token}"},
            timeout=aiohttp.ClientTimeout(),  # An episode may wait through training steps.
        )
        settings = self._options.model_dump() | {"key": key}
        try:
            await self.ask("open", settings)
        except Failure as error:
            raise InputError(str(error)) from None

    async def rows(self, held_out: bool) -> list[Row]:
        agent = self.config.agent
        request = {"held_out": held_out, "train": agent.train_tasks, "val": agent.val_tasks}
        try:
            tasks = await self.ask("tasks", request)
        except Failure as error:
            raise InputError(f"{self.entry.kwargs_key}.env.taskset: {error}") from None
        columns = {"data_source": self.name, "agent_name": self.name}
        return [columns | {"extra_info": {"task": task}} for task in tasks]

    async def ask(self, route: str, request: dict[str, Any]) -> Any:
        """Return the server's answer, or raise the error that it reports."""
        assert self._http and self._server, "`open` comes first"
        try:
            async with self._http.post(f"/{route}", json=request) as response:
                answer = json.loads(await response.read())
        except (aiohttp.ClientError, ValueError) as error:
            self._server.raise_if_dead()
            raise EnvironmentFailed(f"verifiers' process gave no answer: {error!r}") from None
        if "error" in answer:
            raise (RunError if answer["is_fatal"] else EnvironmentFailed)(answer["error"])
        return answer["result"]

    def new_instance(self) -> Instance:
        return VerifiersInstance(self)

    async def close(self) -> None:
        await super().close()
        if not self._http:
            return
        async with self._http:
            stopping = asyncio.wait_for(self.ask("close", {}), self.config.agent.close_timeout)
            await asyncio.gather(stopping, return_exceptions=True)

    def kill(self) -> None:
        if self._server:
            self._server.kill()


def _path_with_uv(key: str) -> str:
    """Return a PATH that has uv. Without it, verifiers would download and run uv's installer."""
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    if not shutil.which("uv", path=path):
        raise InputError(f"{key}: verifiers' harnesses need uv; pip install 'hybrid3d[verifiers]'")
    return path


class VerifiersInstance(Instance):
    """This is one episode of verifiers, which runs the agent and scores it."""

    def __init__(self, environment: Verifiers) -> None:
        self._environment = environment
        self._place = AsyncExitStack()
        self._id: str | None = None  # while the server may be playing it

    async def reset(self, row: Row) -> None:
        await self._place.enter_async_context(self._environment.places)

    async def play(self, row: Row, base_url: str, api_key: str) -> dict[str, Any]:
        task = (row.get("extra_info") or {}).get("task")
        if task is None:
            raise RunError("a row of verifiers needs its task's data in extra_info.task")
        self._id = uuid4().hex
        request = {"id": self._id, "task": task, "base_url": base_url, "api_key": api_key}
        score = await self._environment.ask("play", request)
        self._id = None
        return score

    async def close(self) -> None:
        """Cancel the episode if it is under way, and wait until its runtime has been stopped."""
        seconds = self._environment.config.agent.close_timeout
        async with self._place:
            if self._id is None:
                return
            try:
                await asyncio.wait_for(self._environment.ask("cancel", {"id": self._id}), seconds)
            except TimeoutError:
                self.close_problem = f"verifiers took over {AGENT}.close_timeout to end an episode"
            except Failure as error:
                self.close_problem = str(error)
