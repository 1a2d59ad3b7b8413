"""Estimates the memory that images take: in the vision tower's passes, and in the caches."""

from hybrid3d.job.job import Job
from hybrid3d.job.role import Role
from hybrid3d.models import tower_costs
from hybrid3d.models.spec import ModelSpec
from hybrid3d.planner.load import Load
from hybrid3d.vision import cache_sizes

LARGEST_IMAGE_PATCHES = 2**16  # what Qwen's processors allow by default


def holds_tower(role: Role, rank: int) -> bool:
    return bool(role.model.tower) and role.layout.pp_rank(rank) == 0


def saved_bytes(itemsize: int, role: Role, load: Load) -> float:
    """Estimate what a micro-batch's forward pass through the tower keeps for the backward pass."""
    tower = role.model.tower
    if not (tower and role.trains_tower):
        return 0
    per_token = tower_costs.saved_by_the_tower(tower, role.recompute)
    return load.most_image_tokens(role, training=True) * per_token * itemsize


def working_bytes(itemsize: int, role: Role, load: Load, training: bool) -> float:
    """Estimate what the tower holds while one of its layers runs on a micro-batch."""
    tower = role.model.tower
    assert tower
    per_token = tower_costs.working_activations(tower) + _output_width(role.model)
    return load.most_image_tokens(role, training) * per_token * itemsize


def generation_bytes(model: ModelSpec, itemsize: int, tokens: int, max_model_len: int) -> int:
    """Estimate from above what images take beside the KV cache, in passes of up to `tokens`.

    An image that a pass ends in goes through the tower whole.
    """
    if not (tower := model.tower):
        return 0
    largest = min(max_model_len, LARGEST_IMAGE_PATCHES // tower.encoder.patches_per_token)
    encoded = tokens + largest
    cached = cache_sizes.generation_cache_tokens(tokens, max_model_len)
    outputs = (cached + 2 * encoded) * _output_width(model)  # A pass's are joined, and then copied.
    return (encoded * tower_costs.working_activations(tower) + outputs) * itemsize


def host_bytes(job: Job, rank: int) -> int:
    """Count the bytes of a rank's caches of pixels and of frozen towers' outputs, once full."""
    roles = [role for role in job.roles.values() if holds_tower(role, rank)]
    if job.config.generates and job.actor.model.tower:
        roles.append(job.actor)
    if not roles:
        return 0
    frozen = {role.folder for role in roles if not role.trains_tower}
    return cache_sizes.PIXEL_BYTES + cache_sizes.FROZEN_OUTPUT_BYTES * len(frozen)


def _output_width(model: ModelSpec) -> int:
    assert model.tower
    return model.hidden_size * (1 + model.tower.deepstack)
