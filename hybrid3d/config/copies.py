"""Makes copies of a config with other values, since a config itself is frozen.

A copy shares its unchanged sections with the original. Its new values are not validated.
"""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from functools import cache
from operator import attrgetter
from typing import Any

from hybrid3d.config.schema import Config, Section

Rule = Callable[[Config], Any]


def with_given(config: Config, values: Mapping[str, Any]) -> Config:
    """Return a copy with these values by dotted key, as if the user had set them."""
    draft = _Draft(config)
    for key, value in values.items():
        section, name = draft.put(key, value)
        section.model_fields_set.add(name)
    return draft.config


def with_resolved(config: Config, values: Mapping[str, Any]) -> Config:
    """Return a copy with these values by dotted key. A key that was left out still counts so."""
    draft = _Draft(config)
    for key, value in values.items():
        draft.put(key, value)
    return draft.config


def with_derived(config: Config, rules: Iterable[tuple[str, Rule]]) -> Config:
    """Do as `with_resolved` does, with values from rules, each of which sees those before it."""
    draft = _Draft(config)
    for key, rule in rules:
        value = rule(draft.config)
        if value != _getter(key)(draft.config):  # The planner's search changes few in each copy.
            draft.put(key, value)
    return draft.config


class _Draft:
    """A config that nothing else refers to yet. It copies a section before it first changes it."""

    def __init__(self, config: Config) -> None:
        self.config = copy(config)
        self._copied: dict[str, Section] = {"": self.config}

    def put(self, key: str, value: Any) -> tuple[Section, str]:
        """Set a key, and return its section and its name there."""
        path, name = _split(key)
        section = self._own_section(path)
        vars(section)[name] = value
        return section, name

    def _own_section(self, path: str) -> Section:
        if path not in self._copied:
            outer_path, name = _split(path)
            outer = vars(self._own_section(outer_path))
            outer[name] = copy(outer[name])
            self._copied[path] = outer[name]
        return self._copied[path]


_getter = cache(attrgetter)


@cache
def _split(key: str) -> tuple[str, str]:
    path, _, name = key.rpartition(".")
    return path, name
