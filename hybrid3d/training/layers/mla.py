"""Multi-head latent attention, on packed rows. megatron-core's own needs its rope and attention."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from hybrid3d.kernels.attention import attend
from hybrid3d.kernels.rope import Rope
from hybrid3d.models.spec import MLAConfig
from hybrid3d.training.layers.transformer import PackedRow, RMSNorm, new_weight

NORM_EPS = 1e-6  # transformers uses this for the latents, whatever the config says


class LatentAttention(nn.Module):
    """Each TP rank compresses its own rows, and expands all rows for its own heads."""

    def __init__(self, config: Any, latent: MLAConfig, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self.latent, self.tp, self.head_dim = latent, pg_collection.tp, config.kv_channels
        hidden, heads, rank = config.hidden_size, config.num_attention_heads, latent.query_rank
        common = {"config": config, "init_method": None, "bias": False, "skip_bias_add": True}
        column = partial(tensor_parallel.ColumnParallelLinear, **common)
        self.ranks = [rank or 0, latent.kv_rank, latent.rope]
        down = new_weight(config, sum(self.ranks), hidden)
        down.sequence_parallel = config.sequence_parallel
        self.down: Any = nn.ParameterDict({"weight": down})
        self.q_norm = RMSNorm(config, rank, NORM_EPS) if rank else None
        self.q_up = column(rank or hidden, heads * self.head_dim)
        self.kv_norm = RMSNorm(config, latent.kv_rank, NORM_EPS)
        self.kv_up = column(latent.kv_rank, heads * (self.head_dim - latent.rope + latent.value))
        self.linear_proj = tensor_parallel.RowParallelLinear(
            heads * latent.value, hidden, input_is_parallel=True, **common
        )

    def forward(self, hidden: Tensor, *, packed_seq_params: PackedRow, **_: Any) -> Any:
        row, latent = packed_seq_params, self.latent
        plain = self.head_dim - latent.rope
        q, kv, k_rotated = F.linear(hidden, self.down.weight).split(self.ranks, dim=-1)
        q = self.q_up(self.q_norm(q) if self.q_norm else hidden)[0]
        q = q.view(len(q), -1, self.head_dim)
        kv = self.kv_up(self.kv_norm(kv))[0].view(len(q), -1, plain + latent.value)
        k_rotated = tensor_parallel.gather_from_sequence_parallel_region(k_rotated, group=self.tp)

        def rotate(x: Tensor) -> Tensor:
            """Pairs are neighbours here. Queries and keys are reordered alike, which is free."""
            return Rope.apply(torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1), row.cos, row.sin)

        q = torch.cat([q[..., :plain], rotate(q[..., plain:])], dim=-1)
        k = torch.cat([kv[..., :plain], rotate(k_rotated).expand(-1, q.shape[1], -1)], dim=-1)
        v = F.pad(kv[..., plain:], (0, self.head_dim - latent.value))  # the kernel takes one size
        output = attend(q, k, v, row.runs, latent.scale)[..., : latent.value]
        return self.linear_proj(output.flatten(1)[:, None])
