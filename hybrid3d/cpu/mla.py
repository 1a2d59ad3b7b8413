"""Implements vLLM's MLA in plain torch, as attention with one KV head that is the latent.

`kv_b_proj` is absorbed into the queries and the output.
"""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers import mla
from vllm.model_executor.layers.attention import Attention


class PlainLatentAttention(nn.Module):
    def __init__(self, num_heads: int, scale: float, kv_b_proj: Any, **given: Any) -> None:
        super().__init__()
        self.kv_b_proj, self.heads, self.nope_dim = kv_b_proj, num_heads, given["qk_nope_head_dim"]
        size = given["kv_lora_rank"] + given["qk_rope_head_dim"]
        settings = {name: given[name] for name in ("cache_config", "prefix")}
        self.attention = Attention(num_heads, size, scale, num_kv_heads=1, **settings)

    def forward(self, q: Tensor, latent: Tensor, k_pe: Tensor, **_: Any) -> Tensor:
        w_ukv = self.kv_b_proj.weight.unflatten(0, (self.heads, -1))
        absorbed = torch.einsum("thd,hdr->thr", q[..., : self.nope_dim], w_ukv[:, : self.nope_dim])
        q = torch.cat([absorbed, q[..., self.nope_dim :]], dim=-1)
        cached = torch.cat([latent, k_pe[:, 0]], dim=-1)
        mixed = self.attention(q.flatten(1), cached, cached).view(q.shape)[..., : latent.shape[1]]
        return torch.einsum("thr,hdr->thd", mixed, w_ukv[:, self.nope_dim :]).flatten(1)


def install() -> None:
    vars(mla)["MLAAttention"] = PlainLatentAttention
