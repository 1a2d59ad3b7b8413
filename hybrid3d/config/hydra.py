"""What verl's launch scripts take from Hydra: --config-name, and a file's `defaults` list."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from hybrid3d.config.sources import Setting, read_yaml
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
BASES = {  # verl's, and their strategies
    **dict.fromkeys(["ppo_trainer", "dapo_trainer"], "fsdp2"),
    **dict.fromkeys(["ppo_megatron_trainer", "dapo_megatron_trainer"], "megatron"),
}


def take_flags(arguments: Sequence[str]) -> tuple[list[Setting], list[str]]:
    """The settings of the config that the flags name, and the other arguments."""
    given, rest, words = {}, [], iter(arguments)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag in FLAGS:
            given[FLAGS[flag]] = value if equals else next(words, "")
        elif word.startswith("-"):
            raise InputError(f"unknown option {flag}")
        else:
            rest.append(word)
    if not given.get("name"):
        if "name" in given or given.get("folder", "config") != "config":  # that is verl's own
            raise InputError("--config-name needs the name of a file in --config-path")
        return [], rest
    return list(_named(Path(given.get("folder", "")).expanduser(), given["name"], ())), rest


def _named(folder: Path, name: str, through: tuple[Path, ...]) -> Iterator[Setting]:
    path = folder / (name if name.endswith((".yaml", ".yml")) else f"{name}.yaml")
    if path.stem in BASES:
        yield "actor_rollout_ref.strategy", BASES[path.stem]
    if path.stem not in BASES or (path.exists() and path.resolve() not in through):
        yield from read_config(path, through)


def read_config(path: Path, through: tuple[Path, ...] = ()) -> Iterator[Setting]:
    """A file's settings, with those of the files that it builds on."""
    if path.resolve() in through:
        raise InputError(f"{path}: its defaults lead back to itself")
    settings = [(key, value) for key, value in read_yaml(path) if key != "hydra.searchpath"]
    defaults = dict(settings).get("defaults") or []
    if not isinstance(defaults, list) or not all(isinstance(name, str) for name in defaults):
        raise InputError(f"{path}: defaults must list names of files; Hydra's groups are not read")
    # Of two spellings in one file, a null yields; and verl lets a reward key's older one win.
    settings.sort(key=lambda each: (each[1] is not None, each[0].startswith(OLD_REWARD_KEYS)))
    for name in defaults if "_self_" in defaults else [*defaults, "_self_"]:
        if name == "_self_":
            yield from (setting for setting in settings if setting[0] != "defaults")
        else:
            yield from _named(path.parent, name.lstrip("/"), (*through, path.resolve()))
