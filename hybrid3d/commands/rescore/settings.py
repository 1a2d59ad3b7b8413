"""Reads a run's config with the overrides of `hybrid3d rescore`."""

from collections.abc import Sequence
from pathlib import Path

from hybrid3d.config import Config, load_config
from hybrid3d.config.contradictions import contradictions
from hybrid3d.config.inactive import why_inactive
from hybrid3d.config.keys import matches
from hybrid3d.config.messages import Refusals
from hybrid3d.config.programs import TRAINING
from hybrid3d.config.settings import parse_override
from hybrid3d.config.verl.aliases import canonical
from hybrid3d.errors import InputError
from hybrid3d.runs.folder import CONFIG
from hybrid3d.terminal import print_error

USED_KEYS = (
    "reward.custom_reward_function* reward.functions* reward.reward_manager.* "
    "reward.reward_kwargs.* reward.reward_model.enable reward.reward_model.rule_weight "
    "reward.num_workers reward.max_concurrent reward.timeout reward.retries reward.on_* "
    "data.*_files data.prompt_key data.reward_fn_key trainer.*_data_dir @model.path "
    "data.image_key data.allow_image_urls data.max_image_pixels @model.load_vision_tower"
)
MODEL_KEYS = "reward.reward_model.model_path reward.reward_model.max_length"


def read_config(run: Path, overrides: Sequence[str]) -> Config:
    """Return the run's config under the overrides, and say which of those have no effect."""
    if not (run / CONFIG).is_file():
        raise InputError(f"{run} is no run's folder: it has no {CONFIG}")
    keys = [canonical(key) for override in overrides for key, _ in parse_override(override)]
    config = load_config([f"--config-path={run}", f"--config-name={CONFIG}", *overrides])
    Refusals(contradictions(config)).check(config.spelt)
    for key in keys:
        if matches(key, MODEL_KEYS):
            raise InputError(f"{key}: rescore runs no model, and takes the dumps' rm_score")
        reason = "`hybrid3d rescore` does not use it"
        if matches(key, USED_KEYS):
            reason = why_inactive(key, config, TRAINING)
        if reason:
            print_error(f"notice: no effect ({reason}): {config.spelt.get(key, key)}")
    return config
