"""The memory that vLLM is given in place of its own: the weights and the KV cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from vllm.distributed import get_tp_group
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

from hybrid3d.models.lora import is_adapter
from hybrid3d.models.vision import is_tower
from hybrid3d.rollout.vllm.lora import Adapters, attach_adapters

LOAD_FORMAT = "hybrid3d"
# vLLM has these small parameters in another form than the trainer, so they are copied to it.
IN_FP32 = ".A_log", ".mlp.gate.weight"
SUMMED_OVER_TP = ".w2_bias"  # Each rank adds all of it, so each gets zeros around its own slice.


class Memory(NamedTuple):
    weights: dict[str, Tensor]
    cache: Tensor
    copies: dict[str, Tensor]  # The loader adds vLLM's own copy of each weight that needs one.
    adapters: Adapters


# vLLM builds its loader and worker from their names, so this is how they learn of the memory.
lent_memory: ContextVar[Memory] = ContextVar("lent_memory")


@contextmanager
def starting_on(memory: Memory) -> Iterator[None]:
    """Make an engine that starts inside this context use `memory` for its weights and KV cache."""
    token = lent_memory.set(memory)
    try:
        yield
    finally:
        lent_memory.reset(token)


@register_model_loader(LOAD_FORMAT)
class BindingLoader(BaseModelLoader):
    """Binds each of vLLM's parameters to a view of the trainer's memory, and loads no files."""

    def download_model(self, model_config: Any) -> None:
        """Do nothing, since the weights come from the trainer's memory and not from files."""

    def load_model(self, *arguments: Any, **options: Any) -> nn.Module:
        def drop_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
            if type(module) is not nn.Linear:  # which goes on to draw random values into it
                parameter.data = parameter.data.new_empty(()).expand(parameter.shape)

        with register_module_parameter_registration_hook(drop_memory) as self._dropping:
            model = super().load_model(*arguments, **options)
        memory = lent_memory.get()
        bound = {w.untyped_storage().data_ptr() for w in memory.weights.values()}
        bound |= {copy.untyped_storage().data_ptr() for copy in memory.copies.values()}
        for name, parameter in model.named_parameters():  # Derived parameters must be views too.
            if parameter.untyped_storage().data_ptr() not in bound:
                raise RuntimeError(f"vLLM made its own {name}, which no update would reach")
        attach_adapters(model, memory.adapters)
        return model

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        self._dropping.remove()
        bind(model, lent_memory.get())


def bind(model: nn.Module, memory: Memory) -> None:
    """Make vLLM's parameters views of the weights, and note the few that must be copies."""
    parameters = dict(model.named_parameters())
    weights = {
        name: weight
        for name, weight in memory.weights.items()
        if not (is_adapter(name) or is_tower(name))
    }
    if unmatched := parameters.keys() ^ weights.keys():
        raise RuntimeError(f"the switch and vLLM disagree on having {', '.join(sorted(unmatched))}")
    for name, parameter in parameters.items():
        weight = weights[name]
        if (parameter.shape, parameter.dtype) == (weight.shape, weight.dtype):
            parameter.data = weight
            continue
        parameter.data = copy = weight.new_zeros(parameter.shape, dtype=parameter.dtype)
        if name.endswith(SUMMED_OVER_TP):
            tp = get_tp_group()
            copy = copy.chunk(tp.world_size, dim=-1)[tp.rank_in_group]
        if copy.shape != weight.shape or not name.endswith((SUMMED_OVER_TP, *IN_FP32)):
            raise RuntimeError(f"vLLM's {name} is {parameter.dtype} {tuple(parameter.shape)}")
        memory.copies[name] = copy.copy_(weight)


class AllocateFromCache(TorchFunctionMode):
    """Serves vLLM's KV cache from `cache`. vLLM allocates it as one tensor of int8 zeros."""

    def __init__(self, cache: Tensor) -> None:
        super().__init__()
        self._cache = cache.view(torch.int8)

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if getattr(function, "__name__", "") != "zeros" or options.get("dtype") != torch.int8:
            return function(*arguments, **options)
        # vLLM copies blocks through the whole storage, so the cache needs a storage of its own.
        start = self._cache.storage_offset()
        storage = self._cache.untyped_storage()[start : start + arguments[0]]
        return self._cache.new_empty(0).set_(storage).zero_()
