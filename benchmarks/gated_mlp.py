"""Time the product that applies SwiGLU against cuBLAS, on a GPU: python -m benchmarks.gated_mlp"""

import json
from functools import partial

import torch
import triton

from hybrid3d.kernels.gated_mlp import gate_and_up_cublas, gate_and_up_triton

# These are a micro-batch's tokens, the hidden size and the MLP's width.
SHAPES = [(640, 1536, 8960), (14976, 1536, 8960), (5632, 3584, 18944), (4096, 5120, 25600)]
WARM_UP_MS, TIMED_MS = 60, 120  # The card must reach its power limit.


def compare(tokens: int, hidden: int, width: int) -> None:
    x = torch.randn(tokens, hidden, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn(2 * width, hidden, device="cuda", dtype=torch.bfloat16) * 0.02
    for keep in True, False:
        line = {"tokens": tokens, "hidden": hidden, "width": width, "keep": keep}
        for name, product in ("cublas_ms", gate_and_up_cublas), ("triton_ms", gate_and_up_triton):
            run = partial(product, x, weight, keep)
            line[name] = round(triton.testing.do_bench(run, WARM_UP_MS, TIMED_MS), 3)
        print(json.dumps(line))


if __name__ == "__main__":
    for shape in SHAPES:
        compare(*shape)
