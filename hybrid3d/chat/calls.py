"""The formats in which the families write tool calls, and how each is read.

Neither vLLM's parsers nor transformers' `parse_response` give back every call that a template
writes, which is what SFT and episodes must agree on. They look for a call's closing marker before
they read its JSON, so they lose or cut a call with that marker in an argument, or they drop a whole
turn's calls for one that is broken. tests/chat/test_calls.py shows such a case for each format, and
fails once vLLM reads it. These readers take each value to its own end, and skip only the call
that is broken.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from hybrid3d.chat.messages import Call, Tools, make_call
from hybrid3d.chat.values import cast, parameters_of, properties_of, read_literal

UNREADABLE = ValueError, RecursionError
NAME = r"(?P<name>[^\s<>\[\](){}\"](?:[^\n<>\[\](){}\"]{0,200}?[^\s<>\[\](){}\"])??)"
MAX_BROKEN = 32  # A model that loops on broken calls is read no further.
PYTHON_TOKEN = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|[][(){},\n]""")


class Cursor:
    """A place in a turn's text. Its methods move on, or raise a ValueError."""

    def __init__(self, text: str, at: int) -> None:
        self.text = text
        self.at = at

    def accept(self, pattern: str) -> re.Match[str] | None:
        """Move past white space and this pattern, if it comes next."""
        match = re.compile(rf"\s*(?:{pattern})").match(self.text, self.at)
        if match:
            self.at = match.end()
        return match

    def expect(self, pattern: str) -> re.Match[str]:
        if match := self.accept(pattern):
            return match
        raise ValueError(f"expected {pattern}")

    def until(self, pattern: str, next_call: str) -> str:
        """Return the text up to a pattern, which must come before `next_call`, and move past it."""
        match = re.compile(f"{pattern}|(?P<next>{next_call})").search(self.text, self.at)
        if not match or match["next"]:
            raise ValueError(f"expected {pattern}")
        value = self.text[self.at : match.start()]
        self.at = match.end()
        return value

    def json(self) -> Any:
        self.accept("")
        value, self.at = json.JSONDecoder().raw_decode(self.text, self.at)
        return value


class CallFormat(NamedTuple):
    """Says where a family's calls begin, and reads those that follow such a place."""

    opening: str  # a regular expression, as is `wrapping`
    read: Callable[[Cursor, Tools], Sequence[Call | None]]  # None stands for a broken call
    wrapping: str = "(?!)"  # the markers around all of a turn's calls, which are no content
    has_channels: bool = False  # Its turn is a series of messages, as gpt-oss's is.


def _from_object(given: Any) -> Call:
    """Read a call that is a JSON object with its name inside."""
    match given:
        case {"name": str(name), **rest} if name:
            call_id = rest.pop("id", None)
            rest.pop("type", None)
        case _:
            raise ValueError("a call needs a name")
    if rest and not rest.keys() & {"arguments", "parameters"}:
        raise ValueError("a call needs arguments")
    arguments = rest.get("arguments", rest.get("parameters", {}))
    if isinstance(arguments, str):  # OpenAI's API has them so, and some models copy that.
        with suppress(*UNREADABLE):
            arguments = json.loads(arguments)
    return make_call(name, arguments, call_id if isinstance(call_id, str) else None)


def _hermes(cursor: Cursor, _: Tools) -> list[Call]:
    call = _from_object(cursor.json())
    cursor.expect("</tool_call>")
    return [call]


def _llama(cursor: Cursor, _: Tools) -> list[Call]:
    return [_from_object(cursor.json())]


def _named_json(before: str, after: str, cursor: Cursor, _: Tools) -> list[Call]:
    """Read a call that is its name within the pattern `before`, JSON, and the pattern `after`."""
    head = cursor.expect(before)
    call = make_call(head["name"], cursor.json(), head.groupdict().get("id"))
    if after:
        cursor.expect(after)
    return [call]


