"""Makes the ids around an episode's sampled turns, which are never tokenized again.

What the environment wrote stays text: a special token in it is spelt out, and so is any other added
token in a tool's reply, such as `</tool_response>`. An image's tokens are spelt out in every text,
even in an answer in which the model has sampled one.
"""

import re
from itertools import groupby
from os.path import commonprefix
from typing import Any

from hybrid3d.chat import probes
from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.messages import (
    Message,
    Tools,
    has_parts,
    image_part,
    images_in,
    is_image,
    join_parts,
    make_call,
    opening_length,
    parts_of,
    standard_messages,
    text_part,
)
from hybrid3d.vision.image import Images

AGENT = "an agent's messages"
BREAK = "Qz7break4Xk"  # stands for a place that no token may span


def first_ids(
    chat: ChatFormat, messages: list[Message], tools: Tools, own: list[Message]
) -> list[int]:
    """Return the ids of an agent's conversation, up to where the model's next turn begins.

    Special tokens count only in the texts of a row's `own` messages.
    """
    return _encode(chat, chat.prompt(AGENT, _escaped(chat, messages, own), tools))


def ids_after_turn(
    chat: ChatFormat, last_id: int, history: list[Message], new: list[Message], tools: Tools = None
) -> list[int]:
    """Return the ids between a sampled turn and the next, which hold the `new` messages.

    `history` is the conversation up to that turn, which ended in `last_id`. A stop token that the
    model sampled takes the place of the template's.
    """
    stand_in, following = _stand_in(chat, history, _escaped(chat, new, []))
    alone = chat.template.apply(AGENT, stand_in, tools=tools, add_generation_prompt=False)
    closing, _, _ = chat.endings.split(alone.partition(probes.ANSWER)[2], "user")
    whole = chat.render(AGENT, stand_in + following, tools=tools, add_generation_prompt=True)
    ids = _encode(chat, whole.partition(probes.ANSWER)[2].removeprefix(closing))
    for place, token in enumerate(ids):
        if chat.endings.replaces(last_id, token):
            return ids[place + 1 :]
        if chat.decode([token]).strip():
            break
    return ids


def images_after_turn(
    chat: ChatFormat, ids: list[int], history: list[Message], new: list[Message]
) -> Images:
    """Find the images of `new` messages in the `ids` that `ids_after_turn` has made of them."""
    if not (chat.processor and images_in(new)):
        return ()
    in_order = chat.prepare(AGENT, [*history, *new])[len(history) :]
    return chat.processor.place(AGENT, ids, images_in(in_order))


def rewrites_prompt(
    chat: ChatFormat, history: list[Message], new: list[Message], tools: Tools
) -> bool:
    """Tell whether `new` messages change the text before the model's first turn.

    Mistral's templates move the tools and the system message to the last user's message.
    """
    stand_in, following = _stand_in(chat, history, new)
    chats = stand_in[: opening_length(stand_in)], stand_in, stand_in + following
    first, alone, whole = (chat.template.apply(AGENT, each, tools=tools) for each in chats)
    return not whole.startswith(commonprefix([first, alone]))


def _stand_in(
    chat: ChatFormat, history: list[Message], new: list[Message]
) -> tuple[list[Message], list[Message]]:
    """Return a short conversation that renders what follows it as `history` does, and `new`.

    Its last turn ends in a known word. So nothing that a model wrote can make a template fail.
    """
    prepared = chat.prepare(AGENT, [*history, *new])
    earlier, following = prepared[: len(history)], prepared[len(history) :]
    opening = opening_length(earlier)
    stand_in = earlier[:opening] or [probes.USER]
    if chat.processor:
        following = [_without_image_tokens(chat, each) for each in following]
        stand_in = [_without_image_tokens(chat, each) for each in stand_in]
        if later := images_in(earlier[opening:]):  # A template may number the images.
            parts = [*parts_of(stand_in[-1]), *map(image_part, later)]
            stand_in[-1] = stand_in[-1] | {"content": parts}
    replies = [message for message in following if message["role"] == "tool"]
    if not (chat.writes_calls and replies):
        return [*stand_in, probes.ASSISTANT], following
    if any(message["role"] == "tool" for message in earlier):
        stand_in += chat.template.spelling.link([probes.calling(probes.CALL), probes.TOOL])
    answered = replies if chat.writes_several_calls else replies[:1]
    calls = [make_call(each.get("name", "tool"), {}, each["tool_call_id"]) for each in answered]
    calls[-1]["function"]["arguments"] = {"text": probes.ANSWER}
    return [*stand_in, probes.calling(*calls)], following


def _escaped(chat: ChatFormat, messages: list[Message], own: list[Message]) -> list[Message]:
    trusted = [join_parts(message).get("content") for message in own]
    has_images = bool(chat.processor and images_in(messages))
    escaped = []
    for message in map(join_parts, standard_messages(AGENT, messages)):
        role, content = message["role"], message.get("content")
        if content and role == "tool":
            message = _spelt_out(message, chat.added_token_start)
        elif content and role != "assistant" and content not in trusted:
            message = _spelt_out(message, chat.special_token_start)
        if chat.processor and (has_images or content not in trusted):
            message = _without_image_tokens(chat, message)
        escaped.append(message)
    return escaped


def _spelt_out(message: Message, token_start: re.Pattern[str]) -> Message:
    """Break up the tokens in a message. Neighbouring texts are joined, lest they form one."""
    broken = rf"\g<0>{BREAK}"
    if not has_parts(message):
        return message | {"content": token_start.sub(broken, message["content"])}
    parts: list[dict[str, Any]] = []
    for are_images, run in groupby(message["content"], is_image):
        if are_images:
            parts += run
        else:
            text = "\n".join(part["text"] for part in run)
            parts.append(text_part(token_start.sub(broken, text)))
    return message | {"content": parts}


def _without_image_tokens(chat: ChatFormat, message: Message) -> Message:
    """Break up the marker and the token of images in all of a message, such as in its calls."""
    assert chat.processor
    for token in {chat.processor.marker, chat.processor.token}:
        message = _replaced(message, token, token[0] + BREAK + token[1:])
    return message


def _replaced(value: Any, old: str, new: str) -> Any:
    """Return nested data with a text replaced. What does not have that text stays as it is."""
    if old not in repr(value):
        return value
    if isinstance(value, dict):
        return {_replaced(key, old, new): _replaced(x, old, new) for key, x in value.items()}
    if isinstance(value, list):
        return [_replaced(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value


def _encode(chat: ChatFormat, text: str) -> list[int]:
    return [token for ids in chat.encode(text.split(BREAK)) for token in ids]
