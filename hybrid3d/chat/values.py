"""Gives an argument its type, in the formats of calls that write every value as bare text."""

import ast
import json
import warnings
from typing import Any

from hybrid3d.chat.messages import Tools

JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}
MAX_SCHEMA_DEPTH = 8  # A schema's references may go round in a circle.


def parameters_of(tools: Tools, name: str) -> dict[str, Any] | None:
    """Return the JSON schema of a tool's parameters, or None if there is no such tool."""
    for tool in tools or []:
        function = tool.get("function", tool)
        if isinstance(function, dict) and function.get("name") == name:
            parameters = function.get("parameters")
            return parameters if isinstance(parameters, dict) else {}
    return None


def properties_of(parameters: dict[str, Any]) -> dict[str, Any]:
    properties = parameters.get("properties")
    return properties if isinstance(properties, dict) else {}


def read_literal(text: str) -> Any:
    """Read JSON, or the same data as Python prints it. Raises a ValueError for other text."""
    try:
        try:
            value = json.loads(text)
        except ValueError:
            with warnings.catch_warnings(action="ignore"):  # such as of an unknown escape
                value = ast.literal_eval(text.strip())
            if isinstance(value, tuple) and not text.lstrip().startswith("("):  # such as 1,000
                raise
        return json.loads(json.dumps(value, allow_nan=False))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("it is no literal") from error


def cast(text: str, key: str, parameters: dict[str, Any]) -> Any:
    """Read the value of the argument `key` as the type that the tool's schema gives it."""
    schema = properties_of(parameters).get(key)
    choices = _alternatives(schema or parameters.get("additionalProperties"), parameters)
    if any(text in _listed(each) for each in choices):
        return text
    types = {kind for each in choices for kind in _types(each)}
    if "number" in types:
        types.add("integer")
    if types == {"string"}:
        return text
    try:
        value = read_literal(text)
    except ValueError:
        return text
    if isinstance(value, str) or ("string" in types and JSON_TYPES[type(value)] not in types):
        return text
    if not types and text.strip() not in (json.dumps(value), str(value)) and text[:1] not in "[{":
        return text  # Nothing says that it is more than text, such as "1_000" or "0x10".
    return value


def _alternatives(schema: Any, root: dict[str, Any], depth: int = 0) -> list[dict[str, Any]]:
    """Return a schema, with all those that it refers to or offers a choice of."""
    if not isinstance(schema, dict) or depth > MAX_SCHEMA_DEPTH:
        return []
    inner = [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key) or []]
    if str(schema.get("$ref")).startswith("#/"):
        target: Any = root
        for step in schema["$ref"].split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        inner.append(target)
    return [schema, *(found for each in inner for found in _alternatives(each, root, depth + 1))]


def _listed(schema: dict[str, Any]) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else []


def _types(schema: dict[str, Any]) -> list[str]:
    declared = schema.get("type") or []
    names = [str(name) for name in (declared if isinstance(declared, list) else [declared])]
    types = ["string" if name.lower().startswith("str") else name for name in names]
    types += [JSON_TYPES.get(type(value), "string") for value in _listed(schema)]
    if types and (schema.get("nullable") or schema.get("default", "") is None):
        types.append("null")
    return types
