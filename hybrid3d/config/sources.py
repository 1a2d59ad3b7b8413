"""Merges a command line's config files and overrides into one value per key."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

from hybrid3d.config.defaults import is_auto
from hybrid3d.config.interpolation import MISSING, interpolate
from hybrid3d.config.keys import KEYS, OPEN_SECTIONS, SECTIONS, parents
from hybrid3d.config.limits import MAX_EXPANDED_VALUES
from hybrid3d.config.secrets import find_secrets
from hybrid3d.config.settings import Setting, parse_override
from hybrid3d.config.verl.aliases import canonical
from hybrid3d.config.verl.hydra import as_strategy, read_config, take_flags
from hybrid3d.errors import InputError

SECTION_REFERENCE = re.compile(r"\$\{(?:oc\.select:)?([\w.]+)[,}]")
# For these keys null does not ask for the default: it turns off something that is on by default.
NULL_IS_OFF = (
    "algorithm.rollout_correction.rollout_is",
    "trainer.v1.sampler.max_off_policy_threshold",
)


class Merged(NamedTuple):
    """What the user has set, by the schema's names for the keys."""

    given: dict[str, Any]  # each key's last value
    spelt: dict[str, str]  # each key as it was written; it also has those that were set to null
    notices: list[str]  # about values that another spelling of the same key has replaced
    references: dict[str, Any]  # see `Config.references`


def read_settings(
    arguments: Sequence[str], rename: Callable[[str], str] = str, without_secrets: bool = False
) -> Merged:
    """Read `[CONFIG.yaml] [key=value ...]`, and resolve every `${...}`.

    `without_secrets` leaves out the keys that need the environment, or whose value is hidden.
    """
    settings: Iterable[Setting] = starmap(as_strategy, _read(arguments, rename))
    if without_secrets:
        settings = [(key, value) for key, value in settings if not _needs_a_secret(value)]
    merged = _merge(settings, rename)
    _expand_section_references(merged)
    resolved = interpolate(merged.given, merged.spelt)
    references = find_secrets(resolved, merged.given, merged.spelt)
    given = {
        key: value for key, (value, _) in resolved.items() if not _asks_for_default(key, value)
    }
    return merged._replace(given=given, references=references)


def _needs_a_secret(value: Any) -> bool:
    return value == MISSING or re.search(r"\$\{\s*oc\.", str(value)) is not None


def _read(arguments: Sequence[str], rename: Callable[[str], str]) -> Iterator[Setting]:
    named, arguments = take_flags(arguments)
    yield from named
    for position, argument in enumerate(arguments):
        if position == 0 and "=" not in argument and not re.match(r"~\w", argument):
            yield from read_config(Path(os.path.expanduser(argument)))
        else:
            yield from parse_override(argument, rename)


def _merge(settings: Iterable[Setting], rename: Callable[[str], str]) -> Merged:
    """Keep the last value of each key. A null removes a key, or all keys of a section."""
    given, spelt, overruled = dict[str, Any](), dict[str, str](), []
    sections = set[str]()
    for written, value in settings:
        key = canonical(rename(written))
        if value == "auto" and is_auto(key):
            value = None
        if key in given and spelt[key] != written and given[key] != value:
            overruled.append(f"no effect ({written} is the same key, and wins): {spelt[key]}")
        deleted = value is None and key in given
        if value is None:
            inside = [k for k in spelt if k.startswith(f"{key}.")] if key in sections else []
            sections.discard(key)
            for gone in key, *inside:
                given.pop(gone, None)
                spelt.pop(gone, None)
        sections.update(parents(key))
        undoes_an_override = deleted and ".override_config." in key
        if value is not None or (_keeps_null(key) and not undoes_an_override):
            given[key] = value
        if key in given or not deleted:
            spelt[key] = written
    return Merged(given, spelt, overruled, {})


def _expand_section_references(merged: Merged) -> None:
    """Give a section that is set to `${another.section}` a reference to each key set there."""
    given, spelt = merged.given, merged.spelt
    members = defaultdict(list)
    for key in given:
        for section in parents(key):
            members[section].append(key.removeprefix(section))
    for key, value in list(given.items()):
        if not isinstance(value, str) or key in KEYS or key.startswith(OPEN_SECTIONS):
            continue
        named = map(canonical, SECTION_REFERENCE.findall(value))  # `oc.select` may name several.
        if section := next((each for each in named if each in members or each in SECTIONS), ""):
            if len(given) + len(members[section]) > MAX_EXPANDED_VALUES:
                raise InputError(f"a config may expand to at most {MAX_EXPANDED_VALUES} values")
            del given[key]
            for rest in members[section]:
                given.setdefault(key + rest, f"${{{section}{rest}}}")
                spelt.setdefault(key + rest, spelt[key] + rest)


def _keeps_null(key: str) -> bool:
    return key in NULL_IS_OFF or key.startswith(OPEN_SECTIONS)


def _asks_for_default(key: str, value: Any) -> bool:
    """Return whether the value, which may have come from a `${}`, is null or `auto`."""
    if _keeps_null(key):
        return False
    return value is None or (value == "auto" and is_auto(key))
