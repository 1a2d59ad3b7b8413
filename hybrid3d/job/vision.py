"""Decides which of a job's models load their vision towers, and checks that they can."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from hybrid3d.config import Config
from hybrid3d.config.keys import ROLE_KEYS, ROLLOUT, path_key
from hybrid3d.config.schema import Rollout
from hybrid3d.errors import InputError
from hybrid3d.job.role import Role
from hybrid3d.models.spec import ModelSpec
from hybrid3d.models.vision import VisionSpec
from hybrid3d.vision.options import processor_folder
from hybrid3d.vision.processor import ProcessorSettings

TOWER_KEY = "actor_rollout_ref.model.load_vision_tower"
NO_TOWER = "no vision tower is loaded"


def actor_loads_tower(config: Config, model: ModelSpec) -> bool:
    """Tell whether the job can have images. `with_tower_for_data` has looked at its data."""
    wanted = config.model.load_vision_tower
    if wanted and not model.vision:
        raise InputError(f"{TOWER_KEY}=true, but {config.model.path} has no vision tower")
    if wanted is not None:
        return wanted
    return model.family.made_for_images and model.head != "reward"


def actors_processor(config: Config, folder: Path, model: ModelSpec) -> ProcessorSettings | None:
    """Return the processor that the job would have, for a command that plans no job."""
    if not (actor_loads_tower(config, model) and model.vision):
        return None
    return _processor(config, folder, model.vision)


def _processor(config: Config, folder: Path, tower: VisionSpec) -> ProcessorSettings:
    return ProcessorSettings(
        processor_folder(folder, config.adapter_folder),
        tower.token_id,
        tower.encoder,
        json.dumps(config.data.mm_processor_kwargs, sort_keys=True),
        config.data.max_image_pixels,
        config.model.trust_remote_code,
        config.data.allow_image_urls,
    )


def with_towers(roles: Mapping[str, Role], config: Config) -> dict[str, Role]:
    """Give a tower to each model that reads the actor's tokens, if the actor has one."""
    actor = roles["actor"]
    if not (tower := actor.model.tower):
        return dict(roles)
    processor = _processor(config, actor.folder, tower)
    if tower.bidirectional and config.generates:
        _check_whole_runs(actor.model, tower, config.rollout)
    changed = {}
    for name, role in roles.items():
        if name == "reward_model":
            continue
        own = role.model.vision
        if not own or own.input_format != tower.input_format:
            raise InputError(
                f"{path_key(name)}: the model must read images as the actor does; for text "
                f"alone, set {TOWER_KEY}=false"
            )
        if own.deepstack > role.layout.stages[0]:
            raise InputError(
                f"{ROLE_KEYS[role.name]}: the first pipeline stage needs {own.deepstack} layers, "
                f"which the vision tower adds to, and has {role.layout.stages[0]}"
            )
        changed[name] = replace(role, model=role.model.with_tower(), processor=processor)
    return {**roles, **changed}


def _check_whole_runs(model: ModelSpec, tower: VisionSpec, rollout: Rollout) -> None:
    """Refuse settings under which vLLM could not let all of an image's tokens see each other."""
    run = tower.encoder.window // tower.encoder.patches_per_token
    if rollout.prefill_tokens < run:
        raise InputError(f"{ROLLOUT}.max_num_batched_tokens must hold an image's {run} tokens")
    if any((layer.mixer.sliding_window or run) < run for layer in model.layer_counts):
        raise InputError(f"{path_key('actor')}: sliding_window must hold an image's {run} tokens")
