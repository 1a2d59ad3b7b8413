"""Describes a vision tower by its tensors, and by what its output means to the text model."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from hybrid3d.models.weights import Shape, Weight

TOWER = "tower."  # begins the names of its parameters, in training and in generation


def is_tower(name: str) -> bool:
    """Tell whether a parameter of the trainer or of generation belongs to the vision tower."""
    return name.startswith(TOWER)


class TowerTensors:
    """Lists a tower's tensors, by their names in transformers' class."""

    def __init__(self) -> None:
        self.shapes: dict[str, Shape] = {}
        self.linears: set[str] = set()  # the names of the weights of `nn.Linear`

    def linear(self, module: str, outputs: int, inputs: int, bias: bool = True) -> None:
        self.module(module, outputs, inputs, bias=bias)
        self.linears.add(f"{module}.weight")

    def module(self, module: str, *shape: int, bias: bool = True) -> None:
        """Add the weight of a norm, a convolution or an embedding, and any bias."""
        self.shapes[f"{module}.weight"] = shape
        if bias:
            self.shapes[f"{module}.bias"] = shape[:1]


class Encoder(NamedTuple):
    """Holds the sizes of a tower's transformer, from which its time and memory follow."""

    layers: int
    hidden_size: int
    mlp_width: int  # of the first matrices of an MLP together
    patch_size: int  # in pixels
    patch_values: int  # that the processor gives for a patch
    patches_per_token: int
    saved_hidden_states: int = 8  # what a layer keeps outside its MLP, in multiples of its input
    windowed_layers: int = 0  # In these, a patch attends only to its window or its tile.
    window: int = 0  # in patches

    @property
    def values_per_token(self) -> int:
        """The number of the processor's values that make one image token."""
        return self.patch_values * self.patches_per_token


@dataclass(frozen=True)
class VisionSpec:
    """Describes a model's vision tower, with the projection into the text model."""

    tensors: TowerTensors = field(compare=False, repr=False)
    encoder: Encoder
    token_id: int  # of the image token
    # Under M-RoPE, whether each of RoPE's frequencies follows time (0), height (1) or width (2).
    rope_axes: tuple[int, ...] = ()
    deepstack: int = 0  # This many of the first layers get further outputs of the tower added.
    bidirectional: bool = False  # The tokens of a run attend to all of that run.
    tile_axis: int = 0  # along which the processor's tensors are joined for several images

    @property
    def size(self) -> int:
        return sum(map(prod, self.tensors.shapes.values()))

    @property
    def modules(self) -> set[str]:
        """The children of transformers' model that make up the tower."""
        return {name.split(".")[1] for name in self.tensors.shapes}

    @property
    def input_format(self) -> tuple[int, ...]:
        """What two towers must agree in to read the same pixels as the same tokens."""
        encoder = self.encoder
        return encoder.patch_size, encoder.patch_values, encoder.patches_per_token, self.tile_axis

    def weights(self) -> Iterator[Weight]:
        """Yield its parameters, which every rank that runs it has whole."""
        for name, shape in self.tensors.shapes.items():
            adaptable = name in self.tensors.linears
            yield Weight(TOWER + name, TOWER + name, "none", {name: shape}, whole_linear=adaptable)
