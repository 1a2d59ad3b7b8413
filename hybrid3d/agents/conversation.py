"""Answers an episode's chat completion requests, and records them as sequences to train on."""

import asyncio
import json
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from hybrid3d.agents.episode import Episode, LimitReached
from hybrid3d.agents.loops import AgentLoopOutput
from hybrid3d.agents.replies import warn_once
from hybrid3d.agents.tool_agent import limits_reached
from hybrid3d.chat.messages import REASONING, Call, Message, calls_of, join_parts, standard_messages
from hybrid3d.chat.spelling import with_thought
from hybrid3d.chat.splicing import first_ids, rewrites_prompt
from hybrid3d.config.schema import MultiTurn, StopStrings
from hybrid3d.data.messages import read_messages

SAMPLING = [
    "temperature",
    "top_p",
    "top_k",
    "seed",
    "n",
    "stop",
    "stop_token_ids",
    "max_tokens",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
]


class Request(BaseModel, extra="allow"):
    """The body of a request to /v1/chat/completions. Sampling parameters are among its extras."""

    model: str = ""
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    response_format: dict[Literal["type"], Literal["text"]] | None = None
    parallel_tool_calls: bool | None = None
    max_completion_tokens: int | None = None
    stop: StopStrings | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None


class Completion(NamedTuple):
    message: Message
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int


class _Sequence(NamedTuple):
    """Holds requests of which each extends the one before, with the answers to them."""

    tools: Any
    said: list[Any]  # the `_gist` of each message so far
    prompt: list[int]
    ids: list[int]
    mask: list[int]


class _Sampled(NamedTuple):
    """An answer that becomes a part of the episode once the agent receives it."""

    completion: Completion
    earlier: _Sequence | None  # the one that it extends
    sequence: _Sequence
    text: str
    events: dict[str, int]


def _gist(message: Message) -> Any:
    """Return what a message says, without the fields that clients add or drop when they echo it."""
    calls = [call["function"] for call in calls_of(message)]
    content = (message.get("content") or "").strip()
    return message["role"], content, [(call["name"], call.get("arguments")) for call in calls]


def _standard(messages: list[Message]) -> list[Message]:
    """Return the API's messages in the form that `ChatFormat` takes."""
    standard = standard_messages("the request", list(map(join_parts, messages)))
    return [each | {"role": "system"} if each["role"] == "developer" else each for each in standard]


def _for_the_client(call: Call) -> Call:
    arguments = json.dumps(call["function"]["arguments"])
    return call | {"function": call["function"] | {"arguments": arguments}}


