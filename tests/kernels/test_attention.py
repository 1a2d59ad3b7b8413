"""The attention kernels, against each response alone. Without a GPU, Triton interprets in fp32."""

import numpy as np
import pytest
import torch

from hybrid3d.kernels import attention, attention_tiles, long_attention
from hybrid3d.kernels.card import current_card
from hybrid3d.training import packing
from hybrid3d.training.sharing import Branch
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on NaN
GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
# Each group's prompt and responses. A response of one token has no row.
GROUPS = [(130, [1, 129, 2, 1100 if GPU else 70]), (1, [65]), (64, [3, 66]), (7, [1])]
# Each sequence's tokens in common with the one before, and its others.
TREE = [(0, 90), (70, 30), (80, 75), (150, 3), (81, 66), (0, 9)]
# cuDNN's: with a shared prompt; a prompt alone; and one that needs no padding.
LONG_GROUPS = [(130, [700, 30, 513]), (600, [9, 600]), (12, [501])]


@pytest.fixture(autouse=True, params=[(9, 0), (8, 0)], ids=["descriptors", "pointers"])
def way_of_loading(request, monkeypatch):
    """Load tiles as a card of each capability does. Any card can run both ways."""
    card = current_card()._replace(capability=request.param)
    monkeypatch.setattr(attention, "current_card", lambda: card)


def tree_of_turns():
    samples, plan, sequences, rows = [], [], [torch.arange(0)], 0
    for shared, own in TREE:
        plan.append(Branch(len(samples), shared))
        samples.append(tiny.sample(0, np.zeros(1), np.zeros(shared + own)))
        sequences.append(
            torch.cat([sequences[-1][:shared], torch.arange(rows, rows := rows + own)])
        )
    return samples, plan, sequences[1:], rows


def packed(groups, tiling):
    """The attention of these groups in one row, and the rows of each sequence."""
    if groups is TREE:
        samples, plan, sequences, rows = tree_of_turns()
    else:
        samples, plan, sequences, rows = [], [], [], 0
    for group, (prompt, lengths) in enumerate(() if groups is TREE else groups):
        plan += [Branch(len(samples) + i, prompt if i else 0) for i in range(len(lengths))]
        prompt_rows, rows = torch.arange(rows, rows + prompt), rows + prompt
        for n in lengths:
            samples.append(tiny.sample(group, np.zeros(prompt), np.zeros(n)))
            sequences.append(torch.cat([prompt_rows, torch.arange(rows, rows := rows + n - 1)]))
    sequences.append(torch.arange(rows, rows := rows + 5))  # the padding
    first_tokens = np.zeros(len(samples), int)
    batch = packing.pack(samples, first_tokens, plan, rows, torch.device(DEVICE), tilings=[tiling])
    return batch.attention, sequences, rows


@pytest.mark.parametrize("groups", [GROUPS, pytest.param(LONG_GROUPS, marks=pytest.mark.gpu)])
def test_a_nan_in_one_response_reaches_no_other(groups, monkeypatch):
    monkeypatch.setattr(long_attention, "LEAST_QUERIES", 512 if groups is LONG_GROUPS else 4096)
    runs, sequences, rows = packed(groups, attention_tiles.Tiling())
    prompt = groups[0][0]
    spoilt = next(own for own in sequences if len(own) > prompt)[prompt:]
    inputs = [torch.randn(rows, 2, 64 if GPU else 16).to(DEVICE, DTYPE) for _ in range(4)]
    for x in inputs:
        x[spoilt] = torch.nan
    *qkv, outer = (x.requires_grad_() for x in inputs)
    out = attention.TiledAttention.apply(*qkv, runs, 0.2, None, None)
    dq, dk, dv = torch.autograd.grad(out, qkv, outer)
    for name, x in {"out": out, "dq": dq, "dk": dk[prompt:], "dv": dv[prompt:]}.items():
        found = x.isnan().flatten(1).any(1).nonzero()[:, 0].cpu() + rows - len(x)
        assert found.tolist() == spoilt.tolist(), name


def plain_attention(q, k, v, sinks, window):
    """One sequence, with the softmax written out."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
    visible = (distance >= 0) & (distance < (window or len(q)))
    weights = (0.2 * torch.einsum("qhd,khd->hqk", q, k)).exp() * visible
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, v)


HEADS = [(28, 4, 128), (9, 3, 64), (2, 2, 128), (4, 1, 256)] if GPU else [(4, 2, 16)]


@pytest.mark.parametrize(
    ("groups", "window", "with_sinks"),
    [
        (GROUPS, None, False),
        (GROUPS, 70, False),
        (GROUPS, 5, True),
        (TREE, None, False),
        (TREE, 75, True),
        pytest.param(GROUPS, None, True, marks=pytest.mark.gpu),
        pytest.param(LONG_GROUPS, None, False, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(("heads", "kv_heads", "size"), HEADS)
def test_each_response_sees_its_prompt_and_its_own_past(
    heads, kv_heads, size, groups, window, with_sinks, monkeypatch
):
    if size == 256 and current_card().has_little_shared_memory:
        pytest.skip("FlashAttention 2 computes these heads on this card")
    if not GPU:  # so that short runs span several
        monkeypatch.setattr(attention_tiles, "QUERY_SPAN", attention_tiles.TILE_TOKENS)
    monkeypatch.setattr(long_attention, "LEAST_QUERIES", 512 if groups is LONG_GROUPS else 4096)
    tiling = attention_tiles.Tiling.of(window, with_sinks, size)
    runs, sequences, rows = packed(groups, tiling)
    assert len(runs.tiles[tiling].long_sequences) == 4 * (groups is LONG_GROUPS and size < 256)

    assert (runs.tiles[tiling].shared is not None) == (groups is TREE)

    torch.manual_seed(0)
    q, k, v, outer = (torch.randn(rows, n, size).to(DTYPE) for n in (heads, *[kv_heads] * 2, heads))
    given = [q, k, v, *[torch.randn(heads).to(DTYPE)] * with_sinks]
    exact = [x.double().requires_grad_() for x in given]
    want = torch.zeros_like(exact[0])
    for own in sequences:
        alone = (x[own] for x in exact[:3])
        want[own] = plain_attention(*alone, exact[3] if with_sinks else None, window)
    inputs = [x.to(DEVICE).requires_grad_() for x in given]
    sinks = inputs[3] if with_sinks else None
    got = attention.TiledAttention.apply(*inputs[:3], runs, 0.2, window, sinks)
    results = zip(
        (got, *torch.autograd.grad(got, inputs, outer.to(DEVICE))),
        (want, *torch.autograd.grad(want, exact, outer.double())),
        strict=True,
    )
    for name, (found, right) in zip(["output", "dq", "dk", "dv", "dsinks"], results, strict=False):
        error, norms = (x.reshape(len(x), -1).norm(dim=1) for x in (found.cpu() - right, right))
        assert (error < (0.02 if GPU else 1e-5) * (norms + norms.mean())).all(), name
