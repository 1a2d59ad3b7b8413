"""From a YAML file and overrides to a checked Config."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import attrgetter, getitem
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from hybrid3d.config import effects, spellings
from hybrid3d.config.hydra import read_config, take_flags
from hybrid3d.config.interpolation import escape, interpolate
from hybrid3d.config.limits import MAX_MESSAGE_LENGTH, MAX_UNKNOWN_KEYS, shorten
from hybrid3d.config.overrides import MalformedValue, parse_scalar
from hybrid3d.config.schema import Config
from hybrid3d.config.sources import Setting, parse_override
from hybrid3d.config.spellings import (
    KEYS,
    OPEN_SECTIONS,
    SECTIONS,
    canonical,
    full,
    matches,
    parents,
)
from hybrid3d.config.vllm_arguments import check_vllm_arguments
from hybrid3d.errors import InputError


def load_config(arguments: Sequence[str], notices: list[str] | None = None) -> Config:
    """Read `[CONFIG.yaml] [key=value ...]`. Keys that have no effect are added to `notices`."""
    given, spelt, overruled = _merge(_read(arguments))
    given = {k: v for k, v in interpolate(given, spelt).items() if not _asks_for_default(k, v)}
    removed = [key for key in spelt if key not in given]

    known = {k: v for k, v in given.items() if k in KEYS or k.startswith(OPEN_SECTIONS)}
    others = {key: _typed(value) for key, value in given.items() if key not in known}
    reasons = {key: _why_unused(key, value) for key, value in others.items()}
    reasons |= {key: None for key in removed if not _exists(key)}
    if unknown := [key for key, reason in reasons.items() if reason is None]:
        lines = [_unknown(key, spelt[key]) for key in unknown[:MAX_UNKNOWN_KEYS]]
        if len(unknown) > len(lines):
            lines.append(f"and {len(unknown) - len(lines)} more unknown keys")
        raise InputError("\n".join(lines))
    with as_written(spelt):
        config = _build(known)
    config.spelt.update(spelt)
    for key in sorted(spelt.keys() - known.keys()):
        _check_value(key, others.get(key), config)
    reasons |= {key: _why_idle(key, config) for key in known}
    reasons |= check_vllm_arguments(config.rollout.engine_kwargs.vllm)
    reasons |= _check_loggers(config)
    if notices is not None:
        for reason in dict.fromkeys(filter(None, reasons.values())):
            keys = ", ".join(spelt.get(key, key) for key in reasons if reasons[key] == reason)
            notices.append(f"no effect ({reason}): {keys}")
        notices += overruled
        notices += [text for rule, text in effects.ODDITIES if rule(config)]
    return config


def _merge(settings: Iterable[Setting]) -> tuple[dict[str, Any], dict[str, str], list[str]]:
    """The last value of each key, and its spelling; notices of other spellings that have lost."""
    given, spelt, overruled = dict[str, Any](), dict[str, str](), []
    sections = set[str]()
    for written, value in settings:
        key = canonical(written)
        if value == "auto" and matches(key, spellings.AUTO):
            value = None
        if key in given and spelt[key] != written and given[key] != value:
            overruled.append(f"no effect ({written} is the same key, and wins): {spelt[key]}")
        deleted = value is None and key in given
        if value is None:  # back to the default, for a whole section too
            inside = [k for k in spelt if k.startswith(f"{key}.")] if key in sections else []
            sections.discard(key)
            for gone in key, *inside:
                given.pop(gone, None)
                spelt.pop(gone, None)
        sections.update(parents(key))
        if value is not None or key.startswith(OPEN_SECTIONS):
            given[key] = value
        if key in given or not deleted:
            spelt[key] = written
    return given, spelt, overruled


def _asks_for_default(key: str, value: Any) -> bool:
    """Return whether the value, which may have come from a `${}`, is null or `auto`."""
    if key.startswith(OPEN_SECTIONS):
        return False
    return value is None or (value == "auto" and matches(key, spellings.AUTO))


def _typed(value: Any) -> Any:
    """Read text such as "0" or "false", as from an environment variable, as the schema would."""
    try:
        return parse_scalar(value) if isinstance(value, str) else value
    except MalformedValue:
        return value


@contextmanager
def as_written(spelt: Mapping[str, str]) -> Iterator[None]:
    """Errors raised inside name each key as the user has spelt it."""
    try:
        yield
    except InputError as error:
        message = shorten(error, MAX_MESSAGE_LENGTH)
        message = re.sub(r"\w+(\.\w+)+", lambda key: spelt.get(key[0], key[0]), message)
        raise InputError(message) from None


def dump_config(config: Config) -> str:
    """YAML that loads as this config. Derived values are comments, so they can still follow."""
    tree, comments = escape(config.model_dump(mode="json")), ["\n# Left out, and so derived:"]
    for key in map(full, [*spellings.FOLLOWS, "@model.dtype"]):
        section, _, name = key.rpartition(".")
        if name not in attrgetter(section)(config).model_fields_set:
            value = reduce(getitem, section.split("."), tree).pop(name)
            comments.append(f"# {key}: {json.dumps(value)}")
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True) + "\n".join(comments) + "\n"


def _read(arguments: Sequence[str]) -> Iterator[Setting]:
    named, arguments = take_flags(arguments)
    yield from named
    for position, argument in enumerate(arguments):
        if position == 0 and "=" not in argument and not re.match(r"~\w", argument):
            yield from read_config(Path(os.path.expanduser(argument)))
        else:
            yield from parse_override(argument)


def _why_unused(key: str, value: Any) -> str | None:
    """For a key outside the schema: why it has no effect; "" if it is met, None if unknown."""
    if key.partition(".")[0] not in (*Config.model_fields, *effects.OTHER_SECTIONS):
        return None
    for keys, neutral in effects.SAMPLING_KEYS.items():
        if matches(key, keys):
            if value is None or value in neutral:
                return ""
            raise InputError(
                f"{shorten(key)}={shorten(value)}: hybrid3d does not support "
                "sampling parameters other than temperature, top_p and top_k"
            )
    if any(matches(key, keys) and value in usual for keys, usual in effects.ALWAYS.items()):
        return ""
    reason = next((why for keys, why in effects.NO_EFFECT.items() if matches(key, keys)), None)
    for keys, feature in effects.REFUSED.items():
        if matches(key, keys) and value is None:
            return reason or ""
        if matches(key, keys) and (value or not reason):
            raise InputError(
                f"{shorten(key)}={shorten(value)}: hybrid3d does not support {feature}"
            )
    if value is not None and key in SECTIONS:
        raise InputError(
            f"{key} is a section and takes no value of its own (got {shorten(repr(value))})"
        )
    return reason


def _check_value(key: str, value: Any, config: Config) -> None:
    for keys, (passes, feature) in effects.ONLY_IF.items():
        if matches(key, keys):
            if passes(config, value):
                return
            raise InputError(
                f"{shorten(key)}={shorten(value)}: hybrid3d does not support {feature}"
            )


def _why_idle(key: str, config: Config) -> str:
    if key in KEYS and attrgetter(key)(config) == KEYS[key].default:
        return ""
    rules = (why for keys, rule, why in effects.IDLE if matches(key, keys) and rule(config))
    return next(rules, "")


def _exists(key: str) -> bool:
    ours = key.startswith(OPEN_SECTIONS) or key in KEYS or key in SECTIONS
    return ours or any(_why_unused(name, None) is not None for name in (key, f"{key}.any"))


def _unknown(key: str, written: str) -> str:
    def likeness(name: str) -> float:
        """Of the last words mostly, since long keys share most of the rest."""
        short = [each.removeprefix(full("@")) for each in (shorten(key), name)]
        pairs = [each.rpartition(".")[2] for each in short], short
        return sum(difflib.SequenceMatcher(None, a, b).ratio() for a, b in pairs)

    others = (full(name) for name in spellings.ALIASES if canonical(full(name)) in KEYS)
    nearest = max([*KEYS, *others], key=likeness)
    hint = f"did you mean {nearest}?" if likeness(nearest) > 1.6 else f"the nearest is {nearest}"
    return f"unknown key {shorten(written)}; {hint}"


def _check_loggers(config: Config) -> dict[str, str]:
    others = [name for name in config.trainer.logger if name not in effects.LOGGERS]
    if unknown := [name for name in others if name not in effects.OTHER_LOGGERS]:
        raise InputError(
            f"trainer.logger: {shorten(repr(unknown[0]))} is not console, tensorboard or wandb"
        )
    return {f"{name} in trainer.logger": "metrics are in metrics.jsonl" for name in others}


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
        raise InputError(f"{key}: {problem} (got {shorten(repr(first['input']))})") from None
    fill_in(config, {})
    return config


def is_left_out(config: Config, key: str) -> bool:
    section, _, name = key.rpartition(".")
    return name not in attrgetter(section)(config).model_fields_set


def fill_in(config: Config, chosen: dict[str, Any]) -> None:
    """Give each key that was left out its value: the one `chosen` for it, else its default."""
    for key, section_of, name, rule in _DERIVED:
        if name not in (section := section_of(config)).model_fields_set:
            section.fill(name, chosen[key] if key in chosen else rule(config))


def _derived() -> Iterator[tuple[str, Any, str, Any]]:
    follows = {full(key): rule for key, rule in spellings.FOLLOWS.items()}
    plain = [key for key in KEYS if matches(key, spellings.AUTO) and key not in follows]
    rules: dict[str, Any] = {key: lambda _, key=key: KEYS[key].default for key in plain}
    rules |= {k: attrgetter(full(r)) if isinstance(r, str) else r[1] for k, r in follows.items()}
    for key, rule in rules.items():
        section, _, name = key.rpartition(".")
        yield key, attrgetter(section), name, rule


_DERIVED = list(_derived())
