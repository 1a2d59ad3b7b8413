"""megatron-core's distributed AdamW, with its state allocated at once and parked on request."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from hybrid3d.config.schema import Trained
from hybrid3d.training.megatron_private import optimizer_shards
from hybrid3d.training.offload import Offload

MOMENTS = "exp_avg", "exp_avg_sq"


class Optimizer:
    def __init__(
        self, stages: list[Any], config: Trained, dtype: torch.dtype, device: torch.device
    ) -> None:
        """`stages` are wrapped for DP, and loaded: the fp32 master copy is made from them."""
        self._clip, self.updates = config.optim.clip_grad, 0
        settings = OptimizerConfig(
            lr=config.optim.lr,
            adam_beta1=config.optim.betas[0],
            adam_beta2=config.optim.betas[1],
            adam_eps=config.optim.eps,
            bf16=dtype == torch.bfloat16,
            params_dtype=dtype,
            use_distributed_optimizer=True,
            overlap_param_gather=config.megatron.overlap_param_gather,
        )
        self._chain = get_megatron_optimizer(settings, stages, use_gloo_process_groups=False)
        adams = [
            each.optimizer for each in self._chain.chained_optimizers
        ]  # experts have their own
        self.groups = [group for adam in adams for group in adam.param_groups]
        torch_adam = isinstance(adams[0], torch.optim.AdamW)  # else NVIDIA's FusedAdam
        for group in self.groups:
            group["weight_decay"] = config.optim.weight_decay * group["wd_mult"]
            if torch_adam:
                group["fused"] = True

        # Made now, so that none of it lands in the lent block at the first step.
        self._shards = list(optimizer_shards(self._chain))
        parked: list[Tensor] = []
        for parameter, _, master, adam in self._shards:
            moments = {name: torch.zeros_like(master) for name in MOMENTS}
            step = {"step": torch.zeros((), device=device)} if torch_adam else {}
            adam.state[master] = moments | step
            parked += moments.values()
            if parameter.dtype != master.dtype:  # in fp32 the master is the parameter itself
                parked.append(master)
        self._offload = Offload(parked if config.megatron.optimizer_offload else [], device)

    def on_device(self, changed: bool = True) -> AbstractContextManager[None]:
        """The other methods work only inside this."""
        return self._offload.on_device(changed)

    def step(self, lr: float) -> float:
        """Clip and apply the gradient, unless it is not finite. Returns its norm."""
        self._offload.wait()
        self._chain.prepare_grads()
        norm = self._chain.get_grad_norm()
        if math.isfinite(norm):
            if 0 < self._clip < norm:
                gradients = [master.grad for _, _, master, _ in self._shards]
                torch._foreach_mul_(gradients, self._clip / (norm + 1e-6))  # type: ignore[arg-type]
            for group in self.groups:
                group["lr"] = lr
            self._chain.step_with_ready_grads()
            self.updates += 1
        self._chain.zero_grad()
        return norm

    def adopt_weights(self) -> None:
        """Take the model's weights as the master copy, after they were replaced."""
        self._offload.wait()
        self._chain.reload_model_params()

    def state(self) -> Iterator[tuple[Tensor, range, dict[str, Tensor]]]:
        """Each parameter, the elements of it that this rank updates, and their fp32 state."""
        self._offload.wait()
        for parameter, part, master, adam in self._shards:
            moments = {name: adam.state[master][name] for name in MOMENTS}
            yield parameter, part, {"weight": master.detach(), **moments}