class Conversation:
    """Records all of one episode's requests."""

    def __init__(self, episode: Episode, config: MultiTurn) -> None:
        self._episode, self._config = episode, config
        self._sequences: list[_Sequence] = []  # in the order of their last answers
        self._unanswered: dict[str, asyncio.Task[_Sampled]] = {}
        self.answers = self.replies = 0
        self.last_answer = self.refusal = ""

    async def answer(self, request: Request) -> Completion:
        """Return the model's answer. A request that is retried gets the first try's."""
        key = request.model_dump_json()
        task = self._unanswered.pop(key, None) or asyncio.create_task(self._answer(request))
        try:
            sampled = await asyncio.shield(task)
        except asyncio.CancelledError:  # The client gave up, perhaps during a training step.
            self._unanswered[key] = task
            raise
        self._record(sampled)
        return sampled.completion

    async def _answer(self, request: Request) -> _Sampled:
        episode, chat, tools = self._episode, self._episode.chat, request.tools or None
        if tools and request.tool_choice != "none":
            chat.require_calls()
        messages = _standard(read_messages("the request", dict(request), "messages", False))
        said = [_gist(message) for message in messages]
        options = self._sampling(request)
        if earlier := self._extended_by(messages, said, tools):
            known = len(earlier.said)
            prompt = earlier.prompt
            between = episode.transcript.after_turn(
                prompt + earlier.ids, messages[:known], messages[known:], tools
            )
            ids = earlier.ids + between
            mask = earlier.mask + [0] * len(between)
        else:
            prompt, ids, mask = (
                first_ids(chat, messages, tools, own=episode.prompt.messages),
                [],
                [],
            )
        try:
            turn = await episode.generate(episode.id, prompt + ids, options)
        except LimitReached as error:
            self.refusal = str(error)
            raise
        text, new = chat.text(turn.token_ids), turn.token_ids
        message, events = self._message(prompt + ids, new, request)
        reason = "tool_calls" if "tool_calls" in message else turn.extra_fields["finish_reason"]
        said.append(_gist(*_standard([message])))
        sequence = _Sequence(tools, said, prompt, ids + new, mask + [1] * len(new))
        completion = Completion(message, reason, len(prompt + ids), len(new))
        return _Sampled(completion, earlier, sequence, text, events)

    def _record(self, sampled: _Sampled) -> None:
        earlier, sequence = sampled.earlier, sampled.sequence
        others = [each for each in self._sequences if each is not earlier]
        if earlier and len(others) == len(self._sequences):  # Another answer has its tokens now.
            known = len(earlier.mask)
            sequence = sequence._replace(mask=[0] * known + sequence.mask[known:])
        self.answers, self.replies = self.answers + 1, self.replies + bool(self._sequences)
        self._sequences, self.last_answer = [*others, sequence], sampled.text
        self._episode.events.update(sampled.events)

    def _extended_by(
        self, messages: list[Message], said: list[Any], tools: Any
    ) -> _Sequence | None:
        """Return the sequence that these messages go on from, whose gists are `said`."""
        for each in reversed(self._sequences):
            known = len(each.said)
            roles = {message["role"] for message in messages[known:]}
            same_start = each.tools == tools and said[:known] == each.said
            if not (same_start and roles) or "assistant" in roles:
                continue
            chat = self._episode.chat
            if roles == {"tool"} or not rewrites_prompt(
                chat, messages[:known], messages[known:], tools
            ):
                return each
        return None

    def _sampling(self, request: Request) -> dict[str, Any]:
        """Return the request's sampling parameters, or raise if the episode is at a limit."""
        episode, extra = self._episode, request.model_extra or {}
        room = episode.max_tokens - sum(turn.length for turn in episode.turns)
        if room < 1 or limits_reached(self._config, self.answers, self.replies):
            episode.reached_limit = True
            raise LimitReached("the episode has reached its limit of turns or tokens")
        for name in extra.keys() - SAMPLING:
            if extra[name]:
                warn_once(f"{name!r:.100} in an agent's request has no effect")
        options = {name: extra[name] for name in SAMPLING if extra.get(name) not in (None, {})}
        most = min(room, request.max_completion_tokens or room)
        return options | {"stop": request.stop, "max_new_tokens": most}

    def _message(
        self, context: list[int], turn: list[int], request: Request
    ) -> tuple[Message, dict[str, int]]:
        """Return a sampled turn as the API's message, without a stop string, and its events."""
        episode = self._episode
        may_call = bool(request.tools) and request.tool_choice != "none"
        parsed = episode.transcript.read(context, turn, request.tools)
        calls = parsed.calls if may_call else []
        message: Message = {"role": "assistant", "content": parsed.content}
        if len(calls) < len(parsed.calls) or not (calls or episode.chat.knows_reasoning):
            message["content"] = episode.chat.text(turn)  # The agent reads the turn itself.
        elif parsed.reasoning and episode.chat.knows_reasoning:
            message[REASONING] = parsed.reasoning
        elif parsed.reasoning:
            message["content"] = with_thought(parsed.reasoning, parsed.content)
        for stop in [*episode.stop_strings, *(request.stop or [])]:
            message["content"] = message["content"].partition(stop)[0]
        if not may_call:
            return message, {}
        if request.parallel_tool_calls is False:
            calls = calls[:1]
        if calls:
            message["content"] = message["content"].strip() or None
            message["tool_calls"] = list(map(_for_the_client, calls))
        dropped = len(parsed.calls) - len(calls)
        return message, {
            "tool_calls": len(calls),
            "dropped_calls": dropped,
            "broken_calls": parsed.broken,
        }

    def outputs(self) -> list[AgentLoopOutput]:
        turns = self.answers + self.replies + 1
        return [
            AgentLoopOutput(
                prompt_ids=each.prompt,
                response_ids=each.ids,
                response_mask=each.mask,
                num_turns=turns,
            )
            for each in self._sequences
        ]
