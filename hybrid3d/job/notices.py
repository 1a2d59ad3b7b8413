"""Lists the settings that have no effect, or less than usual, because of what the models are."""

from collections.abc import Iterator, Mapping
from operator import attrgetter

from hybrid3d.config import Config
from hybrid3d.config.defaults import is_left_out
from hybrid3d.config.keys import KEYS, ROLE_KEYS, ROLLOUT, matches
from hybrid3d.config.programs import IMAGE_KEYS
from hybrid3d.config.vllm_arguments import FOR_RECURRENT_LAYERS, SECTION
from hybrid3d.errors import InputError
from hybrid3d.job.lora import with_adapters
from hybrid3d.job.role import Role
from hybrid3d.job.roles import overrides_key
from hybrid3d.job.vision import NO_TOWER
from hybrid3d.models.families import read_model_spec


def model_notices(config: Config, roles: Mapping[str, Role]) -> Iterator[str]:
    """Yield the notices about a job's settings that depend on its models."""
    rollout, recurrent = config.rollout, roles["actor"].model.recurrent
    caching = f"{ROLLOUT}.enable_prefix_caching"
    if recurrent and rollout.enable_prefix_caching and not is_left_out(config, caching):
        yield f"no effect (the model has recurrent layers): {caching}"
    for name in FOR_RECURRENT_LAYERS:
        if name in rollout.engine_kwargs.vllm and not recurrent:
            yield f"no effect (the model has no recurrent layers): {SECTION}.{name}"
    if config.lora_spelling:
        yield from with_adapters(config, roles["actor"].model.base).notices
    yield from _tower_notices(config, roles)
    for role in roles.values():
        if role.training:
            key = overrides_key(role.name)
            overrides = attrgetter(key)(config)
            if idle := [name for name in overrides if _changes_nothing(role, overrides, name)]:
                names = ", ".join(f"{key}.{name}" for name in idle)
                yield f"no effect (the model computes the same; an export records it): {names}"


def _tower_notices(config: Config, roles: Mapping[str, Role]) -> Iterator[str]:
    actor = roles["actor"]
    trained = {ROLE_KEYS[role.name]: role for role in roles.values() if role.training}
    if not actor.model.tower:
        keys = [key for key in KEYS if matches(key, IMAGE_KEYS)]
        keys += [f"{section}.freeze_vision_tower" for section in trained]
        if changed := [key for key in keys if attrgetter(key)(config) != KEYS[key].default]:
            names = ", ".join(config.spelt.get(key, key) for key in changed)
            yield f"no effect ({NO_TOWER}): {names}"
        return
    for section, role in trained.items():
        key = f"{section}.megatron.overlap_param_gather"
        if role.strategy == "megatron" and role.trains_tower and attrgetter(key)(config):
            yield f"no effect (the vision tower is trained): {config.spelt.get(key, key)}"
    adapts_by_targets = config.lora_spelling == "megatron" and not actor.adapter_init.folder
    if adapts_by_targets and not config.actor.freeze_vision_tower:
        yield "under model.lora.rank the vision tower stays frozen; model.lora_rank adapts it"


def _changes_nothing(role: Role, overrides: dict[str, object], name: str) -> bool:
    others = {key: value for key, value in overrides.items() if key != name}
    try:
        text_model = role.model.base.with_tower(False)
        return read_model_spec(role.folder, role.model.head, others) == text_model
    except InputError:
        return False
