"""Time the training attention beside cuDNN's, on a GPU: python -m benchmarks.attention

Each figure is one layer's forward and backward pass on a single sequence, with Qwen2-7B's heads.
"""

import argparse
import json
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench

from hybrid3d.kernels.attention import attend
from hybrid3d.training.packing import pack
from hybrid3d.training.sharing import Branch
from tests import tiny

HEADS, HEAD_DIM = (28, 4, 4), 128  # of the queries, keys and values


def measure(length: int) -> dict[str, float]:
    sample = tiny.sample(0, np.ones(128), np.ones(length - 127))
    sequences = pack([sample], {0: 0}, [Branch(0, 0)], length, torch.device("cuda")).attention
    options = {"device": "cuda", "dtype": torch.bfloat16, "requires_grad": True}
    inputs = [torch.randn(length, heads, HEAD_DIM, **options) for heads in HEADS]
    outer = torch.randn_like(inputs[0])

    def own() -> None:
        torch.autograd.grad(attend(*inputs, sequences, HEAD_DIM**-0.5), inputs, outer)

    def cudnn() -> None:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            by_head = (x[None].transpose(1, 2) for x in inputs)
            out = F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
        torch.autograd.grad(out, inputs, outer[None].transpose(1, 2))

    start = time.perf_counter()
    own()
    torch.cuda.synchronize()
    first = time.perf_counter() - start
    ours, theirs = (do_bench(each, rep=300, return_mode="median") for each in (own, cudnn))
    return {"ms": ours, "cudnn_ms": theirs, "ratio": ours / theirs, "first_call_s": first}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", type=int, nargs="*", default=[2048, 8192, 9000, 32768])
    for length in parser.parse_args().lengths:
        figures = {name: round(value, 3) for name, value in measure(length).items()}
        print(json.dumps({"tokens": length} | figures), flush=True)


if __name__ == "__main__":
    main()
