"""This file holds every use of megatron-core's private names. Check it on an upgrade."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from megatron.core import parallel_state
from megatron.core.tensor_parallel import layers
from torch import Tensor

from hybrid3d.parallel_state.layout import Layout
from hybrid3d.parallel_state.world import World
from hybrid3d.training.layers.weight_gradients import add_product


def _snapshot() -> dict[str, Any]:
    names = (name for name in vars(parallel_state) if name.startswith("_") and name.isupper())
    return {name: getattr(parallel_state, name) for name in names}


_BLANK = _snapshot()
_GROUPS: dict[tuple[int | None, ...], dict[str, Any]] = {}


@contextmanager
def process_groups(layout: Layout, world: World) -> Iterator[None]:
    """Make a layout's groups Megatron's current ones. The first use of a layout is a collective.

    Megatron keeps them in module globals, and parts of it read those even when given groups.
    Models with different layouts therefore take turns.
    """
    sizes = (
        layout.tp,
        layout.pp,
        layout.chunks if layout.chunks > 1 else None,
        layout.ep,
        layout.expert_tp,
    )
    vars(parallel_state).update(_GROUPS.get(sizes, _BLANK))
    if sizes not in _GROUPS:
        minutes = world.timeout.total_seconds() / 60
        parallel_state.initialize_model_parallel(
            *sizes[:3],
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=layout.expert_tp,
            distributed_timeout_minutes=minutes,
            create_gloo_process_groups=False,
        )
        _GROUPS[sizes] = _snapshot()
    try:
        yield
    finally:  # Megatron's scratch buffer would otherwise stay allocated in the lent block.
        parallel_state.get_global_memory_buffer().buffer.clear()


def accumulate_in_products(decoder: Any) -> None:
    """Have the linear layers add to the fp32 gradients directly.

    The config's key for that needs Apex. Here torch's product takes the place of its extension.
    """
    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
        wgrad_gemm_accum_fp32=lambda x, dout, total: add_product(total, dout.T, x)
    )
    layers.HAVE_TE = False  # Else they would keep dummy gradients, which always lie on a GPU.
    for module in decoder.modules():
        if hasattr(module, "fuse_wgrad_accumulation"):  # Transformer Engine's
            module.fuse_wgrad_accumulation = True
        elif hasattr(module, "gradient_accumulation_fusion"):
            module.gradient_accumulation_fusion = True


def optimizer_shards(chain: Any) -> Iterator[tuple[Tensor, range, Tensor, Any]]:
    """Yield (parameter, element range, fp32 master, Adam) for each shard this rank updates."""
    for optimizer in chain.chained_optimizers:
        for parameters, shards in (
            *zip(optimizer.model_fp32_groups, optimizer.shard_fp32_groups, strict=True),
            *zip(
                optimizer.model_float16_groups,
                optimizer.shard_fp32_from_float16_groups,
                strict=True,
            ),
        ):
            for parameter, shard in zip(parameters, shards, strict=True):
                part = optimizer._get_model_param_range_map(parameter)["param"]
                yield parameter, range(part.start, part.end), shard, optimizer.optimizer
