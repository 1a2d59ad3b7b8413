"""Says what this process's GPU offers. The kernels' launch settings follow from it."""

from functools import cache
from typing import Any, NamedTuple

import torch


class Card(NamedTuple):
    capability: tuple[int, int]
    shared_bytes: int  # the most shared memory that one program may have
    sms: int

    @property
    def is_supported(self) -> bool:
        """Whether the card is Ampere or later. Earlier ones have no tensor cores for bf16."""
        return self.capability >= (8, 0)

    @property
    def has_dependent_launch(self) -> bool:
        """Whether a kernel can start before the previous one ends."""
        return self.capability >= (9, 0)

    @property
    def has_little_shared_memory(self) -> bool:
        """Whether a program gets 99 KiB, as on an L40S or an RTX card, rather than 163 or more."""
        return self.shared_bytes < 128 * 1024

    @property
    def has_async_tensor_cores(self) -> bool:
        """Whether the card is Hopper or a data centre's Blackwell.

        The other Blackwell cards, of capability 12, multiply with Ampere's instructions.
        """
        return self.capability[0] in (9, 10)


# Without a GPU, Triton's interpreter runs the kernels. It divides their work as an H100 does.
INTERPRETER = Card((0, 0), 227 * 1024, 132)


@cache
def current_card() -> Card:
    """Return the card of the current CUDA device, which a rank never changes."""
    if not torch.cuda.is_available():
        return INTERPRETER
    gpu: Any = torch.cuda.get_device_properties()  # Its type stub lacks one of these fields.
    return Card(
        (gpu.major, gpu.minor), gpu.shared_memory_per_block_optin, gpu.multi_processor_count
    )
