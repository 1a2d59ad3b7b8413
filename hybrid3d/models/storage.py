"""Maps hybrid3d's tensors to those in a model's files.

hybrid3d names a tensor as a text-only model's files do, with a matrix for each expert. Other files
nest the text model under a prefix, or stack a layer's experts in one tensor.
"""

import re
from typing import Literal, NamedTuple

from hybrid3d.models.spec import ModelSpec
from hybrid3d.models.weights import Shape

EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|gate_up|down)_proj\.(weight|bias)")
# The prefixes that multimodal models' files have had, and hybrid3d's for each. The tower's tensors
# have the names of transformers' classes.
PREFIXES = {
    re.compile(r"^language_model\."): "",
    re.compile(r"^model\.(language|text)_model\."): "model.",
    re.compile(r"^(?=(visual|vision_tower|multi_modal_projector)\.)"): "model.",
    re.compile(r"^model\.vision_tower\.vision_model\."): "model.vision_tower.",
}
Stacking = Literal["stacked", "transposed"] | None  # of a layer's experts in one tensor


class Stored(NamedTuple):
    """Locates one of hybrid3d's tensors within a tensor of the files."""

    key: str  # without the prefix of a nested text model
    shape: Shape  # of the whole tensor in the files
    expert: int | None = None  # its index along the first dimension
    top: int = 0  # the first of its rows in that expert's matrix
    transposed: bool = False  # that matrix is stored as [in, out]


def stored_tensors(model: ModelSpec, stacking: Stacking) -> dict[str, Stored]:
    """Return where each of a model's tensors is in files that store experts in this way."""
    places = {}
    for name, shape in model.shapes().items():
        places[name] = Stored(name, shape)
        if stacking and model.moe and (match := EXPERT.fullmatch(name)):
            experts, index, projection, kind = match.groups()
            key = f"{experts}.{'down' if projection == 'down' else 'gate_up'}_proj"
            rows = shape[0] * (2 if projection in ("gate", "up") else 1)
            transposed = stacking == "transposed" and kind == "weight"
            each = (rows, *shape[1:])[:: -1 if transposed else 1]
            places[name] = Stored(
                key + "_bias" * (kind == "bias"),
                (model.moe.num_experts, *each),
                int(index),
                shape[0] * (projection == "up"),
                transposed,
            )
    return places


def unnested(key: str) -> str:
    """Return hybrid3d's name for a tensor of a multimodal model's files."""
    for prefix, own in PREFIXES.items():
        key = prefix.sub(own, key)
    return key


def nested(model: ModelSpec, key: str) -> str:
    """Return the name that the files of this model's class have for one of hybrid3d's tensors."""
    for plain, prefix in model.nested_names:
        if key.startswith(plain):
            return prefix + key.removeprefix(plain)
    return key
