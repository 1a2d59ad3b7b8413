"""Time the products that apply SwiGLU, at each tiling, on a GPU: python -m benchmarks.gated_mlp"""

import json
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import torch
import triton
from torch import Tensor

from hybrid3d.kernels import gated_mlp
from hybrid3d.kernels.gated_mlp import Tiling

# These are a micro-batch's tokens, the hidden size and the MLP's width.
SHAPES = [(14976, 1536, 8960), (16000, 2048, 6144), (8192, 2560, 9728), (5632, 3584, 18944)]
ANY = 10**6
PLAIN = Tiling(128, 8, 4, True, most_hidden=0)  # cuBLAS, and a pass for SwiGLU
TILINGS = {
    "FORWARD": [
        Tiling(128, 8, 4, True, ANY),
        Tiling(128, 8, 3, True, ANY),
        Tiling(128, 8, 4, False, ANY),
        Tiling(64, 4, 3, False, ANY),
        Tiling(64, 8, 3, False, ANY),
    ],
    "BACKWARD": [
        tiling._replace(prefetch=prefetch)
        for tiling in (
            Tiling(256, 8, 4, True, ANY),
            Tiling(256, 8, 4, False, ANY),
            Tiling(128, 8, 3, False, ANY, registers=128),
        )
        for prefetch in (True, False)
    ],
}
random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def compare(name: str, direction: str, run: Callable[[], Tensor]) -> None:
    """Print each tiling's time, over long enough for the card to reach its power limit."""
    want = None
    for tiling in PLAIN, *TILINGS[direction]:
        with patch.object(gated_mlp, direction, tiling):
            found = run().float()
            milliseconds = triton.testing.do_bench(run, 40, 80, return_mode="median")
        want = found if want is None else want
        error = ((found - want).norm() / want.norm()).item()
        print(json.dumps({"case": name, "tiling": tiling, "ms": milliseconds, "error": error}))


def compare_shape(tokens: int, hidden: int, width: int) -> None:
    x = random(tokens, hidden)
    first = random(2 * width, hidden) * 0.02
    second = random(hidden, width) * 0.02
    both = random(tokens, 2 * width)
    compare(f"{hidden}, kept", "FORWARD", lambda: gated_mlp.gate_and_up(x, first, True)[1])
    compare(f"{hidden}, not kept", "FORWARD", lambda: gated_mlp.gate_and_up(x, first, False)[1])
    backward = partial(gated_mlp.gate_and_up_gradient, x, second, both)
    compare(f"{hidden}, backward", "BACKWARD", backward)


if __name__ == "__main__":
    for shape in SHAPES:
        compare_shape(*shape)
