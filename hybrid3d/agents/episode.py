"""One episode's access to vLLM and to the tools, with a record of each turn that it samples."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any
from uuid import uuid4

import numpy as np
from pydantic import BaseModel, Field

from hybrid3d.agents.assembly import begins_with
from hybrid3d.agents.image_places import Context, ImagePlaces
from hybrid3d.agents.image_reader import ImageReader
from hybrid3d.agents.loops import TokenOutput
from hybrid3d.agents.parsers import FunctionCall
from hybrid3d.agents.replies import Reply, warn_once
from hybrid3d.agents.toolbox import Toolbox
from hybrid3d.agents.tools import AgentData
from hybrid3d.agents.transcript import Transcript
from hybrid3d.batch.trajectory import Trajectory
from hybrid3d.batch.turn import Turn
from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.messages import Message, Tools
from hybrid3d.chat.splicing import AGENT, first_ids
from hybrid3d.config import Config
from hybrid3d.config.schema import StopStrings
from hybrid3d.data.prompts import selected_tools
from hybrid3d.vision.image import Images

# Sampling parameters that are accepted only at the value that does nothing.
NEUTRAL = {
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "min_p": 0,
    "n": 1,
}
# Those that ask only for what is returned anyway.
IMPLIED = "logprobs", "skip_special_tokens", "include_stop_str_in_output"


class LimitReached(ValueError):
    """The episode has no room for another turn."""


class _TurnParams(BaseModel, extra="forbid"):
    temperature: float | None = None
    seed: int | None = None
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    max_tokens: int | None = Field(None, ge=1)
    max_new_tokens: int | None = Field(None, ge=1)
    stop: StopStrings = []
    stop_token_ids: list[int] = []


class Episode:
    """The `server_manager` of an agent loop. `slot` is the episode's place in its group."""

    def __init__(
        self,
        slot: Trajectory,
        config: Config,
        chat: ChatFormat,
        toolbox: Toolbox,
        vocab_size: int,
        sample: Callable[[Turn], Awaitable[None]],
    ) -> None:
        self.id = uuid4().hex
        self.chat = chat
        self.transcript = Transcript(chat)
        self.prompt = slot.prompt
        self._sampling = slot.sampling
        self._config, self._toolbox, self._vocab_size = config.rollout, toolbox, vocab_size
        self._sample, self.max_tokens = sample, slot.sampling.max_tokens
        self.turns: list[Turn] = []
        self.reader = ImageReader(chat.processor)
        self.places = ImagePlaces(chat.processor, self.prompt, self.turns)
        self._processor_options = config.data.mm_processor_kwargs
        self.events: Counter[str] = Counter()
        self.generating_s, self.reached_limit = 0.0, False
        self.deadline = asyncio.timeout(None)  # The runner enters it.
        self._waits = 0

    @property
    def sampling_params(self) -> dict[str, Any]:
        """The parameters that a loop's `run` is given, as in verl."""
        own = self._sampling._asdict()
        chosen = {name: own[name] for name in ("temperature", "top_p", "top_k")}
        return chosen | {"repetition_penalty": 1.0, "logprobs": True}

    def offered_tools(self) -> dict[str, dict[str, Any]]:
        return selected_tools(self.prompt, self._toolbox.schemas)

    def prompt_with(self, schemas: list[dict[str, Any]]) -> Context:
        """Return the row's messages as ids, with these tools described in them."""
        if self.prompt.agent == "tool_agent":  # They were checked and truncated with the data.
            return Context(self.prompt.ids.tolist(), self.prompt.images)
        return self.context_of(self.prompt.messages, schemas)

    def context_of(self, messages: list[Message], tools: Tools) -> Context:
        """Render a whole conversation, up to where the model's next turn begins."""
        ids = first_ids(self.chat, messages, tools, own=self.prompt.messages)
        return Context(ids, self.chat.place_images(AGENT, ids, messages))

    async def generate(
        self,
        request_id: Any,
        prompt_ids: Sequence[int],
        sampling_params: Mapping[str, Any],
        image_data: Any = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **media: Any,
    ) -> TokenOutput:
        """Sample a turn as verl's `generate` does."""
        if given := [name for name, value in media.items() if value]:
            raise ValueError(f"hybrid3d does not support generate's {given[0]}")
        if mm_processor_kwargs and mm_processor_kwargs != self._processor_options:
            raise ValueError("generate's mm_processor_kwargs must be data.mm_processor_kwargs")
        images = await self.reader.images("generate's image_data", image_data, allow_paths=True)
        context = Context(list(prompt_ids), self.places.find(prompt_ids, images))
        turn = await self.sample(context, sampling_params)
        return TokenOutput(
            token_ids=turn.tokens.ids.tolist(),
            log_probs=turn.tokens.log_probs.tolist(),
            extra_fields={"finish_reason": turn.finish_reason},
        )

    async def sample(self, context: Context, sampling_params: Mapping[str, Any]) -> Turn:
        """Sample a turn after a context. It may wait across training steps."""
        ids = np.array(context.ids, np.int64)
        if ids.ndim != 1 or not len(ids) or not 0 <= ids.min() <= ids.max() < self._vocab_size:
            raise ValueError("prompt_ids is empty, or has ids that the model lacks")
        ids = ids.astype(np.int32)
        images = context.images
        turn = Turn(ids, self._turn_sampling(ids, images, sampling_params), images=images)
        self.turns.append(turn)
        start = time.perf_counter()
        async with self.waiting():
            await self._sample(turn)
        self.generating_s += time.perf_counter() - start
        if turn.finish_reason == "length" and turn.length == self._room(ids, images):
            self.reached_limit = True
        return turn

    def _room(self, context: np.ndarray, images: Images) -> int:
        """Count the tokens that may follow a context.

        The response limit counts from the prompt of the first turn that this context extends.
        """
        extended = (x for x in self.turns if begins_with(context, images, x.prompt_ids, x.images))
        first = next((turn.prompt_ids for turn in extended), context)
        end = min(len(first) + self.max_tokens, self._config.max_model_len)
        return end - len(context)

    def _turn_sampling(self, context: np.ndarray, images: Images, given: Mapping[str, Any]) -> Any:
        given = {
            k: v for k, v in given.items() if v not in (None, NEUTRAL.get(k)) and k not in IMPLIED
        }
        if unknown := sorted(given.keys() - _TurnParams.model_fields.keys()):
            raise ValueError(f"hybrid3d does not support the sampling parameter {unknown[0]}")
        own, asked = self._sampling, _TurnParams.model_validate(given)
        if not all(0 <= token < self._vocab_size for token in asked.stop_token_ids):
            raise ValueError("stop_token_ids has ids that the model lacks")
        if asked.temperature not in (None, own.temperature) or asked.seed is not None:
            warn_once("an agent's own temperature and seed have no effect; the run's are used")
        if (room := self._room(context, images)) < 1:
            self.reached_limit = True
            raise LimitReached(
                f"no token may follow these {len(context)}: the response is limited to "
                f"{self.max_tokens}, and the whole to max_model_len={self._config.max_model_len}"
            )
        return own._replace(
            max_tokens=min(room, asked.max_tokens or room, asked.max_new_tokens or room),
            seed=int(np.random.default_rng([own.seed, 1, len(self.turns)]).integers(2**63)),
            top_p=asked.top_p or own.top_p,
            top_k=asked.top_k or own.top_k,
            stop=(*own.stop, *asked.stop),
            stop_token_ids=(*own.stop_token_ids, *asked.stop_token_ids),
        )

    async def call_tool(self, call: FunctionCall, offered: Any, data: AgentData) -> Reply:
        async with self.waiting():
            reply = await self._toolbox.call(call, offered, data)
        self.events.update(["tool_calls", *reply.events])
        return reply

    def restart_the_clock(self) -> None:
        """Give the loop's own code `agent.timeout` seconds from now, unless it waits for us."""
        when = asyncio.get_running_loop().time() + self._config.agent.timeout
        try:
            self.deadline.reschedule(None if self._waits else when)
        except RuntimeError:  # The episode has ended, and this turn was left behind.
            return

    @asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        self._waits += 1
        self.restart_the_clock()
        try:
            yield
        finally:
            self._waits -= 1
            self.restart_the_clock()
