"""Each `${...}` in the settings is resolved here, with verl's aliases and the schema's defaults."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hybrid3d.config.defaults import DERIVED_DEFAULTS
from hybrid3d.config.escapes import escape, is_template, protect, restore, unescape
from hybrid3d.config.keys import KEYS, SECTIONS, full, parents
from hybrid3d.config.limits import (
    MAX_DEPTH,
    MAX_EXPANDED_CHARACTERS,
    MAX_EXPANDED_VALUES,
    MAX_KEY_LENGTH,
    MAX_REFERENCE_CHARACTERS,
    shorten,
)
from hybrid3d.config.overrides import MalformedValue, split_interpolations
from hybrid3d.config.resolvers import NOT_SET
from hybrid3d.config.verl.aliases import canonical
from hybrid3d.errors import InputError
from hybrid3d.masking import environment_reference

MISSING = "???"  # OmegaConf's mark for a value that must be given


class Resolved(NamedTuple):
    value: Any
    variables: list[str]  # the environment variables that it has been made from


def interpolate(given: Mapping[str, Any], spelt: Mapping[str, str]) -> dict[str, Resolved]:
    """Return the settings with every `${...}` replaced. `spelt` has each key as it was written."""
    expansion = _Expansion(given, spelt)
    resolved = {}
    for key in given:
        expansion.variables = []
        try:
            value = _Scope(expansion).setting(key)
        except MalformedValue as error:
            raise InputError(f"{spelt[key]}: {error}") from None
        resolved[key] = Resolved(value, expansion.variables)
    return resolved


def with_references(key: str, given: Mapping[str, Any], spelt: Mapping[str, str]) -> Any:
    """Return a key's value as a file should have it: resolved, except for the environment."""
    scope = _ReferenceKeeper(_Expansion(given, spelt))
    return restore(escape(scope.setting(key)))


class _Expansion:
    """This holds the settings, and limits how much work their references may cause."""

    def __init__(self, given: Mapping[str, Any], spelt: Mapping[str, str]) -> None:
        self.given = given
        self.spelt = spelt
        self.variables: list[str] = []  # those that have been read from the environment
        self.members: dict[str, dict[str, None]] = {section: {} for section in SECTIONS}
        for key in given:  # Each section gets the names that are set in it, in their order.
            for section, name in zip(parents(key), key.split(".")[1:], strict=True):
                self.members.setdefault(section, {})[name] = None
        self._values = 0
        self._characters = 0
        self._reference_characters = 0

    def count(self, value: Any) -> None:
        self._values += 1
        if isinstance(value, str):
            self._characters += len(value)
        if self._values > MAX_EXPANDED_VALUES or self._characters > MAX_EXPANDED_CHARACTERS:
            raise MalformedValue(
                f"a config may expand to at most {MAX_EXPANDED_VALUES} values and "
                f"{MAX_EXPANDED_CHARACTERS} characters"
            )

    def count_reference(self, reference: str) -> None:
        self._reference_characters += len(reference)
        if self._reference_characters > MAX_REFERENCE_CHARACTERS:
            raise MalformedValue(
                f"a config may expand to at most {MAX_REFERENCE_CHARACTERS} characters of ${{}}"
            )


