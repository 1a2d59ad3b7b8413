"""Identify a run's experiment, so that it resumes only its own and says what has changed."""

import logging
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from hybrid3d.checkpoint.format import Origin, Summary, checkpoint_files
from hybrid3d.checkpoint.weights import open_weights, sampled_checksum
from hybrid3d.config import Config
from hybrid3d.config.dump import dump_config
from hybrid3d.config.environments import environments_of
from hybrid3d.config.keys import PATH_KEYS
from hybrid3d.config.programs import PROGRAMS, Program
from hybrid3d.config.schema import Trainer
from hybrid3d.config.settings import flatten
from hybrid3d.data.feed import PromptFeed
from hybrid3d.errors import InputError
from hybrid3d.job.job import Job
from hybrid3d.job.role import Role
from hybrid3d.job.roles import model_path
from hybrid3d.masking import secret_variables, without_credentials
from hybrid3d.models.hub import model_folder
from hybrid3d.models.peft_folder import adapter_files
from hybrid3d.models.pieces import Region
from hybrid3d.parallel_state.world import World
from hybrid3d.runs import changes
from hybrid3d.runs.folder import CONFIG, read_metrics
from hybrid3d.runs.source_code import code_checksum

log = logging.getLogger(__name__)


class Experiment(NamedTuple):
    """What each checkpoint records about the run that saves it."""

    origin: Origin
    config: str  # as in config.yaml
    inputs: dict[str, int]  # checksums of what the config only names, such as the reward's code

    @property
    def scoring(self) -> int:
        """A checksum that is equal for runs whose validation scores can be compared."""
        return changes.scoring_checksum(changes.settings_in(self.config), self.inputs)


class Changes(NamedTuple):
    """How a resumed run differs from the run that saved its checkpoint."""

    listed: list[str]
    of_scoring: bool  # whether validation scores are measured in another way from now on
    of_training: bool  # whether a run from the start would give other weights or scores


NO_CHANGES = Changes([], of_scoring=False, of_training=False)


def describe_experiment(job: Job, world: World, tokenizer: Any, feed: PromptFeed) -> Experiment:
    """Return the experiment of a job whose weight files have been found. A collective."""
    config = job.config
    trained = {name: role for name, role in job.roles.items() if role.training}
    weights = {name: _weights_checksum(role, role.folder, world) for name, role in trained.items()}
    inputs = world.broadcast_from_rank0(lambda: _code_checksums(config)) | feed.checksums()
    inputs["template"] = changes.checksum_of(tokenizer.chat_template)
    dumped = world.broadcast_from_rank0(lambda: dump_config(config))
    return Experiment(Origin(command=config.command, weights=weights), dumped, inputs)


def _weights_checksum(role: Role, folder: Path, world: World) -> int:
    """Identify the model in `folder`, with any adapters that the role starts from. A collective."""
    share = slice(world.rank, None, world.size)
    with closing(open_weights(folder, role.model, role.optional_tensors)) as files:
        own = sampled_checksum(files, role.model.base, share)
    if role.adapter_init.folder:
        with closing(adapter_files(role.adapter_init.folder, role.model)) as files:
            own += sampled_checksum(files, role.model, share)
    return sum(world.gather(own)) % 2**32


def _code_checksums(config: Config) -> dict[str, int]:
    tools = config.rollout.multi_turn
    agent = config.rollout.agent
    files = [tools.tool_config_path, tools.function_tool_path, tools.mcp_config_path]
    files.append(agent.agent_loop_config_path)
    files += [each.type.rpartition(":")[0] for each in environments_of(agent) if ":" in each.type]
    return {
        "reward_code": _reward_code_checksum(config),
        "reward_arguments": _reward_arguments_checksum(config),
        "agent_code": changes.checksum_of([code_checksum(each) for each in files]),
    }


def _reward_code_checksum(config: Config) -> int:
    if listed := config.reward.functions.items():
        return changes.checksum_of({label: code_checksum(each.path) for label, each in listed})
    return code_checksum(config.reward.custom_reward_function.path)


def _reward_arguments_checksum(config: Config) -> int:
    """Identify the reward's arguments, of which a dumped config may have only the references.

    Keys and addresses are left out, since they change while the judge stays the same. The checksum
    has too few bits to confirm a guess of any other secret.
    """
    listed = {label: each.reward_kwargs for label, each in config.reward.functions.items()}
    arguments = without_credentials(listed or config.reward.custom_reward_function.reward_kwargs)
    keys = list(secret_variables().values())
    values = {
        name: value
        for name, value in flatten("", arguments)
        if value not in keys and "://" not in str(value)
    }
    return changes.checksum_of(values) % 2**16


def _is_asked_for(start: Path, trainer: Trainer) -> bool:
    if trainer.resume_mode != "resume_path" or not trainer.resume_from_path:
        return False
    return Path(trainer.resume_from_path).expanduser().resolve() == start.resolve()


