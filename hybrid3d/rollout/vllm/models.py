"""Chooses the class with which vLLM runs each family, in prefill at least."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.models.registry import ModelRegistry
from vllm.utils.import_utils import resolve_obj_by_qualname

from hybrid3d.kernels.decode.norm import add_and_norm

# By itself vLLM would run the first three through transformers' modules, whose parameters are not
# fused as the trainer's are. Its Qwen3.5 for NVIDIA's cards needs FlashInfer.
CLASSES = {
    "LlamaForCausalLM": "vllm.model_executor.models.llama.LlamaForCausalLM",
    "Qwen2ForCausalLM": "vllm.model_executor.models.llama.LlamaForCausalLM",
    "Olmo3ForCausalLM": "hybrid3d.rollout.vllm.olmo3.Olmo3ForCausalLM",
    "Qwen3_5ForCausalLM": "vllm.model_executor.models.qwen3_5.Qwen3_5ForCausalLM",
    "Qwen3_5MoeForCausalLM": "vllm.model_executor.models.qwen3_5.Qwen3_5MoeForCausalLM",
}
# Qwen3.5's configs ask for states in fp32. FlashInfer's prefill would need nvcc.
RECURRENT_ARGUMENTS = {"gdn_prefill_backend": "triton", "mamba_ssm_cache_dtype": "float32"}


def register_model_class(name: str) -> None:
    """Import and register a model class, so that vLLM does not inspect it in a subprocess.

    That subprocess would take as long as importing vLLM.
    """
    if name in CLASSES:
        found = resolve_obj_by_qualname(CLASSES[name])
    else:
        found = ModelRegistry.models[name].load_model_cls()
    ModelRegistry.register_model(name, found)


def fuse_zero_centered_norms(model: nn.Module) -> None:
    """Give the norms of Gemma and Qwen3.5 one kernel, where vLLM uncompiled launches about ten."""

    def forward(norm: Any, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None:
            return norm.forward_native(x)
        x, residual = x.contiguous(), residual.contiguous()
        return add_and_norm(x[None], residual, norm.weight, norm.variance_epsilon, True), residual

    for module in model.modules():
        if type(module) is GemmaRMSNorm:
            vars(module)["forward"] = partial(forward, module)
