"""Implements multi-head latent attention (MLA) over packed sequences.

megatron-core's own MLA works only with its own RoPE and attention, which hybrid3d replaces.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from hybrid3d.kernels.rope import Rope
from hybrid3d.models.attention import MLAConfig
from hybrid3d.training.layers.context_parallel import attend_across
from hybrid3d.training.layers.transformer import PackedRow, RMSNorm, new_replicated_weight

NORM_EPS = 1e-6  # transformers uses this for the latents, whatever the config says


class MultiLatentAttention(nn.Module):
    """Computes multi-head latent attention (MLA) under tensor and sequence parallelism.

    Each TP rank down-projects its own tokens, and up-projects all tokens for its own heads.
    """

    def __init__(self, config: Any, mla: MLAConfig, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self.mla, self.tp = mla, pg_collection.tp
        hidden_size, heads, q_rank = config.hidden_size, mla.num_attention_heads, mla.q_lora_rank
        common = {"config": config, "init_method": None, "bias": False, "skip_bias_add": True}
        column = partial(tensor_parallel.ColumnParallelLinear, **common)
        self.down_sizes = [q_rank or 0, mla.kv_lora_rank, mla.qk_rope_head_dim]
        down = new_replicated_weight(config, sum(self.down_sizes), hidden_size)
        self.down: Any = nn.ParameterDict({"weight": down})
        self.q_norm = RMSNorm(config, q_rank, NORM_EPS) if q_rank else None
        self.q_up = column(q_rank or hidden_size, heads * mla.qk_head_dim)
        self.kv_norm = RMSNorm(config, mla.kv_lora_rank, NORM_EPS)
        self.kv_up = column(mla.kv_lora_rank, heads * (mla.qk_nope_head_dim + mla.v_head_dim))
        self.linear_proj = tensor_parallel.RowParallelLinear(
            heads * mla.v_head_dim, hidden_size, input_is_parallel=True, **common
        )

    def forward(self, hidden: Tensor, packed_seq_params: PackedRow) -> Any:
        packed, mla = packed_seq_params, self.mla
        nope_dim = mla.qk_nope_head_dim
        q, kv, k_rope = F.linear(hidden, self.down.weight).split(self.down_sizes, dim=-1)
        q = self.q_up(self.q_norm(q) if self.q_norm else hidden)[0]
        q = q.view(len(q), -1, mla.qk_head_dim)
        kv = self.kv_up(self.kv_norm(kv))[0].view(len(q), -1, nope_dim + mla.v_head_dim)
        k_rope = tensor_parallel.gather_from_sequence_parallel_region(k_rope, group=self.tp)

        def rotate(x: Tensor) -> Tensor:
            """Apply interleaved RoPE, which pairs adjacent dimensions, as DeepSeek does.

            The result stays de-interleaved, which does not change query-key dot products.
            """
            halves = torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1)
            return Rope.apply(halves, *packed.cos_sin[mla.rope])

        q = torch.cat([q[..., :nope_dim], rotate(q[..., nope_dim:])], dim=-1)
        k = torch.cat([kv[..., :nope_dim], rotate(k_rope).expand(-1, q.shape[1], -1)], dim=-1)
        # The attention kernel takes one head size for queries, keys and values.
        v = F.pad(kv[..., nope_dim:], (0, mla.qk_head_dim - mla.v_head_dim))
        output = attend_across(packed.ulysses_group, q, k, v, packed.runs, mla.softmax_scale)
        return self.linear_proj(output[..., : mla.v_head_dim].flatten(1)[:, None])
