"""A user's class as an environment: each episode has an object, in a process of its own."""

import asyncio
import os
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

from hybrid3d.agents.environments.base import Environment, EnvironmentFailed, Instance, Opening, Row
from hybrid3d.agents.environments.object_service import (
    CLOSE,
    CREATE,
    GET_REWARD,
    PROCESS_ID,
    RESET,
    Description,
    MethodCall,
    ObjectService,
)
from hybrid3d.agents.replies import Reply
from hybrid3d.chat.messages import Message
from hybrid3d.config.environments import AGENT, NamedEnvironment
from hybrid3d.config.keys import ROLLOUT
from hybrid3d.config.schema import Rollout
from hybrid3d.errors import InputError, RunError
from hybrid3d.workers.calls import Call, CallFailed, WorkerDied
from hybrid3d.workers.messages import INTERRUPT
from hybrid3d.workers.pool import PinnedWorker, WorkerPool
from hybrid3d.workers.starters import ForkingStarter

NO_LIMIT_S = 1e8  # The pool would kill a slow call, where an instance interrupts it and closes.


class ObjectEnvironment(Environment):
    """This imports the class once, and forks a process for each episode."""

    description: Description

    def __init__(self, entry: NamedEnvironment, config: Rollout) -> None:
        super().__init__(entry, config)
        starter = ForkingStarter(
            partial(ObjectService, entry.type, entry.kwargs, entry.type_key, entry.kwargs_key),
            loading=f"{entry.type_key}: importing the environment",
            limit_key=f"{AGENT}.max_environments",
            grace_s=config.agent.close_timeout,
        )
        self.pool = WorkerPool(starter, min_workers=0, max_workers=config.agent.max_environments)

    async def open(self) -> None:
        self.description = await self.pool.start()
        self.schemas = {each["function"]["name"]: each for each in self.description.schemas}
        self.gives_scores = self.description.has_reward

    async def rows(self, held_out: bool) -> list[Row]:
        rows = await super().rows(held_out)
        if missing := [name for name in self.description.needed_columns if name not in rows[0]]:
            raise InputError(
                f"{self.entry.type}'s reset needs the column {missing[0]!r}, and without a data "
                "file a row has only a seed; set data.train_files"
            )
        return rows

    def new_instance(self) -> Instance:
        return ObjectInstance(self)

    def kill(self) -> None:
        self.pool.close()


class ObjectInstance(Instance):
    """This is the rank's side of one object. Its process ends with it, and so do its children."""

    def __init__(self, environment: ObjectEnvironment) -> None:
        self._environment = environment
        self._agent = environment.config.agent
        self._reservation = AsyncExitStack()
        self._worker: PinnedWorker | None = None
        self._pid: int | None = None
        self._one_at_a_time = asyncio.Lock()
        self._is_lost = False  # A method has failed or been abandoned, so only `close` may follow.

    async def reset(self, row: Row) -> Opening:
        self._worker = await self._reservation.enter_async_context(self._environment.pool.pinned())
        limit = self._agent.timeout, f"{AGENT}.timeout"
        self._pid = await self._invoke(MethodCall(PROCESS_ID, {}), *limit)
        await self._invoke(MethodCall(CREATE, {}), *limit)
        return await self._invoke(MethodCall(RESET, row), *limit)

    async def call(self, name: str, arguments: dict[str, Any]) -> Reply:
        seconds = self._environment.config.multi_turn.tool_timeout
        key = f"{ROLLOUT}.multi_turn.tool_timeout"
        return await self._invoke(MethodCall(name, arguments), seconds, key)

    async def score(self, messages: list[Message]) -> dict[str, Any] | None:
        if not self._environment.gives_scores:
            return None
        call = MethodCall(GET_REWARD, {"messages": messages})
        return await self._invoke(call, self._agent.timeout, f"{AGENT}.timeout")

    async def close(self) -> None:
        self._is_lost = True
        async with self._reservation:
            if self._worker:
                self._worker.retire()
                await self._close_the_object(self._worker)

    async def _close_the_object(self, worker: PinnedWorker) -> None:
        if self._pid is None or not worker.is_alive:
            return
        if worker.is_busy:
            with suppress(ProcessLookupError):
                os.kill(self._pid, INTERRUPT)
        seconds = self._agent.close_timeout
        try:
            await self._run(MethodCall(CLOSE, {}), seconds, f"{AGENT}.close_timeout")
        except (EnvironmentFailed, RunError) as error:
            self.close_problem = str(error)

    async def _invoke(self, call: MethodCall, timeout_s: float, key: str) -> Any:
        """Call a method, after those that were asked for earlier."""
        async with self._one_at_a_time:
            if self._is_lost:
                raise EnvironmentFailed("its environment has been closed")
            try:
                return await self._run(call, timeout_s, key)
            except BaseException:
                self._is_lost = True
                raise

    async def _run(self, call: MethodCall, timeout_s: float, key: str) -> Any:
        assert self._worker, "`reset` comes first"
        method = f"the environment's {call.name}"
        try:
            async with asyncio.timeout(timeout_s):
                return await self._worker.run(Call(call, NO_LIMIT_S))
        except TimeoutError:
            raise EnvironmentFailed(f"{method} took over {key}={timeout_s:g} s") from None
        except WorkerDied:
            raise EnvironmentFailed(f"the process died in {method}") from None
        except CallFailed as error:
            raise EnvironmentFailed(f"{method} failed: {error}") from None
