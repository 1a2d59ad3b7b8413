"""The products that apply SwiGLU, against autograd. Without a GPU, Triton interprets."""

import pytest
import torch
import torch.nn.functional as F

from hybrid3d.kernels import gated_mlp
from hybrid3d.kernels.card import current_card
from tests.kernels.tensors import DEVICE, assert_near, random

ON_GPU = DEVICE == "cuda"
pytestmark = pytest.mark.skipif(
    ON_GPU and current_card().capability != (9, 0), reason="only Hopper runs these kernels"
)
# Tokens, hidden size and width. Some end inside a tile, and the last has several for each program.
SIZES = [(1, 64, 128), (130, 80, 336), (257, 128, 512), (2300, 1536, 8960)][: 4 if ON_GPU else 3]


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    torch.manual_seed(0)
    if not ON_GPU:
        monkeypatch.setattr(gated_mlp, "current_card", lambda: current_card()._replace(sms=2))


def swiglu(both):
    gate, up = both.chunk(2, dim=1)
    return F.silu(gate) * up


@pytest.mark.parametrize(("tokens", "hidden", "width"), SIZES)
def test_the_first_product_gives_the_same_swiglu_whether_it_keeps_its_output(tokens, hidden, width):
    x = random(tokens, hidden)
    weight = random(2 * width, hidden) * hidden**-0.5
    want = x.float() @ weight.float().T
    both, inner = gated_mlp.gate_and_up_triton(x, weight, keep=True)
    assert_near(both, want)
    assert_near(inner, swiglu(want))
    nothing, same = gated_mlp.gate_and_up_triton(x, weight, keep=False)
    assert nothing is None
    assert same.equal(inner)


@pytest.mark.parametrize(("tokens", "hidden", "width"), SIZES)
def test_the_second_products_gradient_goes_back_through_the_swiglu(tokens, hidden, width):
    both = random(tokens, 2 * width)
    weight = random(hidden, width) * hidden**-0.5
    dout = random(tokens, hidden)
    exact = both.float().requires_grad_()
    (swiglu(exact) @ weight.float().T).backward(dout.float())
    assert_near(gated_mlp.gate_and_up_gradient_triton(dout, weight, both), exact.grad)
