"""Runs each response of a batch through the teacher of its row."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from hybrid3d.batch.batch import Batch, PerToken
from hybrid3d.batch.generated import GeneratedBatch
from hybrid3d.config.schema import TeacherModel
from hybrid3d.training.outputs import count_rows, name_outputs

if TYPE_CHECKING:
    from hybrid3d.training.engine import MegatronEngine


def forward_teachers(
    batch: Batch, teachers: Mapping[str, TeacherModel], engines: Mapping[str, "MegatronEngine"]
) -> PerToken:
    """Return the teachers' outputs for this rank's tokens. Both mappings are by role's name."""
    keys: list[str | None] = [None] * len(batch)
    if isinstance(batch, GeneratedBatch):
        keys = [each.prompt.teacher_key for each in batch.trajectories]
    elif len(teachers) > 1:
        raise ValueError("with several teachers, only a generated batch says which each row has")
    role = engines[next(iter(teachers))].role
    rows = torch.zeros(count_rows(role, batch.tokens, backward=False), batch.num_tokens)
    for name, teacher in teachers.items():
        taught = [index for index, key in enumerate(keys) if key in (None, teacher.key)]
        if taught:
            rows[:, batch.tokens_of(taught)] = engines[name].forward(batch.select(taught))
    return name_outputs(rows, role, backward=False)
