"""Gives TRL the fast kernels that need no nvcc, and finds its best size of micro-batch."""

from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.peers.common import clock

TIMED_MICRO_BATCHES = 3


def give_qwen3_5_flas_kernels() -> None:
    """Replace the convolution and the gated norm, which transformers would run in plain torch."""
    from fla.modules.causal_conv1d.ops import causal_conv1d
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    def convolve(x: Tensor, weight: Tensor, bias: Tensor, activation: str, **_: Any) -> Tensor:
        return causal_conv1d(x.mT, weight, bias, activation=activation)[0].mT

    def normalize(norm: Any, x: Tensor, gate: Tensor) -> Tensor:
        return rms_norm_gated(x, gate, norm.weight, None, eps=norm.variance_epsilon)

    patch.object(qwen, "causal_conv1d_fn", convolve).start()
    patch.object(qwen.Qwen3_5RMSNormGated, "forward", normalize).start()


def sweep(trainer: Any, sizes: Sequence[int]) -> dict[int, float | None]:
    """Return the seconds of a step's forward and backward passes, at each size of micro-batch.

    They are scaled up from a few micro-batches of the last step. A size that does not fit has None.
    """
    batches = trainer._buffered_inputs
    by_row = [name for name, value in batches[0].items() if torch.is_tensor(value) and value.ndim]
    rows = {name: torch.cat([batch[name] for batch in batches]) for name in by_row}
    seconds: dict[int, float | None] = {}
    for size in sorted(sizes):
        batch = batches[0] | {name: column[:size] for name, column in rows.items()}
        try:
            seconds[size] = round(_seconds_of(trainer, batch) * len(rows["advantages"]) / size, 2)
        except torch.OutOfMemoryError:
            seconds[size] = None
    return seconds


def _seconds_of(trainer: Any, batch: dict[str, Any]) -> float:
    trainer.compute_loss(trainer.model, batch).backward()  # This compiles the kernels.
    start = clock()
    for _ in range(TIMED_MICRO_BATCHES):
        trainer.compute_loss(trainer.model, batch).backward()
    return (clock() - start) / TIMED_MICRO_BATCHES
