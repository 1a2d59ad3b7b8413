"""Checks that the text which SFT trains on says all that its message says."""

import re
from collections.abc import Iterator
from typing import Any, NoReturn

from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.messages import REASONING, Call, Message, Tools, calls_of, texts
from hybrid3d.chat.probes import same_json
from hybrid3d.chat.reading import THINK
from hybrid3d.chat.values import JSON_TYPES, parameters_of
from hybrid3d.errors import InputError

# These hold what a model said, so a template must show them. OLMo's reads `function_calls`.
OTHER_PARTS = "refusal", "function_calls"
# These repeat the reasoning in an API's own form.
REASONING_RECORDS = "reasoning_details", "thinking_blocks"


class TurnCheck:
    """Raises an InputError that names a part of a message which its turn lacks or changes."""

    def __init__(self, chat: ChatFormat, where: str, number: int, message: Message) -> None:
        self._chat = chat
        self._where = where
        self._name = f"message {number}"
        self._message = message
        self._calls = calls_of(message)

    def check(self, context: str, text: str, tools: Tools) -> None:
        """Check the turn's `text`, which follows `context` and is without its stop token."""
        chat = self._chat
        self._check_it_can_be_said()
        if self._calls and chat.reads_its_calls:
            parsed = chat.read(text, context, _with_undeclared_tools(tools, self._calls))
            self._check_calls(parsed.calls)
            text = f"{parsed.reasoning}\n{parsed.content}"
        else:
            for part, word in _words_of(self._calls):
                if word not in text:
                    self._left_out(part)
        at = 0
        for part, piece in _spoken_parts(self._message):
            if (found := text.find(piece.strip(), at)) < 0:
                self._left_out(part)
            at = found + len(piece.strip())

    def _check_it_can_be_said(self) -> None:
        """Refuse what the template could not write so that it means the same, in any context."""
        chat, message, name = self._chat, self._message, self._name
        reasoning = message.get(REASONING, "")
        said = [reasoning, *texts(message), *(str(call["function"]) for call in self._calls)]
        if stop := chat.endings.pattern.search("\n".join(said)):
            self._refuse(f"{name} has {stop[0]} in its text, at which generation would stop")
        if (closing := chat.think_tags.closing) in reasoning:
            self._refuse(f"the reasoning of {name} has {closing}, which would end it")
        if reasoning.strip() and not chat.knows_reasoning:
            self._left_out("the reasoning")
        for field in REASONING_RECORDS:
            if message.get(field) and not reasoning:
                self._refuse(f"the reasoning of {name} is in {field}; put its text in {REASONING}")
        if self._calls and not chat.writes_calls:
            self._refuse(
                f"the chat template leaves out the tool calls of {name}; write them in its "
                "content, or give a template that writes calls as model.custom_chat_template"
            )
        for number, call in enumerate(self._calls, 1):
            if not isinstance(given := call["function"].get("arguments", {}), dict):
                self._refuse(
                    f"the arguments of call {number} of {name} are no JSON object: {given!r:.200}"
                )

    def _check_calls(self, read: list[Call]) -> None:
        for number, call in enumerate(self._calls, 1):
            if number > len(read):
                self._left_out(f"call {number}")
            function = call["function"]
            wanted = {"name": function["name"], "arguments": function.get("arguments", {})}
            if not same_json(found := read[number - 1]["function"], wanted):
                self._refuse(
                    f"call {number} of {self._name} is {wanted!r:.300}, but a tool would get "
                    f"{found!r:.300}, when it is read as {self._chat.call_format} with the types "
                    "in the row's tools"
                )
        if len(read) > len(self._calls):
            self._refuse(f"{self._name} has calls both in its content and in tool_calls")

    def _left_out(self, part: str) -> NoReturn:
        self._refuse(
            f"the chat template leaves out {part} of {self._name}, or alters it; give a template "
            "that keeps it as model.custom_chat_template"
        )

    def _refuse(self, cause: str) -> NoReturn:
        raise InputError(f"{self._where}: {cause}")


def _spoken_parts(message: Message) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each part of a message but its calls, in their order."""
    yield "the reasoning", message.get(REASONING, "")
    for text in texts(message):
        *thoughts, content = text.split(THINK.closing)
        for thought in thoughts:
            yield from (("the reasoning", piece) for piece in thought.split(THINK.opening))
        yield "the content", content
    for name in OTHER_PARTS:
        if message.get(name):
            yield f"the {name}", str(message[name])


def _words_of(calls: list[Call]) -> Iterator[tuple[str, str]]:
    """Yield the words of each call, which must show in a format that cannot be read back."""
    for number, call in enumerate(calls, 1):
        function = call["function"]
        for text in [function["name"], *_texts_in(function.get("arguments", {}))]:
            yield from ((f"call {number}", word) for word in re.findall(r"[A-Za-z0-9]+", text))


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, dict):
        return _texts_in([*value, *value.values()])
    if isinstance(value, list):
        return [text for each in value for text in _texts_in(each)]
    return [] if value is None or isinstance(value, bool) else [str(value)]


def _with_undeclared_tools(tools: Tools, calls: list[Call]) -> Tools:
    """Add a schema with its values' types for each tool that is called but not declared."""
    inferred: dict[str, dict[str, Any]] = {}
    for function in (call["function"] for call in calls):
        if parameters_of(tools, function["name"]) is None:
            properties = inferred.setdefault(function["name"], {})
            for key, value in function.get("arguments", {}).items():
                types = properties.setdefault(key, {"type": []})["type"]
                types.append(JSON_TYPES.get(type(value), "string"))
    more = ({"name": name, "parameters": {"properties": each}} for name, each in inferred.items())
    return [*(tools or []), *more]
