"""Reading settings from a YAML file and from Hydra-style overrides, as flat dotted keys."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from hybrid3d.config.spellings import OPEN_SECTIONS, canonical
from hybrid3d.errors import InputError

MAX_FILE_BYTES = 2**20
MAX_KEYS = 10_000  # YAML's anchors can make a small file expand without bound
INTEGER = r"[-+]?\d+(_\d+)*"
FLOAT = r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?"
WORDS = {"true": True, "false": False, "null": None}

Setting = tuple[str, Any]


class _Loader(yaml.SafeLoader):
    """Reads 1e-6 as a number and dates as text, and refuses a key that stands twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"{key.value!r} is set twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(f"^{FLOAT}$"), "-+.0123456789")
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _must_stay_whole(key: str, value: Mapping[Any, Any]) -> bool:
    """An argument for the user's own code, which dotted keys could not give back."""
    plain = value and all(isinstance(name, str) and "." not in name for name in value)
    return not plain and canonical(key).startswith(OPEN_SECTIONS)


def flatten(key: str, value: Any) -> Iterator[Setting]:
    if isinstance(value, Mapping) and not _must_stay_whole(key, value):
        for name, inner in value.items():
            yield from flatten(f"{key}.{name}" if key else str(name), inner)
    else:
        yield key, value


def _count_values(value: Any, room: int) -> int:
    """How many values there are in nested data; stops counting once there is no more room."""
    count = 1
    if isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            if count > room:
                break
            count += _count_values(inner, room - count)
    return count


def _odd_space(path: Path) -> str:
    return "; the file has a non-breaking space" * ("\u00a0".encode() in path.read_bytes())


def read_yaml(path: Path) -> list[Setting]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path}: a config file may have at most {MAX_FILE_BYTES} bytes")
        tree = yaml.load(path.read_bytes(), _Loader)  # from bytes, PyYAML honours a BOM
        too_many = _count_values(tree, MAX_KEYS) > MAX_KEYS
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise InputError(f"{path}, line {line}: {error.problem}{_odd_space(path)}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: not readable as UTF-8 YAML: {error}") from error
    if too_many:
        raise InputError(f"{path}: a config file may have at most {MAX_KEYS} values")
    if not isinstance(tree, dict | None):
        raise InputError(f"{path}: expected `key: value` lines")
    return list(flatten("", tree or {}))


def _split(text: str, separator: str) -> list[str]:
    """Split at the separators that stand outside quotes and brackets."""
    parts, depth = [""], 0
    for token in re.findall(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|.""", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == separator and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    return parts


def parse_value(text: str) -> Any:
    """An override's value: a number, true, false, null, 'text', [a, list], {a: dict} or text."""
    text = text.strip()
    ends, inside = text[:1] + text[1:][-1:], text[1:-1]
    if ends in ("''", '""'):
        return inside.replace("\\" + text[0], text[0])
    if ends == "[]":
        return [parse_value(item) for item in _split(inside, ",") if item.strip()]
    if ends == "{}" and not text.startswith(("{%", "{{")):  # those begin a chat template
        pairs = [_split(item, ":") for item in _split(inside, ",") if item.strip()]
        if all(len(pair) > 1 for pair in pairs):
            return {str(parse_value(name)): parse_value(":".join(rest)) for name, *rest in pairs}
    if re.fullmatch(INTEGER, text):
        return int(text)
    if re.fullmatch(FLOAT, text):
        return float(text)
    return WORDS.get(text.lower(), text)


def parse_override(argument: str) -> list[Setting]:
    """`a.b=v`, with or without Hydra's `+` or `++`; `~a.b` goes back to the default."""
    key, equals, text = argument.partition("=")
    if key.startswith("~"):
        return [(key[1:], None)]
    if not equals or not key.lstrip("+"):
        raise InputError(f"{argument!r} is not of the form key=value")
    return list(flatten(key.lstrip("+"), parse_value(text)))
