"""AdamW over a rank's shards. Its state is allocated up front, and can be offloaded to the host."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid3d.config.schema import Optim
from hybrid3d.kernels.adamw import AdamStep, adamw
from hybrid3d.training.strategies.host_adam import HostAdam
from hybrid3d.training.strategies.offload import Offload

MOMENTS = "exp_avg", "exp_avg_sq"


class Shard(NamedTuple):
    """The range `part` of a parameter that this rank updates, with its fp32 master weights."""

    parameter: Tensor
    part: range
    master: Tensor
    adam: Any  # This is torch's AdamW or NVIDIA's FusedAdam.


class Optimizer:
    def __init__(
        self,
        shards: list[Shard],
        config: Optim,
        offload: bool,
        device: torch.device,
        norm: Callable[[], float],
        apply: Callable[[], object],
    ) -> None:
        """Allocate the state of `shards`. The strategy supplies the two callbacks.

        `norm` sets the master weights' gradients and returns the whole model's gradient norm.
        `apply` steps each Adam and copies the new master weights into the model.
        """
        self._shards, self._config, self._norm, self._apply = shards, config, norm, apply
        self.updates = 0
        self._adams = list({id(shard.adam): shard.adam for shard in shards}.values())
        self.groups = [group for adam in self._adams for group in adam.param_groups]
        for group in self.groups:
            group["weight_decay"] = config.weight_decay * group["wd_mult"]
            if "fused" in group:
                group["fused"] = True

        precision = config.override_optimizer_config
        bf16_moments = [
            name
            for name in MOMENTS
            if precision.use_precision_aware_optimizer
            and getattr(precision, f"{name}_dtype") == "bf16"
        ]
        for adam in self._adams if bf16_moments else []:
            adam.step = lambda adam=adam: self._step_with_bf16_moments(adam)

        dtypes = {m: torch.bfloat16 if m in bf16_moments else torch.float32 for m in MOMENTS}
        on_host, self._on_device = _divide(shards, precision.host_fraction)
        copies = [each.master for each in on_host if each.parameter.dtype != each.master.dtype]
        self._host = HostAdam([each.master for each in on_host], copies, dtypes, config, device)
        for each in on_host:  # Transformer Engine's Adam allocates moments for any empty state.
            each.adam.state[each.master] = {"on_host": True}

        # The state is allocated now, so that none of it lands in the lent block at the first step.
        offloaded: list[Tensor] = []
        for parameter, _, master, adam in self._on_device:
            moments = {name: torch.zeros_like(master, dtype=dtypes[name]) for name in MOMENTS}
            step_in_state = isinstance(adam, torch.optim.AdamW)  # FusedAdam counts steps per group.
            step = {"step": torch.zeros((), device=device)} if step_in_state else {}
            adam.state[master] = moments | step
            offloaded += moments.values()
            if parameter.dtype != master.dtype:  # An fp32 parameter is its own master.
                offloaded.append(master)
        self._offload = Offload(offloaded if offload else [], device)

    def on_device(self, changed: bool = True) -> AbstractContextManager[None]:
        """Bring offloaded state to the device. The other methods work only inside this context."""
        return self._offload.on_device(changed)

    def step(self, lr: float) -> float:
        """Clip and apply the gradient if it is finite, and return its norm before clipping."""
        self._offload.wait()
        norm, clip = self._norm(), self._config.clip_grad
        if math.isfinite(norm):
            if 0 < clip < norm and self._shards:
                gradients = [shard.master.grad for shard in self._shards]
                torch._foreach_mul_(gradients, clip / (norm + 1e-6))  # type: ignore[arg-type]
            for group in self.groups:
                group["lr"] = lr
            with self._host.stepped(self.updates + 1, self.groups):
                self._apply()
            self.updates += 1
        self._drop_gradients()
        return norm

    def grad_norm(self) -> float:
        """Return the gradient's norm, and apply nothing."""
        self._offload.wait()
        norm = self._norm()
        self._drop_gradients()
        return norm

    def _drop_gradients(self) -> None:
        for shard in self._shards:
            shard.master.grad = None

    def _step_with_bf16_moments(self, adam: Any) -> None:
        config, update = self._config, self.updates + 1
        for group in adam.param_groups:
            scalars = AdamStep.of(
                update, group["lr"], config.betas, config.eps, group["weight_decay"]
            )
            for master in (each for each in group["params"] if each.grad is not None):
                adamw(
                    master.detach(), master.grad, *(adam.state[master][m] for m in MOMENTS), scalars
                )

    def set_updates(self, updates: int) -> None:
        self.updates = updates
        for _, _, master, adam in self._on_device:
            if "step" in adam.state[master]:
                adam.state[master]["step"].fill_(updates)
        for group in self.groups:
            group["step"] = updates

    def state(self) -> Iterator[tuple[Tensor, range, dict[str, Tensor]]]:
        """Yield each parameter, the elements of it that this rank updates, and their state."""
        self._offload.wait()
        for parameter, part, master, adam in self._shards:
            state = self._host.state.get(master) or {
                "weight": master.detach(),
                **adam.state[master],
            }
            yield parameter, part, {name: state[name] for name in ("weight", *MOMENTS)}


def _divide(shards: list[Shard], fraction: float) -> tuple[list[Shard], list[Shard]]:
    """Return the first shards that make up `fraction` of all their elements, and the others."""
    starts = list(accumulate((len(shard.part) for shard in shards), initial=0))
    count = bisect_left(starts, fraction * starts[-1])
    return shards[:count], shards[count:]
