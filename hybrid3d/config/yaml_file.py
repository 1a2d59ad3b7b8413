"""Reads a YAML file within the limits on its size."""

import re
from pathlib import Path
from typing import Any

import yaml

from hybrid3d.config.limits import (
    MAX_DEPTH,
    MAX_EXPANDED_CHARACTERS,
    MAX_FILE_BYTES,
    MAX_VALUES,
    shorten,
)
from hybrid3d.config.overrides import MalformedValue, check_digits
from hybrid3d.errors import InputError

TAG = "tag:yaml.org,2002:"
FLOAT = re.compile(r"[-+]?(\d++(_\d++)*+\.?\d*+|\.\d++)([eE][-+]?\d++)?$")
TOO_DEEP = f"values may be nested at most {MAX_DEPTH} deep"
TOO_LARGE = (
    f"a config file may have at most {MAX_VALUES} values and {MAX_EXPANDED_CHARACTERS} "
    "characters, with its aliases expanded"
)


def read_yaml(path: Path) -> dict[Any, Any]:
    """Return the file's mapping, or raise an error that names the file and the line."""
    if not isinstance(tree := read_yaml_value(path), dict | None):
        raise InputError(f"{shorten(path)}: expected `key: value` lines")
    return tree or {}


def read_yaml_value(path: Path) -> Any:
    """Return whatever the file holds, or raise an error that names the file and the line."""
    name = shorten(path)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)  # a pipe has no size to ask for
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from error
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{name}: a config file may have at most {MAX_FILE_BYTES} bytes")
    return parse_yaml(content, name)


def parse_yaml(content: bytes, name: str) -> Any:
    """Return what the YAML holds, or raise an error that has `name` and the line."""
    try:
        return yaml.load(content, _Loader)  # from bytes, PyYAML honours a BOM
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        hint = "; the file has a non-breaking space" if "\u00a0".encode() in content else ""
        raise InputError(f"{name}, line {line}: {shorten(error.problem)}{hint}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{name}: not readable as UTF-8 YAML: {shorten(error)}") from error


def _error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _check_expanded_size(root: yaml.Node) -> None:
    """Refuse a document that aliases and `<<` would make too large, before anything expands."""
    pending, values, characters = [(root, 0)], 1, 0
    while pending:
        node, depth = pending.pop()
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
        else:
            values += len(node.value)
            is_mapping = isinstance(node, yaml.MappingNode)
            children = [each for pair in node.value for each in pair] if is_mapping else node.value
            pending += [(child, depth + 1) for child in children]
        if depth > MAX_DEPTH:
            raise _error(TOO_DEEP, node.start_mark)
        if values > MAX_VALUES or characters > MAX_EXPANDED_CHARACTERS:
            raise _error(TOO_LARGE, node.start_mark)


class _Loader(yaml.SafeLoader):
    """Reads 1e-6 as a number and dates as text, and refuses a key that is set twice."""

    _depth = _nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._nodes += 1
        if self._depth > MAX_DEPTH:
            raise _error(TOO_DEEP, self.get_mark())
        if self._nodes > 2 * MAX_VALUES:  # a value's key is a node too
            raise _error(TOO_LARGE, self.get_mark())
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        _check_expanded_size(node)
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.removeprefix(TAG)
        try:
            if kind in ("int", "float") and isinstance(node, yaml.ScalarNode):
                check_digits(node.value)
            return super().construct_object(node, deep)
        except MalformedValue as error:
            raise _error(str(error), node.start_mark) from None
        except (ValueError, LookupError):
            raise _error(f"{node.value!r} is not a valid {kind}", node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else []:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise _error(f"{key.value!r} is set twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(f"{TAG}float", FLOAT, "-+.0123456789")
_Loader.add_constructor(f"{TAG}timestamp", lambda _, node: str(node.value))
