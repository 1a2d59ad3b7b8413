"""The decode step's kernels for experts, and their torch twins, against a loop over the routes."""

import pytest
import torch
import torch.nn.functional as F

from hybrid3d.kernels.decode import experts
from tests.kernels.tensors import assert_near, random

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("route", [experts.route_triton, experts.route_torch])
@pytest.mark.parametrize("count, top_k, normalize", [(128, 8, True), (12, 3, False), (4, 4, True)])
def test_each_row_gets_its_best_experts_and_their_shares_of_the_softmax(
    route, count, top_k, normalize
):
    sums = random(3, 5, count, dtype=torch.float32)
    routes = route(sums, top_k, normalize)
    for row, logits in enumerate(sums.sum(0)):
        best = logits.argsort(descending=True)[:top_k]
        assert routes.experts[:, row].tolist() == best.tolist()
        want = logits[best].softmax(0) if normalize else logits.softmax(0)[best]
        torch.testing.assert_close(routes.weights[:, row], want)


def test_a_row_of_nan_gets_experts_that_exist():
    chosen = experts.route_triton(random(1, 2, 12) * torch.nan, 3, True).experts
    assert 0 <= chosen.min() <= chosen.max() < 12


@pytest.mark.parametrize("apply", [experts.apply_experts_triton, experts.apply_experts_torch])
@pytest.mark.parametrize("rows, clamped", [(1, False), (3, False), (3, True)])
def test_each_route_is_its_experts_weighted_output(apply, rows, clamped):
    """Many of gpt-oss's gates and ups are beyond its limit of 7."""
    count, hidden, width = 5, 136, 72
    x = random(rows, hidden)
    stacked = random(count, 2 * width, hidden) / 2, random(count, hidden, width) / 8
    biases = (random(count, 2 * width), 9 * random(count, hidden)) if clamped else ()
    routes = experts.route_triton(random(1, rows, count, dtype=torch.float32), 2, True)
    found = apply(x, experts.ExpertWeights(*stacked, *biases, clamped=clamped), routes)
    for place in range(2):
        for row, expert in enumerate(routes.experts[place].tolist()):
            first, second = (each[expert].float() for each in stacked)
            both = first @ x[row].float()
            if clamped:
                both += biases[0][expert]
                gate, up = both[::2].clamp(max=7), both[1::2].clamp(-7, 7)
                want = second @ ((up + 1) * gate * torch.sigmoid(1.702 * gate)) + biases[1][expert]
            else:
                want = second @ (F.silu(both[:width]) * both[width:])
            assert_near(found[place, row], want * routes.weights[place, row], 2e-2)
