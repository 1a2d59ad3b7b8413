"""Finds out what a chat template expects and shows, by giving it small conversations.

Nothing here depends on a model's name, so a template that a user wrote is treated like any other.
"""

import json
from dataclasses import replace
from itertools import product
from typing import Any, get_args

from hybrid3d.chat.calls import FORMATS, find_calls
from hybrid3d.chat.messages import REASONING, REASONING_FIELDS, Call, Message, make_call
from hybrid3d.chat.reading import THINK, THINK_TAGS, ThinkTags
from hybrid3d.chat.spelling import INLINE, IdStyle
from hybrid3d.chat.template import Template

# No template has these texts of its own, and none changes them.
QUESTION, ANSWER, THOUGHT, REPLY, NEXT = (f"Qz7{word}4Xk" for word in "abcde")
NAME, VALUE = "Qz7f4Xk", "Qz7g4Xk"

USER = {"role": "user", "content": QUESTION}
ASSISTANT = {"role": "assistant", "content": ANSWER}
THINKING = ASSISTANT | {REASONING: THOUGHT}
TOOL = {"role": "tool", "content": REPLY}
NEXT_USER = {"role": "user", "content": NEXT}

ARGUMENTS = {"count": 2, "items": ["a", True], "text": f'a "{VALUE}'}
CALL = make_call(NAME, ARGUMENTS, "call_0a1b2c3d4e5f")
PROPERTIES = {
    "count": {"type": "integer", "description": "A count."},
    "items": {"type": "array", "description": "Some items."},
    "text": {"type": "string", "description": "A text."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}
FUNCTION = {"name": NAME, "description": "A tool.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]


def calling(*calls: Call) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": list(calls)}


def same_json(first: Any, second: Any) -> bool:
    """Tell whether two values are equal and of equal types, as 1, 1.0 and True are not."""
    first, second = (json.dumps(each, sort_keys=True, default=str) for each in (first, second))
    return first == second


def with_its_spelling(template: Template) -> Template:
    """Return the template, with the spelling under which it shows the most of a conversation."""
    for fit in _fit_content, _fit_system, _fit_tools, _fit_calls, _fit_reasoning, _fit_replies:
        template = fit(template)
    return template


def _spelt(template: Template, **changes: Any) -> Template:
    return replace(template, spelling=replace(template.spelling, **changes))


def _fit_content(template: Template) -> Template:
    with_parts = _spelt(template, needs_parts=True)
    if QUESTION not in template.attempt(USER) and QUESTION in with_parts.attempt(USER):
        return with_parts
    words = [f"{word}\n'{word}\"" for word in (VALUE, NEXT)]  # Printing a list would escape these.
    parts = {"content": [{"type": "text", "text": word} for word in words]}
    chats: dict[str, list[Message]] = {
        "system": [{"role": "system"} | parts, USER],
        "user": [USER | parts],
        "assistant": [USER, ASSISTANT | parts],
    }
    unjoined = _spelt(template, roles_with_parts=frozenset(chats))
    shown = {role: unjoined.attempt(*chat) for role, chat in chats.items()}
    roles = (role for role, text in shown.items() if all(word in text for word in words))
    return _spelt(template, roles_with_parts=frozenset(roles))


def _fit_system(template: Template) -> Template:
    system = {"role": "system", "content": VALUE}
    if VALUE not in template.attempt(system | {"role": "developer"}, USER):
        template = _spelt(template, developer_role="system")
    asking = template.attempt(system, USER)
    answered = template.attempt(system, USER, ASSISTANT)
    moved = _spelt(template, system_in_last_user=True)
    return moved if VALUE not in answered and asking == moved.attempt(system, USER) else template


def _fit_tools(template: Template) -> Template:
    if not describes_tools(template):
        return template
    undescribed = {"type": "function", "function": {"name": NAME, "parameters": PARAMETERS}}
    return _spelt(
        template,
        needs_descriptions=not template.attempt(USER, tools=[undescribed]),
        needs_wrapped_tools=NAME not in template.attempt(USER, tools=[FUNCTION]),
    )


def _fit_reasoning(template: Template) -> Template:
    turns = THINKING, calling(CALL) | {REASONING: THOUGHT}  # Kimi's shows it only beside calls.
    for turn, field in product(turns, REASONING_FIELDS):
        spelt = _spelt(template, reasoning_field=field)
        if THOUGHT in spelt.attempt(USER, turn, enable_thinking=True):
            return spelt
    inline = _spelt(template, reasoning_field=INLINE)
    if THINK.left_open_by(template.attempt(USER, add_generation_prompt=True)):
        return inline
    if THINK.closing in template.source and THOUGHT in inline.attempt(USER, THINKING):
        return inline
    return template


def _fit_calls(template: Template) -> Template:
    choices = product(get_args(IdStyle), ["", None], [False, True])
    spellings = (
        _spelt(template, ids=ids, no_content=content, arguments_as_text=as_text)
        for ids, content, as_text in choices
    )
    showing = []
    for spelt in spellings:
        if formats_that_read(spelt):
            return spelt
        if written_call(spelt):
            showing.append(spelt)
    return showing[0] if showing else template


def _fit_replies(template: Template) -> Template:
    turn = calling(CALL) if written_call(template) else ASSISTANT
    roles = ["tool", "environment", "user"]
    for spelt in (_spelt(template, reply_role=role) for role in roles):
        if REPLY in spelt.attempt(USER, turn, TOOL, tools=TOOLS, add_generation_prompt=True):
            return spelt
    return template


def written_call(template: Template) -> str:
    """Return the text that the template writes for a call, which is empty if it shows none."""
    text = template.attempt(USER, calling(CALL), tools=TOOLS).rpartition(QUESTION)[2]
    return text if NAME in text else ""


def formats_that_read(template: Template) -> list[str]:
    """Name the formats that read back a call which the template wrote, with equal values."""
    prompt = template.attempt(USER, tools=TOOLS, add_generation_prompt=True)
    text = written_call(template).removeprefix(prompt.rpartition(QUESTION)[2])
    names = []
    for name, call_format in FORMATS.items():
        found, _ = find_calls(text, call_format, TOOLS)
        functions = [call["function"] for each in found for call in each.calls]
        if same_json(functions, [CALL["function"]]):
            names.append(name)
    return names


def shows_several_calls(template: Template) -> bool:
    second = make_call(NAME, {"text": NEXT})
    return NEXT in template.attempt(USER, calling(CALL, second), tools=TOOLS)


def describes_tools(template: Template) -> bool:
    return NAME in template.attempt(USER, tools=TOOLS, add_generation_prompt=True)


def takes_content_as_thought(template: Template) -> bool:
    """Tell whether the text beside a call is dropped after an answer, as under gpt-oss's."""
    turn = calling(CALL) | {"content": THOUGHT}
    later = template.attempt(USER, turn, TOOL, ASSISTANT, tools=TOOLS)
    return THOUGHT in template.attempt(USER, turn, tools=TOOLS) and THOUGHT not in later


def think_tags(template: Template) -> ThinkTags:
    text = template.attempt(USER, THINKING, enable_thinking=True).partition(THOUGHT)[2]
    tags = next((tags for tags in THINK_TAGS if tags.closing in text), THINK)
    return tags._replace(may_be_unopened=template.spelling.reasoning_field is not None)


def reads_field(template: Template, message: Message, name: str) -> bool:
    """Tell whether a field of a standard message changes what the template writes."""
    without = {key: value for key, value in message.items() if key != name}
    before = {
        "assistant": [USER],
        "tool": [USER, calling(CALL) if written_call(template) else ASSISTANT],
    }
    after = [USER] if message["role"] in ("system", "developer") else []
    chats = ([*before.get(message["role"], []), each, *after] for each in (message, without))
    return len({template.attempt(*chat) for chat in chats}) > 1
