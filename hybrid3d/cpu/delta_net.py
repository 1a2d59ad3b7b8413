"""Implements the core of vLLM's Gated DeltaNet in plain torch, on vLLM's own states."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm import _cpu_ops
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

from hybrid3d.kernels.convolution import unit_length
from hybrid3d.kernels.delta_rule import delta_rule_one


def _core(mixed_qkv: Tensor, b: Tensor, a: Tensor, output: Tensor, layer_name: Any) -> None:
    """Advance each request's states. As on a GPU, a decode step always reads the stored ones."""
    context = get_forward_context()
    if context.attn_metadata is None:  # vLLM passes no metadata in a warm-up run.
        return
    layer = context.no_compile_layers[getattr(layer_name, "value", layer_name)]
    metadata, (histories, states) = context.attn_metadata[layer.prefix], layer.kv_cache
    log_decay, beta = -layer.A_log.exp() * F.softplus(a.float() + layer.dt_bias), b.sigmoid()
    sizes = [size // layer.tp_size for size in (layer.key_dim, layer.key_dim, layer.value_dim)]
    for request, bounds in enumerate(pairwise(metadata.non_spec_query_start_loc.tolist())):
        own, block = slice(*bounds), int(metadata.non_spec_state_indices_tensor[request])
        history, state = histories[block], states[block].mT
        if request >= metadata.num_decodes and not metadata.has_initial_state[request]:
            history.zero_()
            state.zero_()
        inputs = torch.cat([history, mixed_qkv[own]])
        history.copy_(inputs[-len(history) :])
        convolved = F.conv1d(inputs.T, layer.conv1d.weight, groups=sum(sizes)).T
        q, k, v = F.silu(convolved).split(sizes, dim=1)
        q, k = (unit_length(x.float().unflatten(1, (-1, layer.head_k_dim))) for x in (q, k))
        v = v.unflatten(1, (-1, layer.head_v_dim))
        output[own], state[:] = delta_rule_one(q, k, v, log_decay[own], beta[own], state.float())


def install() -> None:
    # On some CPUs, vLLM would pack the convolution's bf16 weights with a kernel that it lacks.
    vars(_cpu_ops).pop("causal_conv1d_weight_pack", None)
    vars(gdn_attention)["register_cpu_gdn_attention_ops"] = lambda: None
    operators: Any = torch.ops.vllm
    operators.cpu_gdn_attention_core = _core
