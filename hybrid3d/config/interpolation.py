"""Resolves OmegaConf's `${...}` in the values of settings."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hybrid3d.config.defaults import DERIVED_DEFAULTS
from hybrid3d.config.keys import KEYS, SECTIONS, full, parents
from hybrid3d.config.limits import (
    MAX_DEPTH,
    MAX_EXPANDED_CHARACTERS,
    MAX_EXPANDED_VALUES,
    MAX_KEY_LENGTH,
    shorten,
)
from hybrid3d.config.overrides import (
    INTERPOLATION_OPENING,
    MalformedValue,
    parse_value,
    split_interpolations,
)
from hybrid3d.config.verl.aliases import canonical
from hybrid3d.errors import InputError

MISSING = "???"  # OmegaConf's mark for a value that must be given
_NOT_SET = object()
_MARK = "\0"  # A pair of these encloses an expression that has been left unresolved.


class Resolved(NamedTuple):
    value: Any
    variables: list[str]  # the environment variables that it has been made from


def interpolate(given: Mapping[str, Any], spelt: Mapping[str, str]) -> dict[str, Resolved]:
    """Return the settings with every `${...}` replaced. `spelt` has each key as it was written."""
    resolver = _Resolver(given, spelt)
    resolved = {}
    for key in given:
        resolver.variables = []
        try:
            value = resolver.setting(key, _Place((), (), 0))
        except MalformedValue as error:
            raise InputError(f"{spelt[key]}: {error}") from None
        resolved[key] = Resolved(value, resolver.variables)
    return resolved


def with_references(key: str, given: Mapping[str, Any], spelt: Mapping[str, str]) -> Any:
    """Return a key's value as a file should have it: resolved, except for the environment."""
    return _restore(escape(_ReferenceKeeper(given, spelt).setting(key, _Place((), (), 0))))


