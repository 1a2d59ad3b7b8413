"""Choose between an operation's Triton kernel and its plain torch implementation."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

Result = TypeVar("Result")


def by_device(*, cpu: Callable[..., Result], gpu: Callable[..., Result]) -> Callable[..., Result]:
    """Return a function that calls `cpu` or `gpu`, depending on where its first argument is."""

    def dispatch(first: Tensor, *rest: Any) -> Result:
        return gpu(first, *rest) if first.is_cuda else cpu(first, *rest)

    return dispatch
