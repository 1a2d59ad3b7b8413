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
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from hybrid3d.chat.messages import Call, Tools, make_call
from hybrid3d.chat.values import cast, parameters_of, read_literal

UNREADABLE = ValueError, RecursionError
NAME = r"(?P<name>[^\s<>\[\](){}\"]+)"
MAX_LITERAL_ENDS = 1000  # places that are tried as the end of one Python literal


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

    def until(self, pattern: str) -> str:
        """Return the text up to the next match of a pattern, and move past the match."""
        match = re.compile(pattern).search(self.text, self.at)
        if not match:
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
    read: Callable[[Cursor, Tools], list[Call]]
    wrapping: str = "(?!)"  # the markers around all of a turn's calls, which are no content


def _from_object(given: Any) -> Call:
    """Read a call that is a JSON object with its name inside."""
    match given:
        case {"name": str(name), **rest}:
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


def _mistral(cursor: Cursor, tools: Tools) -> list[Call]:
    if cursor.accept(r"(?=\[)"):
        return [_from_object(each) for each in cursor.json()]
    return _named_json(NAME + r"\s*(?:\[CALL_ID\]\s*(?P<id>\w+)\s*)?\[ARGS\]", "", cursor, tools)


def _qwen3_coder(cursor: Cursor, tools: Tools) -> list[Call]:
    name = cursor.expect(r"<function=([^<>\n]+)>")[1].strip()
    parameters = parameters_of(tools, name) or {}
    declared = "|".join(map(re.escape, parameters.get("properties") or [])) or "(?!)"
    closing = r"</function>\s*</tool_call>"
    ends = [
        rf"\n?</parameter>(?=\s*(?:<parameter=[^<>\n]+>|{closing}))",
        # Models sometimes leave </parameter> out.
        rf"\n(?=<parameter=(?:{declared})>\n)",
        rf"\n?(?={closing}\s*(?:<tool_call>|\Z))",
    ]
    arguments = {}
    while opened := cursor.accept(r"<parameter=([^<>\n]+)>\n?"):
        key = opened[1].strip()
        arguments[key] = cast(cursor.until("|".join(ends)), key, parameters)
    cursor.expect(closing)
    return [make_call(name, arguments)]


def _glm(cursor: Cursor, tools: Tools) -> list[Call]:
    name = cursor.expect(NAME)["name"]
    parameters = parameters_of(tools, name) or {}
    arguments = {}
    while opened := cursor.accept(r"<arg_key>([^<\n]*)</arg_key>\s*<arg_value>"):
        key = opened[1].strip()
        text = cursor.until(r"</arg_value>(?=\s*(?:<arg_key>|</tool_call>))")
        arguments[key] = cast(text, key, parameters)
    cursor.expect("</tool_call>")
    return [make_call(name, arguments)]


def _olmo(cursor: Cursor, _: Tools) -> list[Call]:
    calls = []
    while not cursor.accept("</function_calls>"):
        name = cursor.expect(NAME + r"\(")["name"]
        arguments = {}
        while not cursor.accept(r"\)[,;]?"):
            key = cursor.expect(r"([^=,()\n]+)=")[1].strip()
            arguments[key] = _json_or_python(cursor)
            cursor.accept(",")
        calls.append(make_call(name, arguments))
    return calls


def _json_or_python(cursor: Cursor) -> Any:
    """Read a keyword argument's value. OLMo's template writes JSON, and its models also Python."""
    start = cursor.at
    with suppress(*UNREADABLE):
        value = cursor.json()
        cursor.expect(r"(?=[,)])")
        return value
    ends = re.compile(r"[,)]").finditer(cursor.text, start)
    for _, end in zip(range(MAX_LITERAL_ENDS), ends, strict=False):
        with suppress(ValueError):
            value = read_literal(cursor.text[start : end.start()])
            cursor.at = end.start()
            return value
    raise ValueError("an argument needs a literal")


def _harmony(cursor: Cursor, tools: Tools) -> list[Call]:
    """Read a message that has a recipient, which may stand before or after its channel."""
    header = rf"(?:(?!<\|message\|>)[^\n])*?to=(?:functions\.)?{NAME}[^\n]*?<\|message\|>"
    return _named_json(header, r"<\|end\|>|<\|call\|>|\Z", cursor, tools)


DEEPSEEK_BEGIN, DEEPSEEK_END = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
DEEPSEEK_WRAPPING = "<｜tool▁calls▁(?:begin|end)｜>"

# The names are verl's, or else vLLM's.
FORMATS = {
    "hermes": CallFormat("<tool_call>", _hermes),
    "qwen3_coder": CallFormat("<tool_call>", _qwen3_coder),
    "glm": CallFormat("<tool_call>", _glm),
    "gpt-oss": CallFormat(
        r"(?:\A|<\|start\|>)(?=(?:(?!<\|message\|>)[^\n]){0,200}?\bto=[^\n]*?<\|message\|>)",
        _harmony,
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
    while at <= len(text) and (match := opening.search(text, at)):
        cursor = Cursor(text, match.end())
        try:
            calls = call_format.read(cursor, tools)
        except UNREADABLE:
            calls = []
        if calls:
            found.append(Found(match.start(), cursor.at, calls))
            at = cursor.at
        else:
            broken += 1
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
