"""The base class of agent loops and their input and output, under verl's names."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, TypeVar

from pydantic import BaseModel

from hybrid3d.agents.image_places import Context
from hybrid3d.agents.pictures import refuse_other_media, with_sources
from hybrid3d.chat.messages import Message, Tools, images_in
from hybrid3d.chat.splicing import AGENT

Loop = TypeVar("Loop", bound=type)

REGISTERED: dict[str, type] = {}


def register(name: str) -> Callable[[Loop], Loop]:
    """Make a subclass of `AgentLoopBase` the loop of the rows whose `agent_name` is `name`."""

    def add(loop: Loop) -> Loop:
        REGISTERED[name] = loop
        return loop

    return add


class TokenOutput(BaseModel):
    """What `server_manager.generate` returns. hybrid3d records the experts itself."""

    token_ids: list[int]
    log_probs: list[float] | None = None
    routed_experts: Any = None
    stop_reason: str | None = "completed"
    num_preempted: int | None = 0
    extra_fields: dict[str, Any] = {}  # has "finish_reason", which is "stop" or "length"


class AgentLoopMetrics(BaseModel):
    generate_sequences: float = 0.0
    tool_calls: float = 0.0
    num_preempted: int = -1


class AgentLoopOutput(BaseModel):
    """One sequence of an episode. Its mask is 1 for the sampled tokens that are to be trained on.

    The log-probs and experts are always those that hybrid3d recorded when it sampled the tokens.
    """

    prompt_ids: list[int]
    response_ids: list[int]
    response_mask: list[int]
    metrics: AgentLoopMetrics = AgentLoopMetrics()
    response_logprobs: list[float] | None = None
    reward_score: float | dict[str, Any] | None = None  # If set, no reward function is called.
    num_turns: int = 0
    extra_fields: dict[str, Any] = {}  # for the reward function's `extra_info`
    routed_experts: Any = None
    multi_modal_data: dict[str, Any] | None = None  # Its "images" are all of the sequence's.


class Keys(dict[str, Any]):
    """A section of the config, whose keys are attributes too, as in verl's OmegaConf."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__({k: Keys(v) if isinstance(v, dict) else v for k, v in values.items()})

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"hybrid3d's config has no key {name!r} in this section") from None


class AgentLoopBase:
    """Runs one episode. A new one is made for each."""

    def __init__(
        self,
        trainer_config: Any,
        server_manager: Any,
        tokenizer: Any,
        processor: Any = None,
        dataset_cls: Any = None,
        data_config: Any = None,
        **_: Any,
    ) -> None:
        self.config, self.server_manager = trainer_config.config, server_manager
        self.rollout_config, self.data_config = (
            self.config.actor_rollout_ref.rollout,
            self.config.data,
        )
        self.tokenizer, self.processor, self.loop = tokenizer, processor, asyncio.get_running_loop()

    async def run(
        self, sampling_params: dict[str, Any], **kwargs: Any
    ) -> AgentLoopOutput | list[AgentLoopOutput]:
        """Run the episode of the row whose columns are `kwargs`."""
        raise NotImplementedError(f"{type(self).__name__} has no run method")

    async def process_multi_modal_info(self, messages: list[Message]) -> dict[str, Any]:
        """Return the messages' pictures under "images", as `generate` and an output take them."""
        reader = self.server_manager.reader
        pictures = images_in(await reader.as_pictures(await self._read(messages)))
        return {"images": pictures} if pictures else {}

    process_vision_info = process_multi_modal_info  # its name in older versions of verl

    def _get_mm_processor_kwargs(self, audio_data: Any = None) -> dict[str, Any]:
        """verl's loops pass this on to `generate`."""
        return dict(self.data_config.mm_processor_kwargs)

    async def _read(self, messages: list[Message], images: Any = None) -> list[Message]:
        """Return messages with handles of their pictures, which may be apart in `images`."""
        messages = with_sources(messages, images) if images else messages
        return await self.server_manager.reader.messages(AGENT, messages, allow_paths=True)

    async def ct_build_initial_tokens(
        self, messages: list[Message], tools: Tools = None, images: Any = None, **media: Any
    ) -> list[int]:
        """Return the ids of the messages, up to where the model's turn begins."""
        refuse_other_media(media, "ct_build_initial_tokens")
        episode = self.server_manager
        context = episode.context_of(await self._read(messages, images), tools)
        episode.places.note(context)
        return context.ids

    async def ct_merge_assistant_token(
        self,
        ids: list[int],
        new_ids: list[int],
        mask: list[int],
        logprobs: list[float] | None = None,
        assistant_logprobs: list[float] | None = None,
    ) -> tuple[Any, list[int], list[float] | None]:
        """Append a sampled turn. Return an object with all `token_ids`, the mask and log-probs."""
        merged = None if assistant_logprobs is None else [*(logprobs or []), *assistant_logprobs]
        return SimpleNamespace(token_ids=[*ids, *new_ids]), [*mask, *[1] * len(new_ids)], merged

    async def ct_merge_context_msg(
        self,
        old_messages: list[Message],
        new_messages: list[Message],
        ids: list[int],
        mask: list[int],
        logprobs: list[float] | None = None,
        tools: Tools = None,
    ) -> tuple[Any, list[int], list[float] | None]:
        """Append the messages that `new_messages` has after `old_messages`, with a mask of 0."""
        if new_messages[: len(old_messages)] != old_messages:
            raise ValueError("new_messages must begin with old_messages")
        added = new_messages[len(old_messages) :]
        episode = self.server_manager
        history = await self._read(old_messages)
        more, images = episode.transcript.after_turn(ids, history, await self._read(added), tools)
        with suppress(ValueError):  # Then `generate` needs its `image_data`, and says so.
            episode.places.note(Context([*ids, *more], episode.places.find(ids) + images))
        merged = None if logprobs is None else [*logprobs, *[0.0] * len(more)]
        return SimpleNamespace(token_ids=[*ids, *more]), [*mask, *[0] * len(more)], merged
