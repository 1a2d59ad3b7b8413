"""Turns a command line into a validated `Config`, and reports keys that are unknown or unused."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from hybrid3d.config.defaults import fill_in
from hybrid3d.config.inactive import VALIDATION_WARNINGS, WARNINGS, why_inactive
from hybrid3d.config.keys import KEYS, OPEN_SECTIONS, SECTIONS, matches
from hybrid3d.config.limits import shorten
from hybrid3d.config.messages import as_written, unknown_keys_error
from hybrid3d.config.overrides import MalformedValue, parse_scalar
from hybrid3d.config.programs import SFT, TRAINING, Program
from hybrid3d.config.schema import Config
from hybrid3d.config.sources import read_settings
from hybrid3d.config.verl import other_keys
from hybrid3d.config.vllm_arguments import check_vllm_arguments
from hybrid3d.errors import InputError

LOGGERS = "console", "tensorboard", "wandb", "file"  # the last is metrics.jsonl


def load_config(
    arguments: Sequence[str], notices: list[str] | None = None, program: Program = TRAINING
) -> Config:
    """Read `[CONFIG.yaml] [key=value ...]`. Keys that have no effect are added to `notices`."""
    given, spelt, overruled = read_settings(arguments, program.rename)
    known = {key: value for key, value in given.items() if _is_in_schema(key)}
    others = {key: _typed(value) for key, value in given.items() if key not in known}

    reasons = {key: other_keys.why_no_effect(key, value) for key, value in others.items()}
    reasons |= {key: None for key in spelt if key not in given and not _exists(key)}
    if unknown := [key for key, reason in reasons.items() if reason is None]:
        if program.generates and len(of_sft := [k for k in unknown if SFT.rename(k) in KEYS]) > 1:
            raise InputError(
                f"{' and '.join(of_sft[:2])} are keys of `hybrid3d sft` and `plan --sft`"
            )
        raise unknown_keys_error(unknown, spelt)
    with as_written(spelt):
        config = _build_for(program, known)
    for key in sorted(spelt.keys() - known.keys()):
        other_keys.check_against_config(key, others.get(key), config)

    reasons |= {key: why_inactive(key, config, program) for key in known}
    if not program.keeps_unused:
        used = {key: value for key, value in known.items() if not program.why_unused(key)}
        config = _build_for(program, used)
    config.spelt.update(spelt)
    reasons |= check_vllm_arguments(config.rollout.engine_kwargs.vllm)
    reasons |= _check_loggers(config)
    if notices is not None:
        notices += _no_effect_notices(reasons, spelt) + overruled
        warnings = VALIDATION_WARNINGS + WARNINGS * (program is TRAINING)
        notices += [text for rule, text in warnings if rule(config)]
    return config


def _is_in_schema(key: str) -> bool:
    if key.startswith(OPEN_SECTIONS) and matches(key, "*.override_config.* *.teacher_models.*"):
        return not other_keys.find_row(key)
    return key in KEYS or key.startswith(OPEN_SECTIONS)


def _no_effect_notices(reasons: Mapping[str, str | None], spelt: Mapping[str, str]) -> list[str]:
    """Return one notice per reason, which lists the keys that have no effect for that reason."""
    keys_by_reason: dict[str, list[str]] = {}
    for key, reason in reasons.items():
        if reason:
            keys_by_reason.setdefault(reason, []).append(spelt.get(key, key))
    return [f"no effect ({reason}): {', '.join(keys)}" for reason, keys in keys_by_reason.items()]


def _typed(value: Any) -> Any:
    """Read text such as "0" or "false", as from an environment variable, as the schema would."""
    try:
        return parse_scalar(value) if isinstance(value, str) else value
    except MalformedValue:
        return value


def _exists(key: str) -> bool:
    """Return whether hybrid3d or verl has a key or a section of this name."""
    in_schema = key in KEYS or key in SECTIONS or key.startswith(OPEN_SECTIONS)
    return in_schema or any(other_keys.find_row(name) for name in (key, f"{key}.any"))


def _check_loggers(config: Config) -> dict[str, str]:
    """Reject unknown loggers, and return a no-effect reason for each one that only verl has."""
    others = [name for name in config.trainer.logger if name not in LOGGERS]
    if unknown := [name for name in others if name not in other_keys.OTHER_LOGGERS]:
        raise InputError(
            f"trainer.logger: {shorten(repr(unknown[0]))} is not console, tensorboard or wandb"
        )
    return {f"{name} in trainer.logger": "metrics are in metrics.jsonl" for name in others}


def _build_for(program: Program, settings: dict[str, Any]) -> Config:
    """Build the config from the user's settings, with a program's own defaults and settings."""
    config = _build(settings := {**program.defaults, **settings})
    if fixed := program.settings(config):
        config = _build({**settings, **fixed})
    config.fill("generates", program.generates)
    return config


def _build(settings: dict[str, Any]) -> Config:
    """Validate the schema's keys, and fill in the defaults that depend on them."""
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
