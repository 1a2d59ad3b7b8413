"""Draws the values that LoRA adapters begin with, alike in every parallel layout."""

import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hybrid3d.job.role import Role
from hybrid3d.models.lora import A
from hybrid3d.models.pieces import Region
from hybrid3d.models.tensor_files import TensorFiles


class NewAdapters(TensorFiles):
    """Gives slices of each A as if they were read from files. Each B is left at zero."""

    def __init__(self, role: Role) -> None:
        super().__init__(Path(), [])
        self._init, self._shapes = role.adapter_init, role.model.shapes()

    def has(self, region: Region) -> bool:
        return region.name.endswith(f"{A}.weight")

    def read_into(self, region: Region, out: Tensor) -> None:
        generator = np.random.default_rng([self._init.seed, zlib.crc32(region.name.encode())])
        rank, inputs = shape = self._shapes[region.name]
        if self._init.xavier:
            whole = generator.normal(0, (2 / (rank + inputs)) ** 0.5, shape)
        else:
            whole = generator.uniform(-1, 1, shape) * inputs**-0.5
        part = torch.from_numpy(whole[region.top : region.bottom, region.left : region.right])
        out.view(part.shape).copy_(part)
