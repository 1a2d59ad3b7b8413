"""Turns OpenEnv's observations into text and a model's text into actions, which it leaves open."""

import json
from typing import Any

from hybrid3d.agents.pictures import encoded_part
from hybrid3d.agents.replies import Reply
from hybrid3d.chat.messages import text_part

Json = dict[str, Any]

# An environment of MCP tools has one of these as the title of its action's schema.
TOOL_ACTIONS = "Action", "CallToolAction", "ListToolsAction"


def observation_text(observation: Json, key: str | None) -> str:
    """Return the field `key`, or else all fields but the metadata, which may hold the answer."""
    if key:
        if key not in observation:
            raise KeyError(f"the observation has no {key!r}, only {', '.join(observation)}")
        return _as_text(observation[key])
    shown = {name: value for name, value in observation.items() if name != "metadata"}
    if len(shown) == 1:
        return _as_text(*shown.values())
    return _as_text(shown) if shown else ""


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def text_field(schema: Json) -> str | None:
    """Return the field that takes the model's whole turn, if the action is a single text."""
    fields = _fields(schema)
    candidates = schema.get("required") or list(fields)
    if len(candidates) != 1:
        return None
    field = fields[candidates[0]]
    is_free_text = field.get("type") == "string" and not field.keys() & {"enum", "const"}
    return candidates[0] if is_free_text else None


def _fields(schema: Json) -> Json:
    return {name: each for name, each in schema.get("properties", {}).items() if name != "metadata"}


def instructions(schema: Json) -> str:
    """Tell the model how to write an action. One that is a single text needs no telling."""
    if text_field(schema):
        return ""
    shown: Json = {"properties": _fields(schema)}
    shown |= {key: schema[key] for key in ("required", "$defs") if key in schema}
    return f"End each answer with your action, as a JSON object of this schema: {_as_text(shown)}"


def action_of(text: str, schema: Json) -> Json | None:
    """Return the action in a model's turn, which is its last JSON object, or None."""
    if field := text_field(schema):
        return {field: text.strip()}
    decoder = json.JSONDecoder()
    action = None
    position = 0
    while (position := text.find("{", position)) >= 0:
        try:
            action, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError):
            position += 1
    return action


def tool_schema(tool: Json) -> Json:
    """Describe one of an environment's MCP tools to the chat template."""
    function = {key: tool[key] for key in ("name", "description")}
    return {"type": "function", "function": function | {"parameters": tool["input_schema"]}}


def tool_reply(result: Any, reward: float) -> Reply:
    """Return the text and the images of an MCP tool's result, or else all of it as text."""
    match result:
        case {"content": [*parts]} if parts and all(isinstance(each, dict) for each in parts):
            texts = [text_part(part.get("text", "[left out: not text]")) for part in parts]
            shown = [_picture_in(part) or text for part, text in zip(parts, texts, strict=True)]
            return Reply.of(shown, reward)._replace(as_text=Reply.of(texts, reward))
    return Reply(_as_text(result), reward)


def _picture_in(part: Json) -> Json | None:
    if part.get("type") != "image":
        return None
    return encoded_part(part.get("data", ""), part.get("mimeType") or part.get("mime_type"))
