"""Turns nested values and overrides into settings, which are pairs of a dotted key and a value."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hybrid3d.config.keys import KEYS, OPEN_SECTIONS
from hybrid3d.config.limits import MAX_DEPTH, MAX_KEY_LENGTH, shorten
from hybrid3d.config.overrides import MalformedValue, parse_template, parse_text, parse_value
from hybrid3d.config.verl.aliases import canonical
from hybrid3d.errors import InputError

Setting = tuple[str, Any]


def flatten(key: str, value: Any) -> Iterator[Setting]:
    """Yield a setting for each leaf of a nested mapping that stands under `key`."""
    if len(key) > MAX_KEY_LENGTH or key.count(".") >= MAX_DEPTH:
        raise InputError(
            f"{shorten(key)}: a key may have at most {MAX_DEPTH} parts "
            f"and {MAX_KEY_LENGTH} characters"
        )
    if isinstance(value, Mapping) and not _must_stay_whole(key, value):
        for name, inner in value.items():
            yield from flatten(f"{key}.{name}" if key else str(name), inner)
    else:
        yield key, value


def _must_stay_whole(key: str, value: Mapping[Any, Any]) -> bool:
    """Return whether a dict must stay one value, instead of being flattened to dotted keys.

    That is so for the value of a schema key if flattening would lose information: when the dict is
    empty, or has names that contain dots or are not strings.
    """
    if value and all(isinstance(name, str) and "." not in name for name in value):
        return False
    key = canonical(key)
    return key.startswith(OPEN_SECTIONS) or (key in KEYS and f"{key}." not in OPEN_SECTIONS)


def parse_override(argument: str, rename: Callable[[str], str] = str) -> list[Setting]:
    """Parse `a.b=v`, with or without Hydra's `+` or `++`. `~a.b` stands for `a.b=null`."""
    key, equals, text = argument.partition("=")
    if key.startswith("~"):
        return list(flatten(key[1:], None))
    key = key.lstrip("+")
    if not equals or not all(key.split(".")):
        raise InputError(f"{shorten(repr(argument))} is not of the form key=value")
    field = KEYS.get(canonical(rename(key)))
    takes_text = getattr(field, "annotation", 0) in (str, str | None, list[str], float | str)
    try:
        if key.endswith("chat_template") and (takes_text or "{" in text):
            value = parse_template(text)
        else:
            value = parse_text(text) if takes_text else parse_value(text)
    except MalformedValue as error:
        raise InputError(f"{shorten(key)}: {error} (got {shorten(text)})") from None
    return list(flatten(key, value))
