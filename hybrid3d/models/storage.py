"""Maps hybrid3d's tensors to those in a model's files.

hybrid3d names a tensor as a text-only model's files do, with a matrix for each expert. Other files
nest the text model under a prefix, or stack a layer's experts in one tensor.
"""

import re
from typing import NamedTuple

from hybrid3d.models.spec import ModelSpec
from hybrid3d.models.weights import Shape

EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|gate_up|down)_proj\.(weight|bias)")
NESTING = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")


class Stored(NamedTuple):
    """Locates one of hybrid3d's tensors within a tensor of the files."""

    key: str  # without the prefix of a nested text model
    shape: Shape  # of the whole tensor in the files
    expert: int | None = None  # its index along the first dimension
    top: int = 0  # the first of its rows in that expert's matrix
    transposed: bool = False  # that matrix is stored as [in, out]


def stored_tensors(model: ModelSpec, stacked: bool) -> dict[str, Stored]:
    """Return where each of a model's tensors is in files that have `stacked` experts, or not."""
    places = {}
    for name, shape in model.shapes().items():
        places[name] = Stored(name, shape)
        if stacked and model.moe and (match := EXPERT.fullmatch(name)):
            experts, index, projection, kind = match.groups()
            key = f"{experts}.{'down' if projection == 'down' else 'gate_up'}_proj"
            rows = shape[0] * (2 if projection in ("gate", "up") else 1)
            transposed = model.family.stacked_experts == "transposed" and kind == "weight"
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
    """Remove from a tensor's name the prefix under which a multimodal model has its text model."""
    return NESTING.sub("", key)


def nested(model: ModelSpec, key: str) -> str:
    """Return the name that the files of this model's class have for a text model's tensor."""
    for plain, prefix in model.nested_names:
        if key.startswith(plain):
            return prefix + key.removeprefix(plain)
    return key
