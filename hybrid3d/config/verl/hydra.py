"""Reads the config files that Hydra's `--config-name` and `defaults` lists name."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hybrid3d.config.limits import MAX_FILES, shorten
from hybrid3d.config.settings import Setting, flatten
from hybrid3d.config.verl.dumped import is_dump, without_placeholders
from hybrid3d.config.yaml_file import read_yaml
from hybrid3d.errors import InputError

FLAGS = {
    "--config-name": "name",
    "-cn": "name",
    "--config-path": "folder",
    "-cp": "folder",
    "--config-dir": "folder",
    "-cd": "folder",
}
OLD_REWARD_KEYS = "custom_reward_function.", "reward_model.", "reward_manager."
# The configs that verl ships, and the strategy that each stands for.
VERL_CONFIGS = {
    **dict.fromkeys(["ppo_trainer", "dapo_trainer"], "fsdp2"),
    **dict.fromkeys(["ppo_megatron_trainer", "dapo_megatron_trainer"], "megatron"),
}
# verl's group `model_engine` chooses among the same configs.
MODEL_ENGINES = {"dp": "ppo_trainer", "megatron": "ppo_megatron_trainer"}
_ENGINE_GROUPS = {
    str({key: engine}): name
    for engine, name in MODEL_ENGINES.items()
    for key in ("model_engine", "override model_engine")
}


def as_strategy(key: str, value: Any) -> Setting:
    """Turn verl's `model_engine` into the strategy that it stands for, and keep any other key."""
    if key == "model_engine" and str(value) in MODEL_ENGINES:
        return "actor_rollout_ref.strategy", VERL_CONFIGS[MODEL_ENGINES[value]]
    return key, value


def take_flags(arguments: Sequence[str]) -> tuple[list[Setting], list[str]]:
    """Return the settings of the config that Hydra's flags name, and the other arguments."""
    given, rest, words = {}, [], iter(arguments)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag in FLAGS:
            given[FLAGS[flag]] = value if equals else next(words, "")
        elif word.startswith("-"):
            raise InputError(f"unknown option {shorten(flag)}")
        else:
            rest.append(word)
    if not given.get("name"):
        if "name" in given or given.get("folder", "config") != "config":  # verl's own folder
            raise InputError("--config-name needs the name of a file in --config-path")
        return [], rest
    folder = Path(os.path.expanduser(given.get("folder", "")))
    return list(_named(folder, given["name"], (), [])), rest


def read_config(path: Path) -> Iterator[Setting]:
    """Yield a file's settings, with those of the files that its `defaults` list names."""
    return _read(path, (), [])


def _named(
    folder: Path, name: str, including: tuple[str, ...], files_read: list[Path]
) -> Iterator[Setting]:
    """Yield the settings of the config of this name, which is one of verl's or a file."""
    if "\0" in name:
        raise InputError(f"defaults: {shorten(repr(name))} is not the name of a file")
    path = folder / (name if name.endswith((".yaml", ".yml")) else f"{name}.yaml")
    if path.stem in VERL_CONFIGS:
        yield "actor_rollout_ref.strategy", VERL_CONFIGS[path.stem]
    if path.stem not in VERL_CONFIGS or (
        os.path.exists(path) and os.path.realpath(path) not in including
    ):
        yield from _read(path, including, files_read)


def _read(path: Path, including: tuple[str, ...], files_read: list[Path]) -> Iterator[Setting]:
    """Yield one file's settings. `including` has the files whose `defaults` have led to it."""
    if os.path.realpath(path) in including:
        raise InputError(f"{path}: its defaults lead back to itself")
    files_read.append(path)
    if len(files_read) > MAX_FILES:
        raise InputError(f"{files_read[0]}: its defaults may name at most {MAX_FILES} files in all")
    settings = [each for each in flatten("", read_yaml(path)) if each[0] != "hydra.searchpath"]
    defaults = dict(settings).get("defaults") or []
    if isinstance(defaults, list):
        defaults = [_ENGINE_GROUPS.get(str(each), each) for each in defaults]
    if is_dump(settings):
        settings = without_placeholders(settings)
    if not isinstance(defaults, list) or not all(isinstance(name, str) for name in defaults):
        raise InputError(f"{path}: defaults must list names of files; Hydra's groups are not read")
    if defaults.count("_self_") > 1:
        raise InputError(f"{path}: defaults lists _self_ twice")
    including = (*including, os.path.realpath(path))
    # If a file has two spellings of a key, a value wins over a null, and a reward key's older
    # spelling wins over its newer one, as in verl.
    settings.sort(key=lambda each: (each[1] is not None, each[0].startswith(OLD_REWARD_KEYS)))
    for name in defaults if "_self_" in defaults else [*defaults, "_self_"]:
        if name == "_self_":
            yield from (setting for setting in settings if setting[0] != "defaults")
        else:
            yield from _named(path.parent, name.lstrip("/"), including, files_read)
