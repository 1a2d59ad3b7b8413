"""Compare the settings of a resumed run with those that its checkpoint was trained under."""

import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from hybrid3d.config.defaults import DERIVED_DEFAULTS
from hybrid3d.config.keys import KEYS, OPEN_SECTIONS, full, matches
from hybrid3d.config.limits import shorten
from hybrid3d.config.settings import flatten

Settings = dict[str, Any]

# These keys say where and how a job starts, and nothing about its training.
PLACE_KEYS = "trainer.resume_* trainer.default_local_dir trainer.val_only"
# These keys say where a job's files lie, how it is laid out, and what it logs and saves.
RUNNING_KEYS = (
    "trainer.* *.path *_path data.*_files *.strategy *.megatron.* *.fsdp_config.* *_parallel_size "
    "*.checkpoint.* *_per_gpu reward.num_workers reward.max_concurrent "
    "@rollout.gpu_memory_utilization @rollout.speculative_tokens @rollout.agent.function_workers"
)
# The score that given weights get in validation depends on these keys and on these inputs.
SCORING_KEYS = (
    "reward.custom_reward_function.name reward.custom_reward_function.reward_kwargs.* "
    "reward.functions.*.name reward.functions.*.weight reward.functions.*.reward_kwargs.* "
    "reward.reward_manager.* reward.reward_kwargs.* reward.reward_model.enable "
    "reward.reward_model.model_path reward.reward_model.rule_weight reward.reward_model.max_length "
    "data.max_length data.max_*_length data.truncation data.apply_chat_template_kwargs.* "
    "@rollout.val_kwargs.* @rollout.stop* @rollout.ignore_eos @rollout.max_model_len "
    "@rollout.multi_turn.format @rollout.multi_turn.max_*_turns @rollout.multi_turn.*_response_* "
    "@rollout.multi_turn.max_parallel_calls @rollout.agent.default_agent_loop "
    "@rollout.agent.environment*"
)
SCORING_INPUTS = (
    "reward_code",
    "reward_arguments",
    "agent_code",
    "template",
    "validation_rows",
    "validation_truths",
)
INPUT_NAMES = {
    "reward_code": "the reward's code",
    "reward_arguments": "the values of the reward's arguments",
    "agent_code": "the files of the tools and agents",
    "template": "the chat template",
    "training_truths": "the truths of data.train_files",
    "validation_rows": "the messages of data.val_files",
    "validation_truths": "the truths of data.val_files",
}


def settings_in(dumped: str) -> Settings:
    """Return the values of a dumped config by dotted key. References are left unresolved."""
    return dict(flatten("", yaml.safe_load(dumped)))


def changed_settings(before: Settings, now: Settings) -> Iterator[str]:
    """Describe each key whose value differs between two dumped configs."""
    for key in now | before:
        if matches(key, PLACE_KEYS) or before.get(key) == now.get(key):
            continue
        if f"{key}." in OPEN_SECTIONS:  # It was or is empty, and the keys inside it are listed.
            continue
        if key.startswith(OPEN_SECTIONS):  # Such a value may be a secret.
            yield key
        elif _may_be_left_out(key) or (key in before and key in now):  # Else the release differs.
            yield f"{key}: {_shown(before, key)} -> {_shown(now, key)}"


def changes_the_training(before: Settings, now: Settings) -> bool:
    """Tell whether two dumped configs differ in more than how the job is run."""

    def of_training(settings: Settings) -> Settings:
        return {key: value for key, value in settings.items() if not matches(key, RUNNING_KEYS)}

    return any(changed_settings(of_training(before), of_training(now)))


def _may_be_left_out(key: str) -> bool:
    return key in DERIVED_DEFAULTS or key == full("@model.dtype")


def _shown(settings: Settings, key: str) -> str:
    return shorten(json.dumps(settings[key], default=str)) if key in settings else "its default"


def changed_inputs(before: Mapping[str, int], now: Mapping[str, int]) -> list[str]:
    """Name the inputs whose checksums differ. One that was not recorded counts as unchanged."""
    return [INPUT_NAMES[name] for name, crc32 in now.items() if before.get(name, crc32) != crc32]


def scoring_checksum(settings: Settings, inputs: Mapping[str, int]) -> int:
    """Return a checksum of all that a validation score depends on, besides the weights."""
    keys = {key: value for key, value in settings.items() if matches(key, SCORING_KEYS)}
    for key in filter(lambda key: key.startswith("dpo."), KEYS):  # Older configs lack these.
        if settings.get(key, KEYS[key].default) != KEYS[key].default:
            keys[key] = settings[key]
    return checksum_of([keys, [inputs[name] for name in SCORING_INPUTS]])


def checksum_of(data: Any) -> int:
    return zlib.crc32(json.dumps(data, sort_keys=True, default=str).encode())
