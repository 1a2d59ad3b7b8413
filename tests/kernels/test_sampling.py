"""The sampling kernel and its twin, against softmax. Without a GPU, Triton interprets."""

import numpy as np
import pytest
import torch

from hybrid3d.kernels import sampling as module
from hybrid3d.kernels.decode.step import draw_torch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on log(0) and NaN
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["kernel", "twin"])
def draw(request):
    sample, device = (module.draw, DEVICE) if request.param == "kernel" else (draw_torch, "cpu")

    def draw(logits, seeds, positions, temperature=1.0, scale=1.0, allowed=None):
        """The requests stand in another order than the rows."""
        rows = len(logits)
        requests = torch.arange(rows, dtype=torch.int32).flip(0)
        seeds, positions = (torch.as_tensor(x).expand(rows).clone() for x in (seeds, positions))
        inputs = logits, positions, requests, torch.full([rows], temperature), seeds.flip(0)
        allowed = None if allowed is None else allowed.to(device)
        return [x[:, 0].cpu() for x in sample(*(x.to(device) for x in inputs), scale, allowed)]

    draw.rows = {"cuda": 1_000_000, "cpu": 300}[DEVICE] if request.param == "kernel" else 20_000
    return draw


@pytest.mark.parametrize("changing", ["seed", "position"])
def test_tokens_follow_the_softmax(changing, draw, monkeypatch):
    """Noise shared by the two stages, or a block's peak taken for its mass, fails this."""
    monkeypatch.setattr(module, "BLOCK_SIZE", 4)
    logits = torch.tensor([1, 1, 1, 1, 2, -1, 0, -torch.inf, 0, 1.5])
    rows = draw.rows
    counting = torch.arange(rows)
    streams = (counting << 32, 7) if changing == "seed" else (2**62 + 5, counting)
    tokens, _ = draw(logits.repeat(rows, 1), *streams)
    seen, expected = tokens.bincount(minlength=10), logits.softmax(0) * rows
    assert seen[7] == 0
    assert ((seen - expected) ** 2 / expected).nansum() < 26  # χ² with 8 degrees, p = 0.001


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_log_probs_greedy_rows_and_independence_from_the_batch(dtype, draw):
    torch.manual_seed(0)
    padded = (torch.randn(6, 5056) - 30).to(dtype)
    padded[:, 5001:], padded[0, :2048], padded[1, 5000] = 99, -torch.inf, -25
    logits, seeds = padded.to(DEVICE)[:, :5001], torch.arange(6)
    want = logits.float().log_softmax(1).cpu()
    for temperature in 0.0, 1.0:
        tokens, log_probs = draw(logits, seeds, 9, temperature)
        torch.testing.assert_close(log_probs, want[range(6), tokens], rtol=0, atol=2e-5)
        assert torch.equal(tokens, want.argmax(1)) == (temperature == 0)
    assert torch.equal(draw(logits[2:5], seeds[2:5], 9)[0], tokens[2:5])


def test_only_allowed_tokens_are_drawn_and_their_log_probs_are_the_whole_vocabularys(draw):
    torch.manual_seed(0)
    logits = torch.randn(40, 5000, device=DEVICE)
    allowed, kept = torch.full_like(logits, -torch.inf), [3, 4, 4999]
    allowed[:, kept] = logits[:, kept]
    tokens, log_probs = draw(logits, torch.arange(40), 9, allowed=allowed)
    assert set(tokens.tolist()) == set(kept)
    torch.testing.assert_close(log_probs, logits.log_softmax(1).cpu()[range(40), tokens])


@pytest.mark.parametrize("top_k", [False, True])
def test_the_temperature_is_applied_in_fp32(top_k, draw):
    """Scaling these logits in bf16 would move their log-probs by up to 0.1."""
    torch.manual_seed(0)
    logits = (torch.randn(20, 5000, device=DEVICE) + 30).bfloat16()
    scaled = logits.float() / 0.7
    allowed = scaled.where(scaled >= scaled.topk(5).values[:, -1:], -torch.inf) if top_k else None
    tokens, log_probs = draw(logits, torch.arange(20), 9, scale=1 / 0.7, allowed=allowed)
    assert torch.equal(tokens, draw(scaled, torch.arange(20), 9, allowed=allowed)[0])
    want = scaled.log_softmax(1).cpu()[range(20), tokens]
    torch.testing.assert_close(log_probs, want, rtol=0, atol=2e-5)


def test_nan_gives_a_word_that_exists_and_a_log_prob_that_fails_the_check(draw, monkeypatch):
    monkeypatch.setattr(np, "nanargmax", np.argmax)  # The interpreter's raises if all are NaN.
    tokens, log_probs = draw(torch.full([2, 4100], torch.nan), 1, 1)
    assert ((tokens >= 0) & (tokens < 4100)).all() and log_probs.isnan().all()
