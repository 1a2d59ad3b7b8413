"""Lets a kernel start before the previous one ends, by CUDA's programmatic dependent launch (PDL).

A kernel that is launched with `options` must call `wait_for_previous_kernel` before it reads that
kernel's results, and before it writes anything. It may read older results earlier, because that
call lets the next kernel start only after its own wait. So the kernels load their small weights
first: the large ones have pushed those out of the L2 cache, and each would be a wait for memory.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Triton reads a kernel's annotations as its own types, so pointers and sizes are not annotated.

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hybrid3d.kernels.card import current_card

MAX_PDL_ROWS = 256  # Larger steps were slower with it.


def options(rows: Tensor) -> dict[str, bool]:
    """Return a launch's keywords. GPUs before Hopper have no PDL, nor has Triton's interpreter."""
    overlaps = current_card().has_dependent_launch and len(rows) <= MAX_PDL_ROWS
    return {"PDL": True, "launch_pdl": True} if overlaps else {"PDL": False}


@triton.jit
def wait_for_previous_kernel(PDL: tl.constexpr):
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
