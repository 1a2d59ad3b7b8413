"""Makes the ids that a request's turn is sampled after, reusing the ids of earlier answers."""

import json
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any

from hybrid3d.agents.episode import Episode
from hybrid3d.agents.image_places import Context
from hybrid3d.agents.request import (
    Answer,
    ChatRequest,
    Fingerprint,
    Request,
    TextRequest,
    TokenRequest,
)
from hybrid3d.chat.format import CONTEXT_END, ChatFormat
from hybrid3d.chat.messages import Message, calls_of, is_image
from hybrid3d.chat.splicing import rewrites_prompt


def context_of(request: Request, episode: Episode, answers: Sequence[Answer]) -> Context:
    """Return a request's ids. Where it repeats one of the `answers`, they are the sampled ones."""
    match request:
        case ChatRequest():
            return _chat_context(request, episode, answers)
        case TextRequest():
            ids = _text_context(request, episode.chat, answers)
        case TokenRequest():
            ids = request.ids
    return Context(ids, episode.places.find(ids))


def fingerprint_of(request: Request, message: Message) -> Fingerprint | None:
    """Return that of a chat with its answer's `message`, or of a text without its answer."""
    match request:
        case ChatRequest():
            return _of_chat([*request.messages, message], request.tools)
        case TextRequest():
            return _of_text(request.text)
        case TokenRequest():
            return None


def text_after(chat: ChatFormat, context: Sequence[int], ids: Sequence[int]) -> str:
    """Return the text that ids add to a context. Alone, they may lose a space at their start."""
    end = list(context[-CONTEXT_END:])
    before = chat.decode(end)
    whole = chat.decode([*end, *ids])
    return whole[len(before) :] if whole.startswith(before) else chat.decode(ids)


def _chat_context(request: ChatRequest, episode: Episode, answers: Sequence[Answer]) -> Context:
    messages = request.messages
    known = _length_to_last_answer(messages)
    history = messages[:known]
    new = messages[known:]
    candidates = [request.follows] if request.follows else reversed(answers)
    fingerprint = _of_chat(history, request.tools)
    earlier = next((each for each in candidates if each.fingerprint == fingerprint), None)
    if earlier and new and _keeps_the_prompt(episode.chat, history, new, request.tools):
        ids = earlier.turn.all_ids.tolist()
        more = episode.transcript.after_turn(ids, history, new, request.tools)
        return Context(ids + more.ids, earlier.turn.images + more.images)
    return episode.context_of(messages, request.tools)


def _length_to_last_answer(messages: list[Message]) -> int:
    numbered = enumerate(messages, 1)
    return max((number for number, each in numbered if each["role"] == "assistant"), default=0)


def _of_chat(messages: list[Message], tools: Any) -> Fingerprint:
    said = json.dumps([tools, *map(_gist, messages)], sort_keys=True, default=str)
    return Fingerprint(len(messages), sha256(said.encode()).digest())


def _of_text(text: str) -> Fingerprint:
    return Fingerprint(len(text), sha256(text.encode()).digest())


def _gist(message: Message) -> Any:
    """Return what a message says, without the fields that clients add or drop when they echo it."""
    calls = [call["function"] for call in calls_of(message)]
    content = message.get("content") or ""
    if isinstance(content, str):
        content = content.strip()
    else:
        content = [[part["image"].digest] if is_image(part) else part["text"] for part in content]
    return message["role"], content, [(call["name"], _arguments(call)) for call in calls]


def _arguments(function: dict[str, Any]) -> Any:
    """Return a call's arguments. Those that are no object come back from a client as JSON."""
    arguments = function.get("arguments")
    with suppress(ValueError, RecursionError):
        while isinstance(arguments, str):
            arguments = json.loads(arguments)
    return _with_whole_numbers(arguments or {})


def _with_whole_numbers(value: Any) -> Any:
    """Return a value with 1 in the place of 1.0, as a client in JavaScript echoes it."""
    if isinstance(value, dict):
        return {str(name): _with_whole_numbers(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_whole_numbers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _keeps_the_prompt(
    chat: ChatFormat, history: list[Message], new: list[Message], tools: Any
) -> bool:
    if all(message["role"] == "tool" for message in new):
        return True
    return not rewrites_prompt(chat, history, new, tools)


def _text_context(request: TextRequest, chat: ChatFormat, answers: Sequence[Answer]) -> list[int]:
    request.text.encode()  # JSON can hold half a surrogate pair, and the tokenizer cannot.
    for answer in reversed(answers):
        if ids := _ids_through(answer, request.text, chat):
            return ids
    start = chat.tokenizer.bos_token
    add = request.add_special_tokens and not (start and request.text.startswith(start))
    return chat.tokenizer(request.text, add_special_tokens=add, verbose=False)["input_ids"]


def _ids_through(answer: Answer, text: str, chat: ChatFormat) -> list[int] | None:
    """Return the ids of a text that goes on from an answer, or None if it does not.

    The text may leave out the answer's last token, which a client does not see if it is a stop.
    """
    if not answer.fingerprint:
        return None
    length = answer.fingerprint.length
    if not text.startswith(answer.text, length) or _of_text(text[:length]) != answer.fingerprint:
        return None
    added = text[length:]
    context = answer.turn.prompt_ids.tolist()
    sampled = answer.turn.tokens.ids.tolist()
    for kept in sampled, sampled[:-1]:
        said = text_after(chat, context, kept)
        if added.startswith(said):
            rest = added[len(said) :]
            (rest_ids,) = chat.encode([rest])
            # Some tokenizers put a space before a text, and then it must be tokenized as a whole.
            if text_after(chat, context + kept, rest_ids) == rest:
                return context + kept + rest_ids
    return None