def _unless_broken(read: Callable[[Any], Call], source: Any) -> Call | None:
    with suppress(*UNREADABLE):
        return read(source)
    return None


def _mistral(cursor: Cursor, tools: Tools) -> Sequence[Call | None]:
    if cursor.accept(r"(?=\[)"):
        return [_unless_broken(_from_object, each) for each in cursor.json()]
    return _named_json(NAME + r"\s*(?:\[CALL_ID\]\s*(?P<id>\w+)\s*)?\[ARGS\]", "", cursor, tools)


def _qwen3_coder(cursor: Cursor, tools: Tools) -> list[Call]:
    calls = [_qwen3_function(cursor, tools)]
    while not cursor.accept("</tool_call>"):  # Models sometimes put several into one block.
        calls.append(_qwen3_function(cursor, tools))
    return calls


def _qwen3_function(cursor: Cursor, tools: Tools) -> Call:
    name = cursor.expect(r"<function=\s*([^<>\s][^<>\n]*)>")[1].strip()
    parameters = parameters_of(tools, name) or {}
    declared = "|".join(map(re.escape, properties_of(parameters))) or "(?!)"
    ends = [
        r"\n?</parameter>(?=\s*(?:<parameter=[^<>\n]+>|</function>\s*(?:</tool_call>|<function=)))",
        # Models sometimes leave </parameter> out.
        rf"\n(?=<parameter=(?:{declared})>\n)",
        r"\n?(?=</function>\s*</tool_call>\s*(?:<tool_call>|\Z))",
    ]
    arguments = {}
    while opened := cursor.accept(r"<parameter=([^<>\n]+)>\n?"):
        key = opened[1].strip()
        text = cursor.until("|".join(ends), next_call=r"<function=[^<>\n]+>\s*<parameter=")
        arguments[key] = cast(text, key, parameters)
    cursor.expect("</function>")
    return make_call(name, arguments)


def _glm(cursor: Cursor, tools: Tools) -> list[Call]:
    name = cursor.expect(NAME + r"(?=\s*<)")["name"]
    parameters = parameters_of(tools, name) or {}
    end = r"</arg_value>(?=\s*(?:<arg_key>|</tool_call>))"
    arguments = {}
    while opened := cursor.accept(r"<arg_key>([^<\n]*)</arg_key>\s*<arg_value>"):
        key = opened[1].strip()
        text = cursor.until(end, next_call=r"<tool_call>[^<>]{1,200}<arg_key>")
        arguments[key] = cast(text, key, parameters)
    cursor.expect("</tool_call>")
    return [make_call(name, arguments)]


def _olmo(cursor: Cursor, _: Tools) -> list[Call | None]:
    calls: list[Call | None] = []
    while not cursor.accept("</function_calls>"):
        start = cursor.at
        calls.append(_unless_broken(_python_call, cursor))
        if not calls[-1]:  # The next call is on the next line.
            cursor.at = start
            cursor.accept("")
            cursor.until(r"\n|(?=</function_calls>)", next_call="<function_calls>")
    return calls


def _python_call(cursor: Cursor) -> Call:
    name = cursor.expect(NAME + r"\(")["name"]
    arguments = {}
    while not cursor.accept(r"\)[,;]?"):
        key = cursor.expect(r"([^=,()\n]+)=")[1].strip()
        arguments[key] = _json_or_python(cursor)
        cursor.accept(",")
    return make_call(name, arguments)


def _json_or_python(cursor: Cursor) -> Any:
    """Read a keyword argument's value. OLMo's template writes JSON, and its models also Python."""
    start = cursor.at
    with suppress(*UNREADABLE):
        value = cursor.json()
        cursor.expect(r"(?=[,)])")
        return value
    depth = 0
    for token in PYTHON_TOKEN.finditer(cursor.text, start):
        if depth == 0 and token[0] in ",)\n":
            cursor.at = token.start()
            return read_literal(cursor.text[start : cursor.at])
        depth += (token[0] in "([{") - (token[0] in ")]}")
    raise ValueError("an argument needs a literal")