def _refuse_unless_asked_for(start: Path, trainer: Trainer, difference: str) -> None:
    if _is_asked_for(start, trainer):
        log.warning(f"{start} {difference}")
        return
    raise InputError(
        f"{start} {difference}, so it belongs to another experiment. To go on, do one of these:\n"
        "  give this run its own trainer.experiment_name or trainer.default_local_dir, and, to "
        f"start from those weights, {PATH_KEYS['actor']}={start}\n"
        "  set trainer.resume_mode=disable, which moves the earlier output aside\n"
        f"  resume it anyway, with trainer.resume_mode=resume_path trainer.resume_from_path={start}"
    )


def check_command(start: Path, saved: Summary, config: Config, world: World) -> None:
    """Refuse to resume unasked from a checkpoint of another command. A collective."""
    if saved.origin:
        command: str | None = saved.origin.command
    else:
        command = world.broadcast_from_rank0(lambda: _command_in_metrics(start.parent))
    if command not in (None, config.command):
        difference = f"was saved by `hybrid3d {command}`, and this is `hybrid3d {config.command}`"
        _refuse_unless_asked_for(start, config.trainer, difference)


def _command_in_metrics(folder: Path) -> str | None:
    """Tell the command of a run whose checkpoints do not record it, if it has logged a step."""
    names = {name for row in read_metrics(folder) for name in row}
    if "timing_s/gen" in names:
        return "train"
    return "sft" if "train/loss" in names else None


def check_tower(start: Path, saved: Summary, name: str, role: Role) -> None:
    """Refuse to resume unless both runs train this model's vision tower, or neither does."""
    was_trained = saved.tower
    if name != "actor" and role.model.vision:  # The summary tells only of the actor.
        tensor = next(iter(role.model.vision.tensors.shapes.items()))
        was_trained = checkpoint_files(start, name).has(Region.whole(*tensor))
    elif name != "actor":
        return
    if was_trained != role.trains_tower:
        before, now = ("trained", "does not") if was_trained else ("did not train", "does")
        raise InputError(
            f"the run that saved {start} {before} the {name}'s vision tower, and this one {now}. "
            "To start from its actor's weights, give this run its own output folder, and "
            f"{PATH_KEYS['actor']}={start}"
        )


def check_starting_weights(
    start: Path, saved: Summary, job: Job, now: Origin, world: World
) -> None:
    """Refuse to resume unasked from a checkpoint of other starting weights. A collective."""
    before = saved.origin.weights if saved.origin else _weights_at_model_path(saved, job, world)
    if not before and saved.model_path not in (None, job.config.model.path):
        log.warning(
            f"{start} was trained from {saved.model_path}, whose weights cannot be compared with "
            f"those of {job.config.model.path}; to start afresh, set trainer.resume_mode=disable"
        )
    for name, crc32 in now.weights.items():
        if before.get(name, crc32) == crc32:
            continue
        given = f"{PATH_KEYS[name]}={model_path(job.config, name)}"
        if adapters := job.roles[name].adapter_init.folder:
            given += f" with the adapters in {adapters}"
        difference = f"was trained from other weights than those of {given}"
        if name == "actor" and saved.model_path:
            difference += f" (its model was {saved.model_path})"
        _refuse_unless_asked_for(start, job.config.trainer, difference)


def _weights_at_model_path(saved: Summary, job: Job, world: World) -> dict[str, int]:
    """Identify the starting weights of a checkpoint that records only a path, if they are there."""
    path = saved.model_path
    if not path or path == job.config.model.path:
        return {}
    if not all(world.gather(Path(path).expanduser().is_dir())):
        return {}
    with suppress(InputError):
        return {"actor": _weights_checksum(job.actor, model_folder(path, "model_path"), world)}
    return {}


def find_changes(start: Path, saved: Summary, now: Experiment) -> Changes:
    """Compare an experiment with the one that saved `start`, and log the differences."""
    settings = changes.settings_in(now.config)
    before = _saved_settings(start) or settings
    inputs = changes.changed_inputs(saved.inputs, now.inputs)
    program = PROGRAMS[now.origin.command]
    compared = _in_force(before, program), _in_force(settings, program)
    listed = [*inputs, *changes.changed_settings(*compared)]
    of_training = bool(inputs) or changes.changes_the_training(*compared)
    if not saved.origin:  # The release that saved it had other defaults, which are no change.
        of_training = False
    of_scoring = changes.scoring_checksum(before, now.inputs | saved.inputs) != now.scoring
    if listed:
        lines = [f"these have changed since {start} was saved:", *(f"  {x}" for x in listed)]
        if of_scoring:
            lines.append("so later validation scores are not compared with earlier ones")
        log.warning("\n".join(lines))
    return Changes(listed, of_scoring, of_training)


def _in_force(settings: changes.Settings, program: Program) -> changes.Settings:
    """Leave out the keys that a user cannot set under this program."""
    if program.keeps_unused:
        return settings
    return {key: value for key, value in settings.items() if not program.why_unused(key)}


def _saved_settings(start: Path) -> changes.Settings:
    """Return the settings that a checkpoint keeps, or else those in its run's folder, or none."""
    for folder in start, start.parent:
        with suppress(OSError, ValueError, yaml.YAMLError, InputError):
            return changes.settings_in((folder / CONFIG).read_text("utf-8"))
    return {}
