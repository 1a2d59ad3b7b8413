"""Writes standard messages in the form that one chat template expects."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from hybrid3d.chat.messages import (
    REASONING,
    Call,
    Message,
    ParsedArguments,
    Tools,
    calls_of,
    has_parts,
    images_in,
    join_parts,
    joined,
    parts_of,
    text_part,
    texts,
    without_empty_parts,
)
from hybrid3d.chat.reading import THINK

INLINE = "content"  # as the field of the reasoning, which then stands between think tags
IdStyle = Literal["any", "nine characters", "name and number"]


def with_thought(reasoning: str, content: str) -> str:
    return f"{THINK.opening}\n{reasoning}\n{THINK.closing}\n\n{content}"


@dataclass(frozen=True)
class Spelling:
    """The form in which a template takes each part of a conversation."""

    needs_parts: bool = False  # It shows no content that is a string.
    roles_with_parts: frozenset[str] = frozenset()  # The others' text parts are joined.
    reasoning_field: str | None = None
    arguments_as_text: bool = False
    no_content: str | None = ""  # beside calls
    ids: IdStyle = "any"
    reply_role: str = "tool"
    developer_role: str = "developer"
    system_in_last_user: bool = False
    needs_wrapped_tools: bool = False  # as {"type": "function", "function": ...}
    needs_descriptions: bool = False  # of tools, which OpenAI's API does not

    def link(self, messages: list[Message]) -> list[Message]:
        """Give each call an id that the template accepts, and each reply its call's id and name.

        Replies are put in the order of their calls, since most templates show no ids.
        """
        linked: list[Message] = []
        unanswered: list[tuple[Any, Call]] = []  # each call's id as it was given, and the call
        count = 0
        for message in map(without_empty_parts, messages):
            if message["role"] == "tool":
                linked.append(self._reply(message, unanswered))
                continue
            if not (
                linked and calls_of(linked[-1])
            ):  # Some data sets have a message for each call.
                unanswered = []
            given = calls_of(message)
            calls = [self._with_id(call, count + index) for index, call in enumerate(given)]
            count += len(calls)
            unanswered += [(old.get("id"), new) for old, new in zip(given, calls, strict=True)]
            message = self._with_thought_apart(message)
            linked.append(message | {"tool_calls": calls} if calls else message)
        return _in_order_of_calls(linked) if count > 1 else linked

    def _with_thought_apart(self, message: Message) -> Message:
        """Take a thought out of the content, if the template has its own way of writing one."""
        content = message.get("content")
        if self.reasoning_field in (None, INLINE) or message["role"] != "assistant":
            return message
        if not (isinstance(content, str) and content.lstrip().startswith(THINK.opening)):
            return message
        thought, closed, answer = (
            content.lstrip().removeprefix(THINK.opening).partition(THINK.closing)
        )
        if not closed or message.get(REASONING, thought).strip() != thought.strip():
            return message
        parts = {REASONING: thought.strip("\n"), "content": answer.lstrip("\n")}
        return without_empty_parts(message | parts)

    def _with_id(self, call: Call, number: int) -> Call:
        function = call["function"]
        given = call.get("id")
        stand_in = f"{number} {function}"  # so that a model does not learn one id for all calls
        fitted = self._fitted(given, function["name"], number, stand_in)
        return call | {"id": fitted, "type": "function"}

    def _fitted(self, given: Any, name: str, number: int, stand_in: str) -> str:
        given = "" if given is None else str(given)
        if self.ids == "name and number":
            fits = re.fullmatch(rf"functions\.{re.escape(name)}:\d+", given)
            return given if fits else f"functions.{name}:{number}"
        if self.ids == "nine characters" and not re.fullmatch(r"[A-Za-z0-9]{9}", given):
            return hashlib.sha256((given or stand_in).encode(errors="replace")).hexdigest()[:9]
        return given or f"call_{number}"

    def _reply(self, reply: Message, unanswered: list[tuple[Any, Call]]) -> Message:
        """Return a reply with the id and the name of the call that it takes out of `unanswered`."""
        given, name = reply.get("tool_call_id"), reply.get("name")
        if not unanswered:
            return reply | {"tool_call_id": self._fitted(given, name or "tool", 0, "")}

        def likeness(index: int) -> tuple[bool, bool]:
            call_id, call = unanswered[index]
            return given is not None and str(call_id) == str(given), call["function"][
                "name"
            ] == name

        _, call = unanswered.pop(max(range(len(unanswered)), key=likeness))
        return {"name": call["function"]["name"]} | reply | {"tool_call_id": call["id"]}

    def write(self, messages: list[Message]) -> list[Message]:
        """Return linked messages as the template takes them."""
        written = [self._message(message) for message in messages]
        if self.system_in_last_user:
            written = _with_system_in_last_user(written)
        if self.reply_role != "tool":
            written = _with_replies_as(self.reply_role, written)
        if self.needs_parts:
            written = [_with_parts(message) for message in written]
        return written

    def write_tools(self, tools: Tools) -> Tools:
        return tools and [self._tool(tool) for tool in tools]

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        if self.needs_wrapped_tools and "function" not in tool:
            function = {name: value for name, value in tool.items() if name != "type"}
            tool = {"type": "function", "function": function}
        if self.needs_descriptions and "function" in tool:
            tool = tool | {"function": {"description": ""} | tool["function"]}
        return tool

    def _message(self, message: Message) -> Message:
        if not (self.needs_parts or message["role"] in self.roles_with_parts):
            message = join_parts(message)
        if message["role"] == "developer":
            return message | {"role": self.developer_role}
        if message["role"] != "assistant":
            return message
        message = self._with_reasoning(message)
        calls = calls_of(message)
        if not message.get("content"):
            message = message | {"content": self.no_content if calls else ""}
        return message | {"tool_calls": list(map(self._call, calls))} if calls else message

    def _with_reasoning(self, message: Message) -> Message:
        reasoning = message.get(REASONING)
        if not reasoning or self.reasoning_field in (None, REASONING):
            return message
        others = {name: value for name, value in message.items() if name != REASONING}
        if self.reasoning_field == INLINE and images_in([message]):
            thought = text_part(with_thought(reasoning, ""))
            return others | {"content": [thought, *message["content"]]}
        if self.reasoning_field == INLINE:
            return others | {"content": with_thought(reasoning, "\n".join(texts(message)))}
        return others | {str(self.reasoning_field): reasoning}

    def _call(self, call: Call) -> Call:
        arguments = call["function"].get("arguments", {})
        if self.arguments_as_text and isinstance(arguments, ParsedArguments):
            arguments = arguments.text
        elif self.arguments_as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": arguments}}


def _in_order_of_calls(messages: list[Message]) -> list[Message]:
    keys = []
    turn = 0
    places: dict[str, int] = {}  # of the calls since the last reply
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            keys.append((turn, places.get(message["tool_call_id"], len(places)), index))
            continue
        if not (index and calls_of(messages[index - 1])):
            places = {}
        for call in calls_of(message):
            places.setdefault(call["id"], len(places))
        turn = index
        keys.append((turn, -1, index))
    return [messages[index] for *_, index in sorted(keys)]


def _with_system_in_last_user(messages: list[Message]) -> list[Message]:
    """Put the system message where Mistral's templates do, but keep it there after an answer."""
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not users or messages[0]["role"] != "system":
        return messages
    last = users[-1]
    if images_in(messages[:1]):
        raise ValueError("it moves the system message, which therefore cannot have an image")
    system = text_part("\n".join(texts(messages[0])) + "\n")
    content = joined([system, *(parts_of(messages[last]) or [text_part("")])], "\n")
    return [*messages[1:last], messages[last] | {"content": content}, *messages[last + 1 :]]


def _with_replies_as(role: str, messages: list[Message]) -> list[Message]:
    """Give the tools' replies another role. As a user's, they are one message with Hermes' tags."""
    written: list[Message] = []
    follows_a_reply = False
    for message in messages:
        is_reply = message["role"] == "tool"
        if is_reply and role == "user":
            earlier = parts_of(written.pop()) if follows_a_reply else []
            parts = [
                text_part("<tool_response>"),
                *parts_of(message),
                text_part("</tool_response>"),
            ]
            before = [text_part("\n")] if earlier else []
            reply = parts_of({"content": joined(parts, "\n")})
            message = {"role": role, "content": joined([*earlier, *before, *reply], "")}
        elif is_reply:
            message = message | {"role": role}
        written.append(message)
        follows_a_reply = is_reply
    return written


def _with_parts(message: Message) -> Message:
    if has_parts(message):
        return message
    if calls_of(message):
        return message | {"content": parts_of(message)}
    return message | {"content": parts_of(message) or [text_part("")]}  # SmolVLM's needs a part.
