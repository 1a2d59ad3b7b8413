"""Counts the FLOPs and the activations of a vision tower, for each image token that it makes."""

import re
from functools import cache
from math import prod

from hybrid3d.models.vision import TowerTensors, VisionSpec

ON_PATCHES = re.compile(r"\.(blocks|layers|patch_embed|patch_embedding)\.")  # before the merging
POSITIONS = re.compile(r"\.(pos_embed|position_embedding)\.")  # a table, which is only looked up


@cache
def _matrix_sizes(tensors: TowerTensors) -> tuple[int, int]:
    """Count the elements of the matrices that each patch goes through, and of each token's."""
    per_patch = 0
    per_token = 0
    for name, shape in tensors.shapes.items():
        if len(shape) < 2 or POSITIONS.search(name):
            continue
        if ON_PATCHES.search(name):
            per_patch += prod(shape)
        else:
            per_token += prod(shape)
    return per_patch, per_token


def matrix_flops(tower: VisionSpec) -> int:
    """Count the FLOPs of a forward pass's matrix products, attention aside."""
    per_patch, per_token = _matrix_sizes(tower.tensors)
    return 2 * (tower.encoder.patches_per_token * per_patch + per_token)


def attention_flops(tower: VisionSpec, image_tokens: int) -> int:
    """Count the FLOPs of a forward pass's attention, in an image of this many tokens."""
    encoder = tower.encoder
    patches = image_tokens * encoder.patches_per_token
    keys = encoder.windowed_layers * min(patches, encoder.window)
    keys += (encoder.layers - encoder.windowed_layers) * patches
    return 4 * encoder.patches_per_token * encoder.hidden_size * keys


def saved_by_a_layer(tower: VisionSpec) -> int:
    """Estimate the 16-bit activations that one of transformers' layers keeps for its gradient."""
    encoder = tower.encoder
    per_patch = encoder.saved_hidden_states * encoder.hidden_size + 2 * encoder.mlp_width
    return encoder.patches_per_token * per_patch


def saved_by_the_tower(tower: VisionSpec, recompute: bool) -> int:
    """Estimate the activations that a forward pass keeps, with the pixels and the projections'."""
    encoder = tower.encoder
    hidden_state = encoder.patches_per_token * encoder.hidden_size
    layers = encoder.layers * (hidden_state if recompute else saved_by_a_layer(tower))
    # A projection has one norm where a layer has two, and no attention.
    projections = encoder.saved_hidden_states // 2 * hidden_state * (1 + tower.deepstack)
    return tower.encoder.values_per_token + layers + projections


def working_activations(tower: VisionSpec) -> int:
    """Estimate from above the activations that a pass without gradients holds at once."""
    pixels = 2 * tower.encoder.values_per_token  # The images' own are copied into one tensor.
    return pixels + saved_by_a_layer(tower)
