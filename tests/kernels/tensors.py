"""Makes and compares tensors for the tests of the decode step's kernels."""

import numpy as np
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float16  # The interpreter has no bf16.


def random(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype)


def ints(values):
    return torch.tensor(np.array(values), dtype=torch.int32, device=DEVICE)


def assert_near(found, want, tolerance=6e-3):
    assert found.shape == want.shape
    errors = (found.float() - want).norm(dim=-1) / want.norm(dim=-1)
    assert errors.max() < tolerance
