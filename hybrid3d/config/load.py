"""Turns a command line into a validated `Config`, and reports keys that are unknown or unused."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hybrid3d.config.algorithms import unknown_algorithms
from hybrid3d.config.contradictions import contradictions
from hybrid3d.config.copies import with_resolved
from hybrid3d.config.defaults import filled_in
from hybrid3d.config.inactive import VALIDATION_WARNINGS, WARNINGS, why_inactive
from hybrid3d.config.keys import KEYS, OPEN_SECTIONS, SECTIONS, matches, parents
from hybrid3d.config.limits import shorten
from hybrid3d.config.messages import Refusals, as_written
from hybrid3d.config.overrides import MalformedValue, parse_scalar
from hybrid3d.config.programs import SFT, TRAINING, Program
from hybrid3d.config.schema import Config
from hybrid3d.config.sources import Merged, read_settings
from hybrid3d.config.verl import other_keys
from hybrid3d.config.vllm_arguments import SECTION, why_argument_is_idle
from hybrid3d.errors import InputError

LOGGERS = "console", "tensorboard", "wandb", "file"  # the last is metrics.jsonl
EXTRA_LOGGERS = "mlflow", "swanlab"  # Each needs the extra of its name.


def load_config(
    arguments: Sequence[str], notices: list[str] | None = None, program: Program = TRAINING
) -> Config:
    """Read `[CONFIG.yaml] [key=value ...]`. Keys that have no effect are added to `notices`."""
    return _load(read_settings(arguments, program.rename), notices, program)


def read_recorded_config(path: Path) -> Config:
    """Read a config that a run has written, without needing the secrets that the run was given."""
    return _load(read_settings([str(path.absolute())], without_secrets=True), None, TRAINING)


def _load(settings: Merged, notices: list[str] | None, program: Program) -> Config:
    given, spelt, overruled, references = settings
    known = {key: value for key, value in given.items() if _is_in_schema(key)}
    others = {key: _typed(value) for key, value in given.items() if key not in known}

    refusals, reasons = Refusals(), dict[str, str | None]()
    for key, value in others.items():
        with refusals.noting():
            reasons[key] = other_keys.why_no_effect(key, value)
    reasons |= {key: None for key in spelt if key not in given and not _exists(key)}
    unknown = [key for key, reason in reasons.items() if reason is None]
    of_sft = [key for key in unknown if SFT.rename(key) in KEYS]
    if len(of_sft) > 1 and program.command in ("train", "eval"):
        raise InputError(
            f"{' and '.join(of_sft[:2])} are keys of `hybrid3d sft`, `dpo` and `rm`; give `check` "
            "and `plan` the flag --sft, --dpo or --rm"
        )
    refusals.add_unknown(unknown, spelt)
    bad_values = Refusals()
    with as_written(spelt):
        config = _build_for(program, known, bad_values)
    refusals += bad_values
    for key in sorted(spelt.keys() - known.keys()):
        with refusals.noting():
            other_keys.check_against_config(key, others.get(key), config)
    of_parts = _check_parts(config, refusals)
    reasons |= {key: why_inactive(key, config, program) for key in known}
    if not (program.keeps_unused or bad_values):
        used = {key: value for key, value in known.items() if not program.why_unused(key)}
        config = _build_for(program, used, bad_values)
    if refusals:  # Otherwise `resolve` lists these, with those that depend on the models.
        # A default that stands in for a bad value could contradict what the user did set.
        refusals += (unknown_algorithms if bad_values else contradictions)(config)
    refusals.check(spelt)

    kept = {key for key in known if program.keeps_unused or not program.why_unused(key)}
    references = {key: value for key, value in references.items() if key in kept}
    config = with_resolved(config, {"spelt": spelt, "references": references})
    if notices is not None:
        notices += _no_effect_notices(reasons | of_parts, spelt) + overruled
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


def _check_parts(config: Config, refusals: Refusals) -> dict[str, str]:
    """Check vLLM's arguments and the loggers, and return why any of them has no effect."""
    reasons = {}
    for name, value in config.rollout.engine_kwargs.vllm.items():
        with refusals.noting():
            reasons[f"{SECTION}.{name}"] = why_argument_is_idle(name, value)
    for name in (name for name in config.trainer.logger if name not in LOGGERS):
        if name in other_keys.OTHER_LOGGERS:
            reasons[f"{name} in trainer.logger"] = "metrics are in metrics.jsonl"
        elif name not in EXTRA_LOGGERS:
            known = ", ".join(LOGGERS + EXTRA_LOGGERS)
            refusals.append(f"trainer.logger: {shorten(repr(name))} is none of {known}")
        elif not find_spec(name):
            reasons[f"{name} in trainer.logger"] = f"it needs the extra hybrid3d[{name}]"
    return reasons


def _build_for(program: Program, settings: dict[str, Any], refusals: Refusals) -> Config:
    """Build the config from the user's settings, with a program's own defaults and settings."""
    settings = {**program.defaults, **settings}
    config = _build(program, settings, refusals)
    if not refusals and (fixed := program.settings(config)):
        config = _build(program, {**settings, **fixed}, refusals)
    return config


def _build(program: Program, settings: dict[str, Any], refusals: Refusals) -> Config:
    """Validate the schema's keys, and fill in the defaults that depend on them.

    Keys with bad values are added to `refusals`, and get their defaults, so that checks can go on.
    """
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
        bad: dict[str, str] = {}
        for each in error.errors():
            key = ".".join(part for part in each["loc"] if isinstance(part, str))
            problem = each["msg"].removeprefix("Value error, ").replace("Input ", "", 1)
            bad.setdefault(key, f"{key}: {problem} (got {shorten(repr(each['input']))})")
        refusals += bad.values()
        around = {section for key in bad for section in parents(key)}
        rest = {
            key: value
            for key, value in settings.items()
            if key not in around and bad.keys().isdisjoint([key, *parents(key)])
        }
        return _build(program, rest if len(rest) < len(settings) else {}, refusals)
    purpose = {"command": program.command, "has_own_loop": program.has_own_loop}
    return filled_in(with_resolved(config, purpose))
