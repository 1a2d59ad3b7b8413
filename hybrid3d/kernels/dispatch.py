"""Choose between an operation's Triton kernel and its plain torch implementation."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

Operation = Callable[..., Tensor]


def by_device(*, cpu: Operation, gpu: Operation) -> Operation:
    """Return a function that calls `cpu` or `gpu`, depending on where its first argument is."""

    def dispatch(first: Tensor, *rest: Any) -> Tensor:
        return gpu(first, *rest) if first.is_cuda else cpu(first, *rest)

    return dispatch
