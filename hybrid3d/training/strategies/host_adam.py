"""AdamW whose master weights and moments stay in host memory, and are stepped by the CPU.

Megatron's own version keeps a copy of all gradients on the host too, and does not serve FSDP.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw as torch_adamw

from hybrid3d.config.schema import Optim
from hybrid3d.kernels.adamw import AdamStep, adamw_torch
from hybrid3d.training.strategies.offload import Pinned

CHUNK = 2**24  # Gradients pass through two host buffers of this many elements.


class HostAdam:
    """Takes over some of an optimizer's fp32 master weights, which are flat."""

    def __init__(
        self,
        masters: Sequence[Tensor],
        copies: Sequence[Tensor],
        moments: Mapping[str, torch.dtype],
        config: Optim,
        device: torch.device,
    ) -> None:
        """Move `masters` to the host. Those that are only `copies` of weights leave the device."""
        self._config, self._copies, self._on_gpu = config, set(copies), device.type == "cuda"
        size = min(CHUNK, max(map(len, masters), default=0))
        buffers = [torch.empty(size, device="meta")] * 2 if masters else []
        self._pinned = Pinned([*buffers, *masters], device)
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        for master, weight in zip(masters, self._pinned.tensors[2:], strict=True):
            zeros = {name: torch.zeros_like(weight, dtype=kind) for name, kind in moments.items()}
            self.state[master] = {"weight": weight.copy_(master.detach()), **zeros}
        self._free_copies()

    def _free_copies(self) -> None:
        for master in self._copies:
            master.data = master.data.new_empty(()).expand(master.shape)

    @contextmanager
    def stepped(self, update: int, groups: Sequence[dict[str, Any]]) -> Iterator[None]:
        """Make update number `update`, and let the masters show their new values in this context.

        `groups` are the optimizer's, with their rates. A master that has left the device borrows
        the memory of its gradient. Each loses its `grad`, so the device's Adam does not step it.
        """
        chunks: list[Any] = []
        for group in groups:
            for master in (each for each in group["params"] if each in self.state):
                gradient, master.grad = master.grad, None
                if master in self._copies:
                    master.data = gradient
                tensors = gradient, master.data, *self.state[master].values()
                chunks += [
                    (group, *x) for x in zip(*(t.split(CHUNK) for t in tensors), strict=True)
                ]
        arriving = self._fetch(chunks[0][1], 0) if chunks else None
        for index, (group, _, target, weight, *moments) in enumerate(chunks, 1):
            assert arriving
            gradient, copied = arriving
            arriving = self._fetch(chunks[index][1], index) if index < len(chunks) else None
            if copied:
                copied.synchronize()
            self._step(weight, gradient, moments, update, group)
            target.copy_(weight, non_blocking=True)
        try:
            yield
        finally:
            self._free_copies()

    def _fetch(self, gradient: Tensor, index: int) -> tuple[Tensor, Any]:
        """Start copying a gradient to the host. Return its buffer, and on a GPU an event."""
        buffer = self._pinned.tensors[index % 2][: len(gradient)].copy_(gradient, non_blocking=True)
        return buffer, torch.cuda.current_stream().record_event() if self._on_gpu else None

    def _step(
        self, weight: Tensor, gradient: Tensor, moments: list[Tensor], update: int, group: Any
    ) -> None:
        (first, second), config, decay = moments, self._config, group["weight_decay"]
        if torch.bfloat16 in (first.dtype, second.dtype):
            scalars = AdamStep.of(update, group["lr"], config.betas, config.eps, decay)
            adamw_torch(weight, gradient, first, second, scalars)
            return
        torch_adamw(
            [weight], [gradient], [first], [second], [], [torch.tensor(update - 1.0)],
            fused=True, amsgrad=False, maximize=False, lr=group["lr"], weight_decay=decay,
            beta1=config.betas[0], beta2=config.betas[1], eps=config.eps,
        )  # fmt: skip