@dataclass(frozen=True)
class _Scope:
    """This is a value's place in the config, with the chain of references that has led to it."""

    expansion: _Expansion
    path: tuple[str, ...] = ()  # as written; relative references start from it
    referrers: tuple[str, ...] = ()  # the keys whose values are being resolved, outermost first
    depth: int = 0

    def setting(self, key: str) -> Any:
        """Return the resolved value of a key that the user has set."""
        value = self.expansion.given[key]
        if key in self.referrers:
            raise MalformedValue(f"${{{key}}} refers to itself")
        if value == MISSING:
            raise MalformedValue(f"{key} is {MISSING}, so it must be given a value")
        path = tuple(self.expansion.spelt[key].split("."))
        return replace(self, path=path, referrers=(*self.referrers, key)).resolve(value)

    def resolve(self, value: Any) -> Any:
        """Return nested data with each `${...}` in it replaced."""
        self.expansion.count(value)
        if isinstance(value, list):
            return [self._inside(index).resolve(item) for index, item in enumerate(value)]
        if isinstance(value, dict):
            self.expansion.count("".join(map(str, value)))
            return {name: self._inside(name).resolve(item) for name, item in value.items()}
        if not isinstance(value, str) or is_template(self.path[-1], value):
            return value
        return self._resolve_text(value)

    def look_up(self, name: str, or_default: bool = False) -> Any:
        """Return the value of a key such as `a.b`, `a.b[0]` or `..b`, or else `NOT_SET`."""
        given = self.expansion.given
        key = self._key_of(name)
        if key is None:
            return NOT_SET
        if key in self.expansion.members:
            raise MalformedValue(f"${{{shorten(name)}}} is a section; name one of its keys")
        if or_default and given.get(key) == MISSING:
            return NOT_SET
        for holder in key, *reversed(parents(key)):
            if holder in given or holder in KEYS:
                names = key.removeprefix(holder).split(".")[1:]
                return _item(self._value_of(holder), names)
        return None if key in self.expansion.spelt else NOT_SET

    def names_in(self, section: str) -> list[Any]:
        """Return the names that are set in a section, or those of a dict."""
        key = self._key_of(section)
        if key in self.expansion.members:
            names = list(self.expansion.members[key])
        elif isinstance(value := self.look_up(section), dict):
            names = list(value)
        else:
            raise MalformedValue(f"{shorten(section)} is neither a section nor a dict")
        for name in names:
            self.expansion.count(name)
        return names

    def environment(self, variable: str) -> Any:
        """Return a variable's value, or else `NOT_SET`, and note that it has been read."""
        if variable not in os.environ:
            return NOT_SET
        self.expansion.count(os.environ[variable])
        self.expansion.variables.append(variable)
        return os.environ[variable]

    def evaluate(self, reference: str) -> Any:
        """Return the value of one `${...}`."""
        from hybrid3d.config.grammar import evaluate  # Most configs need not wait for OmegaConf.

        scope = self._deeper(_nesting(reference))
        self.expansion.count_reference(reference)
        return evaluate(reference, scope)

    def _resolve_text(self, text: str) -> Any:
        pieces = split_interpolations(text)
        literals = pieces[::2]
        values = [self.evaluate(reference) for reference in pieces[1::2]]
        if literals == ["", ""]:
            return values[0]  # A reference that is the whole value keeps its type.
        parts = []
        for literal, value in zip(literals[:-1], values, strict=True):
            parts += [unescape(literal, before_reference=True), str(value)]
        parts.append(unescape(literals[-1], before_reference=False))
        return "".join(parts)

    def _inside(self, name: Any) -> "_Scope":
        return replace(self._deeper(1), path=(*self.path, str(name)))

    def _deeper(self, levels: int) -> "_Scope":
        if self.depth + levels > MAX_DEPTH:
            raise MalformedValue(f"values and ${{}} may be nested at most {MAX_DEPTH} deep")
        return replace(self, depth=self.depth + levels)

    def _key_of(self, name: str) -> str | None:
        """Return the schema's spelling of a reference's key, or None if it lies above the root."""
        path = re.sub(r"\[([^\[\]]++)\]", r".\1", name.lstrip(".")).lstrip(".")
        levels_up = len(name) - len(name.lstrip("."))
        if len(name) > MAX_KEY_LENGTH or not re.fullmatch(r"[^\s.:(){}\[\]]+(\.[^\s.:]+)*", path):
            raise MalformedValue(f"${{{shorten(name)}}} does not name a key")
        if levels_up > len(self.path):
            return None
        if levels_up:
            path = ".".join([*self.path[:-levels_up], path])
        return canonical(path)

    def _value_of(self, key: str) -> Any:
        if key in self.expansion.given:
            return self.setting(key)
        if key not in DERIVED_DEFAULTS:
            return KEYS[key].get_default(call_default_factory=True)
        rule = DERIVED_DEFAULTS[key]  # A rule that is a function needs the finished config.
        return self._value_of(full(rule)) if isinstance(rule, str) else NOT_SET


class _ReferenceKeeper(_Scope):
    """This resolves all but the references that read the environment, which it protects instead."""

    def evaluate(self, reference: str) -> Any:
        expansion = _Expansion(self.expansion.given, self.expansion.spelt)
        value = _Scope(expansion, self.path, self.referrers, self.depth).evaluate(reference)
        if not expansion.variables:
            return value
        if re.fullmatch(r"\$\{\s*[\w.\[\]]+\s*\}", reference):  # Its key may not be written.
            with suppress(MalformedValue):
                return super().evaluate(reference)
        variable = expansion.variables[-1]
        if re.match(r"\$\{\s*oc\.env\s*:", reference) and value == os.environ[variable]:
            reference = environment_reference(variable)  # Its default may be a secret too.
        return protect(reference)


def _nesting(reference: str) -> int:
    """Return how deep a reference's brackets go, which OmegaConf's parser does not limit."""
    depth = 0
    deepest = 1
    for bracket in re.findall(r"[\[\]{}]", reference):
        depth += 1 if bracket in "[{" else -1
        deepest = max(deepest, depth)
    return deepest


def _item(value: Any, names: list[str]) -> Any:
    """Return the item of nested lists and dicts that the names lead to, or else `NOT_SET`."""
    for name in names:
        if isinstance(value, list | tuple):
            from_the_end = dict(enumerate(value, start=-len(value)))
            value = dict(enumerate(value)) | from_the_end
        if not isinstance(value, dict):
            return NOT_SET
        value = {str(key): item for key, item in value.items()}.get(name, NOT_SET)
    return value
