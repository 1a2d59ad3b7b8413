"""Makes the ids around an episode's sampled turns, which are never tokenized again.

What the environment wrote stays text: a special token in it is spelt out, and so is any other added
token in a tool's reply, such as `</tool_response>`.
"""

from os.path import commonprefix

from hybrid3d.chat import probes
from hybrid3d.chat.format import ChatFormat
from hybrid3d.chat.messages import (
    Message,
    Tools,
    join_parts,
    make_call,
    opening_length,
    standard_messages,
)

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
    stand_in = earlier[: opening_length(earlier)] or [probes.USER]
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
    trusted = {join_parts(message).get("content") for message in own}
    escaped = []
    for message in map(join_parts, standard_messages(AGENT, messages)):
        role, content = message["role"], message.get("content")
        if content and role == "tool":
            message = message | {"content": chat.added_token_start.sub(rf"\g<0>{BREAK}", content)}
        elif content and role != "assistant" and content not in trusted:
            message = message | {"content": chat.special_token_start.sub(rf"\g<0>{BREAK}", content)}
        escaped.append(message)
    return escaped


def _encode(chat: ChatFormat, text: str) -> list[int]:
    return [token for ids in chat.encode(text.split(BREAK)) for token in ids]