def _harmony(cursor: Cursor, tools: Tools) -> list[Call]:
    """Read a message that has a recipient, which may stand before or after its channel."""
    header = r"[^\n]{0,200}?\bto=(?:functions\.)?(?P<name>[^\s<>]+)[^\n]{0,200}?<\|message\|>"
    return _named_json(header, r"<\|end\|>|<\|call\|>|\Z", cursor, tools)


DEEPSEEK_BEGIN, DEEPSEEK_END = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
DEEPSEEK_WRAPPING = "<｜tool▁calls▁(?:begin|end)｜>"

# The names are verl's, or else vLLM's.
FORMATS = {
    "hermes": CallFormat("<tool_call>", _hermes),
    "qwen3_coder": CallFormat("<tool_call>", _qwen3_coder),
    "glm": CallFormat("<tool_call>", _glm),
    "gpt-oss": CallFormat(
        r"(?:\A|<\|start\|>)(?=(?:(?!<\|message\|>)[^\n]){0,200}?\bto=[^\n]{0,400}?<\|message\|>)",
        _harmony,
        has_channels=True,
    ),
    "mistral": CallFormat(r"\[TOOL_CALLS\]", _mistral),
    "deepseek_v3": CallFormat(
        DEEPSEEK_BEGIN,
        partial(
            _named_json, rf"function\s*<｜tool▁sep｜>\s*{NAME}\s*```json", rf"```\s*{DEEPSEEK_END}"
        ),
        DEEPSEEK_WRAPPING,
    ),
    "deepseek_v31": CallFormat(
        DEEPSEEK_BEGIN,
        partial(_named_json, rf"{NAME}\s*<｜tool▁sep｜>", DEEPSEEK_END),
        DEEPSEEK_WRAPPING,
    ),
    "kimi": CallFormat(
        r"<\|tool_call_begin\|>",
        partial(
            _named_json,
            rf"(?P<id>(?:functions\.)?{NAME}:\d+)\s*<\|tool_call_argument_begin\|>",
            r"<\|tool_call_end\|>",
        ),
        r"<\|tool_calls_section_(?:begin|end)\|>",
    ),
    "olmo3": CallFormat("<function_calls>", _olmo),
    "llama3_json": CallFormat(
        r"(?:(?m:^)|;|<\|python_tag\|>)[ \t]*"
        r'(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(?:parameters|arguments)")',
        _llama,
    ),
}


class Found(NamedTuple):
    """The calls that stand between two places in a text."""

    start: int
    end: int
    calls: list[Call]


def find_calls(text: str, call_format: CallFormat, tools: Tools) -> tuple[list[Found], int]:
    """Return the calls that can be read in a text, and the number of those that cannot."""
    opening = re.compile(call_format.opening)
    found: list[Found] = []
    broken = at = 0
    while broken < MAX_BROKEN and at <= len(text) and (match := opening.search(text, at)):
        cursor = Cursor(text, match.end())
        try:
            read = call_format.read(cursor, tools) or [None]
        except UNREADABLE:
            read = [None]
        calls = [call for call in read if call]
        broken += len(read) - len(calls)
        if calls:
            found.append(Found(match.start(), cursor.at, calls))
            at = cursor.at
        else:
            at = max(match.end(), match.start() + 1)
    return found, broken


def looks_like_a_call(text: str, tools: Tools) -> bool:
    """Tell whether a text has the marks of a call in any format, or of a call of one of `tools`."""
    patterns = [each.opening for each in FORMATS.values()]
    for tool in tools or []:
        name = re.escape(str(tool.get("function", tool).get("name")))
        patterns.append(rf"""(?:["'](?:name|tool|function)["']\s*:\s*["']|=["']?){name}["'>]""")
        patterns.append(rf"\b{name}\s*(?:\(\s*\w+\s*=|\(?\{{)")
    return any(re.search(pattern, text) for pattern in patterns)
