"""The product that applies SwiGLU, against torch. Without a GPU, Triton interprets."""

import pytest
import torch
import torch.nn.functional as F

from hybrid3d.kernels import gated_mlp
from hybrid3d.kernels.card import current_card
from tests.kernels.tensors import DEVICE, assert_near, random

ON_GPU = DEVICE == "cuda"
pytestmark = pytest.mark.skipif(
    ON_GPU and current_card().capability != (9, 0), reason="only Hopper runs this kernel"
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
def test_the_product_gives_the_same_swiglu_whether_it_keeps_its_output(tokens, hidden, width):
    x = random(tokens, hidden)
    weight = random(2 * width, hidden) * hidden**-0.5
    want = x.float() @ weight.float().T
    both, inner = gated_mlp.gate_and_up_triton(x, weight, keep=True)
    assert_near(both, want)
    assert_near(inner, swiglu(want))
    nothing, same = gated_mlp.gate_and_up_triton(x, weight, keep=False)
    assert nothing is None
    assert same.equal(inner)


@pytest.mark.parametrize("rank", [8, 64, 72])
@pytest.mark.parametrize(("tokens", "hidden", "width"), SIZES[1:])
def test_an_adapters_output_is_added_before_swiglu(tokens, hidden, width, rank):
    x = random(tokens, hidden)
    weight = random(2 * width, hidden) * hidden**-0.5
    narrow = random(tokens, rank)
    b = random(2 * width, rank) * rank**-0.5
    want = x.float() @ weight.float().T + narrow.float() @ b.float().T
    both, inner = gated_mlp.gate_and_up_triton(x, weight, True, gated_mlp.Factors(narrow, b))
    assert_near(both, want)
    assert_near(inner, swiglu(want))


def test_an_adapter_of_an_odd_rank_gives_the_same_result():
    x, weight = random(600, 64), random(256, 64) / 8
    narrow, b = random(600, 6), random(256, 6) / 2
    _, inner = gated_mlp.gate_and_up(x, weight, False, gated_mlp.Factors(narrow, b))
    assert_near(inner, swiglu(x.float() @ weight.float().T + narrow.float() @ b.float().T), 0.02)


def test_a_weight_at_an_odd_address_gives_the_same_result():
    x = random(600, 64)
    weight = (random(1 + 256 * 64) / 8)[1:].view(256, 64)
    _, inner = gated_mlp.gate_and_up(x, weight, keep=False)
    assert_near(inner, swiglu(x.float() @ weight.float().T))
