"""Puts the vision tower's output into the rows of a packed micro-batch, on the first stage.

Each TP and CP rank holds the whole tower, and runs it only on the images in its own rows. Their
gradients are then summed like those of a norm.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hybrid3d.job.role import Role
from hybrid3d.training.layers.transformer import DeepStack, new_replicated_weight
from hybrid3d.training.packed_images import ImageRows
from hybrid3d.training.packing import MicroBatch
from hybrid3d.vision.encoder import ImageEncoder
from hybrid3d.vision.tower import Tower


def build_tower(role: Role, config: Any, device: torch.device) -> Tower:
    def parameter(_: str, shape: tuple[int, ...]) -> nn.Parameter:
        weight = new_replicated_weight(config, *shape)
        # Without SP all TP ranks compute the same, but a GPU's rounding would let them drift.
        weight.average_gradients_across_tp_domain = not config.sequence_parallel
        return weight

    return Tower(role.model, parameter, device, role.recompute and role.trains_tower)


class ImageEmbedding:
    """Replaces the embeddings of image tokens."""

    def __init__(self, role: Role, tower: Tower, config: Any, tp_group: Any) -> None:
        assert role.model.tower and role.processor
        self._tower = tower
        self._deepstack = role.model.tower.deepstack
        self._tp_group = tp_group if config.sequence_parallel else None
        frozen_as = None if role.trains_tower else role.folder
        self._encoder = ImageEncoder(tower, role.processor, config.params_dtype, frozen_as)

    def prefetch(self, batches: list[MicroBatch]) -> None:
        """Start decoding this rank's images of the next micro-batches."""
        self._encoder.prefetch(each.image for batch in batches for each in self._own(batch))

    def __call__(self, hidden: Tensor, batch: MicroBatch) -> tuple[Tensor, DeepStack | None]:
        """Return this rank's embeddings, as [rows, 1, hidden], with those of its images."""
        own = self._own(batch)
        trained = [each for each in self._tower.parameters() if each.requires_grad]
        if trained and torch.is_grad_enabled():
            hidden = _GradientsTogether.apply(hidden, bool(own), *trained)
        if not own:
            return hidden, None
        outputs = self._encoder.encode((each.image for each in own), hidden.device)
        parts = []
        rows = []
        for image, image_rows in own:
            inside = np.flatnonzero((image_rows >= 0) & (image_rows < len(hidden)))
            parts.append(outputs[image][inside[0] : inside[-1] + 1])
            rows.append(image_rows[inside])
        index = torch.from_numpy(np.concatenate(rows)).to(hidden.device, non_blocking=True)
        features = torch.cat(parts).unflatten(1, (1 + self._deepstack, -1))
        hidden = hidden.index_copy(0, index, features[:, :1])
        if not self._deepstack:
            return hidden, None
        later = features[:, 1:]
        if not later.requires_grad:
            return hidden, DeepStack(index, later)
        leaf = later.detach().requires_grad_()
        return _PassOnGradient.apply(hidden, later, [leaf]), DeepStack(index, leaf)

    def _own(self, batch: MicroBatch) -> list[ImageRows]:
        """Return the images that have a token among this rank's rows, counted from its first."""
        count = len(batch.ids)
        first = 0
        if self._tp_group:
            count //= self._tp_group.size()
            first = count * self._tp_group.rank()
        moved = (ImageRows(each.image, each.rows - first) for each in batch.images)
        return [each for each in moved if ((each.rows >= 0) & (each.rows < count)).any()]


class _GradientsTogether(torch.autograd.Function):
    """Makes the tower's gradients ready at one point of the backward pass, with or without images.

    DDP's overlapped reduction and FSDP's both need the same gradients in the same order on every
    rank. Without an image these are zeros, which cost less than a pass over a dummy image.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, has_images: bool, *parameters: Tensor) -> Tensor:
        ctx.has_images = has_images
        ctx.shapes = [each.shape for each in parameters]
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.has_images:
            return gradient, None, *(None for _ in ctx.shapes)
        return gradient, None, *(gradient.new_zeros(shape) for shape in ctx.shapes)


class _PassOnGradient(torch.autograd.Function):
    """Gives `features` the gradient that the layers have left in a detached copy of them.

    Megatron's recomputation runs a backward pass for each layer, which must not reach the tower.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, features: Tensor, copy: list[Tensor]) -> Tensor:
        (ctx.copy,) = copy
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, ctx.copy.grad, None
