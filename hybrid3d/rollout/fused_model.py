"""One decode step of vLLM's dense models, on their own parameters and cache, with our kernels.

Prefill stays vLLM's. The kernels fuse what vLLM launches separately, start while their
predecessors finish, and read a group's prompt once for all of its responses. Some other models
get only the norm's kernel, in prefill too.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.linear import RowParallelLinear

from hybrid3d.kernels.decode.attention import Work, attend
from hybrid3d.kernels.decode.kv_cache import QKNorm, Rows, rotate_and_store
from hybrid3d.kernels.decode.linear import gated_linear, split_linear
from hybrid3d.kernels.decode.norm import add_and_norm
from hybrid3d.kernels.swiglu import swiglu_fwd

ARCHITECTURES = "LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"
MAX_SPLIT_ROWS = 64  # With more rows, cuBLAS's products are faster.


def supports(model: Any) -> bool:
    """Tell whether `forward` computes this model of vLLM's, on this GPU."""
    on_hopper = torch.cuda.get_device_capability() == (9, 0)
    known = type(model).__name__ in ARCHITECTURES
    return on_hopper and known and all(map(_supports_layer, model.model.layers))


def _supports_layer(layer: Any) -> bool:
    attention, rope = layer.self_attn.attn, layer.self_attn.rotary_emb
    matrices = [weight for weight in layer.parameters() if weight.ndim == 2]
    return (
        attention.get_attn_backend().get_name() == "FLASH_ATTN"  # for the layout of its cache
        and attention.kv_cache.dtype == torch.bfloat16
        and attention.sliding_window is None
        and attention.head_size == rope.rotary_dim in (64, 128)
        and rope.is_neox_style
        and layer.mlp.gate_up_proj.bias is None
        and all(w.is_contiguous() and w.shape[1] % 16 == w.data_ptr() % 16 == 0 for w in matrices)
    )


def fuse_zero_centered_norms(model: Any) -> None:
    """Give the norms of Gemma and Qwen3.5 one kernel, where vLLM uncompiled launches about ten."""

    def forward(norm: Any, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None:
            return norm.forward_native(x)
        x, residual = x.contiguous(), residual.contiguous()
        return add_and_norm(x[None], residual, norm.weight, norm.variance_epsilon, True), residual

    for module in model.modules():
        if type(module) is GemmaRMSNorm:
            vars(module)["forward"] = partial(forward, module)


def head_shape(model: Any) -> tuple[int, int, int]:
    """Return this rank's numbers of query heads and KV heads, and their size."""
    attention = model.model.layers[0].self_attn.attn
    return attention.num_heads, attention.num_kv_heads, attention.head_size


def forward(model: Any, tokens: Tensor, rows: Rows, work: Work) -> Tensor:
    """Cache the keys and values of one token per row, and return the final hidden states."""
    sums = model.model.embed_tokens(tokens)[None]
    residual = torch.zeros_like(sums[0])

    def normed(sums: Tensor, norm: Any) -> Tensor:
        return add_and_norm(sums, residual, norm.weight, norm.variance_epsilon)

    for layer in model.model.layers:
        sums = _attention(layer.self_attn, normed(sums, layer.input_layernorm), rows, work)
        sums = _mlp(layer.mlp, normed(sums, layer.post_attention_layernorm))
    return normed(sums, model.model.norm)


def _attention(module: Any, x: Tensor, rows: Rows, work: Work) -> Tensor:
    norm, cache = QKNorm(), module.attn.kv_cache
    if hasattr(module, "q_norm"):
        norm = QKNorm(module.q_norm.weight, module.k_norm.weight, module.q_norm.variance_epsilon)
    cos_sin = module.rotary_emb.cos_sin_cache
    queries = rotate_and_store(_linear(module.qkv_proj, x), cos_sin, norm, rows, cache)
    return _linear(module.o_proj, attend(queries, cache, rows, work, module.scaling))


def _mlp(module: Any, x: Tensor) -> Tensor:
    if len(x) > MAX_SPLIT_ROWS:
        return _linear(module.down_proj, swiglu_fwd(module.gate_up_proj(x)[0]))
    return _linear(module.down_proj, gated_linear(x, module.gate_up_proj.weight))


def _linear(module: Any, x: Tensor) -> Tensor:
    """Return a linear layer's output as partial sums, [splits, rows, width]."""
    all_reduces = isinstance(module, RowParallelLinear) and module.tp_size > 1
    if all_reduces or len(x) > MAX_SPLIT_ROWS:
        return module(x)[0][None]
    return split_linear(x, module.weight, module.bias)