def _restore(value: Any) -> Any:
    """Turn each marked expression in nested data back into a `${...}`."""
    if isinstance(value, dict):
        return {name: _restore(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_restore(item) for item in value]
    if not isinstance(value, str):
        return value
    return re.sub(
        rf"(\\*){_MARK}([0-9a-f]+){_MARK}",
        lambda found: f"{found[1]}{found[1]}${{{bytes.fromhex(found[2]).decode()}}}",
        value,
    )


def escape(value: Any, key: str = "") -> Any:
    """Escape each `${` in nested data, so that `interpolate` reads it as literal text."""
    if isinstance(value, dict):
        return {name: escape(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [escape(item, key) for item in value]
    if not isinstance(value, str) or _is_template(key, value):
        return value
    return INTERPOLATION_OPENING.sub(r"\1\1\\${", value)


def _is_template(key: str, text: str) -> bool:
    """Return whether this is a chat template's own text, in which `${` has no special meaning."""
    return key.endswith("chat_template") and not re.fullmatch(r"\$\{[\w. ][^%]*\}", text)


def _halve_backslashes(text: str, before_interpolation: bool) -> str:
    r"""Undo OmegaConf's escapes in literal text: `\${` is `${`, and `\\` before a `${` is `\`."""
    text = INTERPOLATION_OPENING.sub(lambda found: "\\" * (len(found[1]) // 2) + "${", text)
    trailing = len(text) - len(text.rstrip("\\")) if before_interpolation else 0
    return text[: len(text) - trailing // 2]


@dataclass(frozen=True)
class _Place:
    """A value's path in the config, and the chain of `${...}` references that led to it."""

    path: tuple[str, ...]  # as written; relative references start from it
    referrers: tuple[str, ...]  # the keys whose values are being resolved, outermost first
    depth: int

    def inside(self, *names: Any) -> "_Place":
        return replace(self, path=(*self.path, *map(str, names)), depth=self.depth + 1)


class _Resolver:
    """Resolves `${...}` against the settings, and limits the total size of the expansion."""

    def __init__(self, given: Mapping[str, Any], spelt: Mapping[str, str]) -> None:
        self._given, self._spelt = given, spelt
        self._sections = SECTIONS | {section for key in given for section in parents(key)}
        self._values = self._characters = 0
        self.variables: list[str] = []  # those that have been read from the environment

    def setting(self, key: str, place: _Place) -> Any:
        if key in place.referrers:
            raise MalformedValue(f"${{{key}}} refers to itself")
        if self._given[key] == MISSING:
            raise MalformedValue(f"{key} is {MISSING}, so it must be given a value")
        path = tuple(self._spelt[key].split("."))
        return self._resolve(self._given[key], _Place(path, (*place.referrers, key), place.depth))

    def _count(self, value: Any, place: _Place) -> None:
        self._values += 1
        self._characters += len(value) if isinstance(value, str) else 0
        if place.depth > MAX_DEPTH:
            raise MalformedValue(f"values and ${{}} may be nested at most {MAX_DEPTH} deep")
        if self._values > MAX_EXPANDED_VALUES or self._characters > MAX_EXPANDED_CHARACTERS:
            raise MalformedValue(
                f"a config may expand to at most {MAX_EXPANDED_VALUES} values and "
                f"{MAX_EXPANDED_CHARACTERS} characters"
            )

    def _resolve(self, value: Any, place: _Place) -> Any:
        self._count(value, place)
        if isinstance(value, list):
            return [self._resolve(item, place.inside(i)) for i, item in enumerate(value)]
        if isinstance(value, dict):
            self._count("".join(map(str, value)), place)
            return {name: self._resolve(item, place.inside(name)) for name, item in value.items()}
        if not isinstance(value, str) or _is_template(place.path[-1], value):
            return value
        pieces = split_interpolations(value)
        results = [self._evaluate(piece[2:-1].strip(), place.inside()) for piece in pieces[1::2]]
        if pieces[::2] == ["", ""]:
            return results[0]  # an interpolation that is the whole value keeps its type
        pieces[1::2] = map(str, results)
        pieces[:-1:2] = [_halve_backslashes(piece, True) for piece in pieces[:-1:2]]
        pieces[-1] = _halve_backslashes(pieces[-1], False)
        return "".join(pieces)

    def _evaluate(self, expression: str, place: _Place) -> Any:
        """Return the value of what stands between `${` and `}`."""
        self._count(expression, place)
        if call := re.fullmatch(r"([\w.-]++)\s*+:(.*)", expression, re.DOTALL):
            return self._call(call[1], call[2], place)
        value = self._look_up(str(self._resolve(expression, place)), place)
        if value is _NOT_SET:
            raise MalformedValue(f"${{{shorten(expression)}}} is not set")
        return value

    def _call(self, resolver: str, text: str, place: _Place) -> Any:
        if resolver not in ("oc.env", "oc.select", "oc.decode"):
            raise MalformedValue(
                f"the resolver {shorten(resolver)} is not supported; "
                "oc.env, oc.select and oc.decode are"
            )
        empty_default = "''" if text.endswith(",") and not text.endswith("\\,") else ""
        arguments = parse_value(f"[{text}{empty_default}]")
        if not 1 <= len(arguments) <= (1 if resolver == "oc.decode" else 2):
            raise MalformedValue(f"{resolver} does not take {len(arguments)} arguments")
        first = self._resolve(arguments[0], place)
        if resolver == "oc.decode":
            return self._resolve(parse_value(first), place) if isinstance(first, str) else first
        if resolver == "oc.env":
            value = os.environ.get(str(first), _NOT_SET)
            self._count(value, place)
            if value is not _NOT_SET:
                self.variables.append(str(first))
        else:
            value = self._look_up(str(first), place, or_default=True)
        if value is not _NOT_SET:
            return value
        if len(arguments) == 2:
            return self._resolve(arguments[1], place)
        if resolver == "oc.env":
            raise MalformedValue(f"the environment variable {shorten(first)} is not set")
        return None

    def _look_up(self, name: str, place: _Place, or_default: bool = False) -> Any:
        """Return the value of a key such as `a.b`, `a.b[0]` or `..b`, or else `_NOT_SET`."""
        path = re.sub(r"\[([^\[\]]++)\]", r".\1", name.lstrip(".")).lstrip(".")
        levels_up = len(name) - len(name.lstrip("."))
        if len(name) > MAX_KEY_LENGTH or not re.fullmatch(r"[^\s.:(){}\[\]]+(\.[^\s.:]+)*", path):
            raise MalformedValue(f"${{{shorten(name)}}} does not name a key")
        if levels_up:
            if levels_up > len(place.path):
                return _NOT_SET
            path = ".".join([*place.path[:-levels_up], path])
        key = canonical(path)
        if key in self._sections:
            raise MalformedValue(f"${{{shorten(name)}}} is a section; name one of its keys")
        if or_default and self._given.get(key) == MISSING:
            return _NOT_SET
        for holder in key, *reversed(parents(key)):
            if holder in self._given or holder in KEYS:
                return _item(self._value_of(holder, place), key.removeprefix(holder).split(".")[1:])
        return None if key in self._spelt else _NOT_SET

    def _value_of(self, key: str, place: _Place) -> Any:
        if key in self._given:
            return self.setting(key, place)
        if key not in DERIVED_DEFAULTS:
            return KEYS[key].get_default(call_default_factory=True)
        rule = DERIVED_DEFAULTS[key]  # a rule that is a function needs the finished config
        return self._value_of(full(rule), place) if isinstance(rule, str) else _NOT_SET


class _ReferenceKeeper(_Resolver):
    """Resolves all but the expressions that read the environment, which it marks instead."""

    def _evaluate(self, expression: str, place: _Place) -> Any:
        resolver = _Resolver(self._given, self._spelt)
        value = resolver._evaluate(expression, place)
        if not resolver.variables:
            return value
        if re.fullmatch(r"[\w.\[\]]+", expression):  # The key that it names may not be written.
            with suppress(MalformedValue):
                return super()._evaluate(expression, place)
        if re.match(r"oc\.env\s*:", expression) and value == os.environ[resolver.variables[-1]]:
            expression = f"oc.env:{resolver.variables[-1]}"  # Its default may be a secret too.
        return _MARK + expression.encode().hex() + _MARK  # In hex, `escape` leaves it alone.


def _item(value: Any, names: list[str]) -> Any:
    """Return the item of nested lists and dicts that the names lead to, or else `_NOT_SET`."""
    for name in names:
        if isinstance(value, list | tuple):
            value = dict(enumerate(value))
        if not isinstance(value, dict):
            return _NOT_SET
        value = {str(key): item for key, item in value.items()}.get(name, _NOT_SET)
    return value
