"""The base class of agent loops and their input and output, under verl's names."""

import asyncio
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

from pydantic import BaseModel

from hybrid3d.chat.messages import Message, Tools
from hybrid3d.chat.splicing import first_ids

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
    multi_modal_data: dict[str, Any] | None = None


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

    async def ct_build_initial_tokens(
        self, messages: list[Message], tools: Tools = None, **_: Any
    ) -> list[int]:
        """Return the ids of the messages, up to where the model's turn begins."""
        episode = self.server_manager
        return first_ids(episode.chat, list(messages), tools, own=episode.prompt.messages)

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
        more = self.server_manager.transcript.after_turn(ids, old_messages, added, tools)
        merged = None if logprobs is None else [*logprobs, *[0.0] * len(more)]
        return SimpleNamespace(token_ids=[*ids, *more]), [*mask, *[0] * len(more)], merged
