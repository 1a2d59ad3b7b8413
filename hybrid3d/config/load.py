"""From a YAML file and overrides to a checked Config."""

import difflib
import os
import re
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hybrid3d.config import spellings
from hybrid3d.config.schema import Config, leaves
from hybrid3d.config.sources import parse_override, parse_value, read_yaml
from hybrid3d.config.spellings import full, matches
from hybrid3d.errors import InputError

KEYS = leaves()
OPEN_SECTIONS = tuple(f"{key}." for key, field in KEYS.items() if field.default == {})
REFERENCE = re.compile(r"\$\{([^${}]+)\}")


def load_config(arguments: Sequence[str], notices: list[str] | None = None) -> Config:
    """Read `[CONFIG.yaml] [key=value ...]`. Keys that have no effect are added to `notices`."""
    settings = []
    for position, argument in enumerate(arguments):
        if position == 0 and "=" not in argument and not argument.startswith("~"):
            settings += read_yaml(Path(argument).expanduser())
        else:
            settings += parse_override(argument)

    given: dict[str, Any] = {}
    for written, value in settings:
        key = _canonical(written)
        if value is None:  # back to the default, for a whole section too
            given = {k: v for k, v in given.items() if not f"{k}.".startswith(f"{key}.")}
        if value is not None or key.startswith(OPEN_SECTIONS):
            given[key] = value
    given = {key: _interpolate(value, given, (key,)) for key, value in given.items()}

    known = {k: v for k, v in given.items() if k in KEYS or k.startswith(OPEN_SECTIONS)}
    unused = {k: why for k, v in given.items() if k not in known and (why := _why_unused(k, v))}
    config = _build(known)
    for key, value in known.items():
        if value != getattr(KEYS.get(key), "default", None):
            reasons = (
                why for keys, rule, why in spellings.IDLE if matches(key, keys) and rule(config)
            )
            unused[key] = next(reasons, "")
    if notices is not None:
        for reason in dict.fromkeys(filter(None, unused.values())):
            keys = ", ".join(key for key in unused if unused[key] == reason)
            notices.append(f"no effect ({reason}): {keys}")
    return config


def _canonical(key: str) -> str:
    for other, own in spellings.ALIASES.items():
        if f"{key}.".startswith(f"{full(other)}."):
            return full(own) + key.removeprefix(full(other))
    return key


def _interpolate(value: Any, given: dict[str, Any], path: tuple[str, ...]) -> Any:
    """Fill in `${other.key}` and `${oc.env:NAME,default}`. `path`: the keys that led here."""

    def look_up(name: str) -> Any:
        if name.startswith("oc.env:"):
            variable, comma, default = name.removeprefix("oc.env:").partition(",")
            if variable not in os.environ and not comma:
                raise InputError(f"{path[-1]}: the environment variable {variable} is not set")
            return os.environ.get(variable, parse_value(default))
        key = _canonical(name)
        if key in path:
            raise InputError(f"{path[0]}: ${{{name}}} refers to itself")
        if key in given:
            return _interpolate(given[key], given, (*path, key))
        if key not in KEYS or KEYS[key].default is None:
            raise InputError(f"{path[-1]}: ${{{name}}} is not set")
        return KEYS[key].default

    if isinstance(value, list):
        return [_interpolate(item, given, path) for item in value]
    if not isinstance(value, str) or path[-1].endswith("chat_template"):
        return value
    if whole := REFERENCE.fullmatch(value):
        return look_up(whole[1])
    return REFERENCE.sub(lambda found: str(look_up(found[1])), value)


def _why_unused(key: str, value: Any) -> str:
    """For a key outside the schema: why it has no effect, or "" if its wish is met anyway."""
    if any(matches(key, keys) and value == usual for keys, usual in spellings.ALWAYS.items()):
        return ""
    for keys, feature in spellings.REFUSED.items():
        if matches(key, keys) and value:
            raise InputError(f"{key}={value}: hybrid3d does not support {feature}")
    for keys, reason in spellings.NO_EFFECT.items():
        if matches(key, keys):
            return reason
    if any(name.startswith(f"{key}.") for name in KEYS):
        raise InputError(f"{key} is a section and takes no value of its own (got {value!r})")
    same_ending = [name for name in KEYS if name.endswith(f".{key}")]
    nearest = same_ending or difflib.get_close_matches(key, KEYS, n=1, cutoff=0)
    raise InputError(f"unknown key {key}; did you mean {nearest[0]}?")


def _build(settings: dict[str, Any]) -> Config:
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
            if not isinstance(node, dict):
                raise InputError(f"{key}: {section} is also set to a plain value")
        node[name] = value
    try:
        config = Config.model_validate(tree)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(part for part in first["loc"] if isinstance(part, str))
        problem = first["msg"].removeprefix("Value error, ").replace("Input ", "", 1)
        raise InputError(f"{key}: {problem} (got {first['input']!r})") from None
    for key, rule in spellings.FOLLOWS.items():
        if full(key) not in settings:
            section, _, name = full(key).rpartition(".")
            value = attrgetter(full(rule))(config) if isinstance(rule, str) else rule[1](config)
            setattr(attrgetter(section)(config), name, value)
    return config
