"""Finds the tool calls in a model's text.

vLLM's parsers serve its own API server: they need its request objects and marker tokens in the
vocabulary, and one broken call loses all of a turn's. These follow verl, which skips that one.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import BaseModel

OPEN, CLOSE = "<tool_call>", "</tool_call>"
FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>(.*)</function>\s*", re.DOTALL)
PARAMETER = re.compile(r"([^<>\n]+)>\n?(.*?)\n?(?:</parameter>\s*)?", re.DOTALL)
UNREADABLE = ValueError, RecursionError

Properties = Mapping[str, Mapping[str, Any]]  # for each tool, the JSON schema of each parameter


class FunctionCall(BaseModel):
    name: str
    arguments: str  # JSON


class Parsed(NamedTuple):
    content: str  # the text outside the calls
    calls: list[FunctionCall]
    broken: int  # the blocks that could not be read, which stay in the content


def _hermes(block: str, _: Properties) -> tuple[str, Any]:
    match json.loads(block):
        case {"name": str(name), **rest} if "arguments" in rest or not rest:
            arguments = rest.get("arguments", {})
        case _:
            raise ValueError("a call needs a name and arguments")
    if isinstance(arguments, str):  # OpenAI's API has them so, and some models copy that.
        with suppress(*UNREADABLE):
            arguments = json.loads(arguments)
    return name, arguments


def _qwen3_coder(block: str, properties: Properties) -> tuple[str, Any]:
    if not (function := FUNCTION.fullmatch(block)):
        raise ValueError("a call needs a function")
    name, arguments = function[1].strip(), {}
    for part in function[2].split("<parameter=")[1:]:
        if not (parameter := PARAMETER.fullmatch(part)):
            raise ValueError("a parameter needs a name")
        key = parameter[1].strip()
        arguments[key] = _cast(parameter[2], properties.get(name, {}).get(key))
    return name, arguments


def _cast(text: str, schema: Any) -> Any:
    """Read a value as its type in the schema. One that is not of that type stays text."""
    if not isinstance(schema, dict) or schema.get("type") == "string":
        return text
    choices = [schema, *schema.get("anyOf", [])]
    if any("string" in (each.get("type") or "") for each in choices) and text != "null":
        return text
    with suppress(*UNREADABLE):
        return json.loads(text.lower() if text.strip() in ("True", "False") else text)
    return text


FORMATS: dict[str, Callable[[str, Properties], tuple[str, Any]]] = {
    "auto": _hermes,
    "hermes": _hermes,
    "qwen3_coder": _qwen3_coder,
}


def parse(text: str, call_format: str, schemas: Sequence[Mapping[str, Any]]) -> Parsed:
    """Split a turn's text into its content and its calls. A call while thinking is not one."""
    functions = (schema.get("function", schema) for schema in schemas)
    properties = {f["name"]: (f.get("parameters") or {}).get("properties", {}) for f in functions}
    thought, end, answer = text.rpartition("</think>")
    if OPEN in thought and thought.rfind(OPEN) > thought.rfind(CLOSE) and CLOSE in answer:
        thought, end, answer = "", "", text  # That tag is inside a call's arguments.
    first, *blocks = answer.split(OPEN)
    content, calls = [thought, end, first], []
    for part in blocks:
        block, closed, rest = part.partition(CLOSE)
        try:
            name, arguments = FORMATS[call_format](block if closed else "", properties)
            calls.append(FunctionCall(name=name, arguments=json.dumps(arguments)))
            content.append(rest)
        except UNREADABLE:
            content.append(OPEN + part)
    return Parsed("".join(content), calls, len(blocks) - len(calls))
