"""Gated DeltaNet's kernels on a packed tree, against a loop over each path's tokens."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from hybrid3d.kernels.convolution import convolve_torch, convolve_triton
from hybrid3d.kernels.delta_rule import Inputs, Sequences, delta_rule, gated_norm
from hybrid3d.training.packed_recurrence import recurrence
from tests.kernels.tensors import ints

GPU = torch.cuda.is_available()
DEVICE, DTYPE, SIZE = ("cuda", torch.bfloat16, 128) if GPU else ("cpu", torch.float32, 8)
# Each run's length, and the run that it continues. Some are shorter than the convolution.
APART = [(1, None), (2, None), (64, None), (133, None), (2, None)]
TREES = [(70, None), (66, 0), (1, 0), (1, 2), (9, 3), (2, 3), (5, 0), (1, None), (3, 7), (4, None)]
each_packing = pytest.mark.parametrize("runs", [APART, TREES], ids=["apart", "trees"])


def paths_of(runs):
    paths = []
    start = 0
    for length, parent in runs:
        before = [] if parent is None else paths[parent]
        paths.append(np.array([*before, *range(start, start + length)]))
        start += length
    return paths


def tables_of(runs, taps):
    ends = np.cumsum([0, *(length for length, _ in runs)]).tolist()
    return recurrence(paths_of(runs), Sequences(ends, ints(ends)), taps, ints)


def random(runs, *shape):
    return torch.randn(sum(length for length, _ in runs), *shape).to(DTYPE)


def plain_convolution(x, weight, normalise):
    taps = weight.shape[2]
    padded = F.pad(x.flatten(1), (0, 0, taps - 1, 0))
    total = sum(padded[tap : tap + len(x)] * weight[:, 0, tap] for tap in range(taps))
    out = F.silu(total).view(x.shape)
    return out / (out.square().sum(-1, keepdim=True) + 1e-6).sqrt() if normalise else out


def plain_delta_rule(q, k, v, log_decay, beta):
    q, k = (x.repeat_interleave(2, dim=1) for x in (q, k))
    state, outputs = v.new_zeros(4, SIZE, SIZE), []
    for t in range(len(q)):
        state = state * log_decay[t].exp()[:, None, None]
        error = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
        state = state + torch.einsum("h,hk,hv->hkv", beta[t], k[t], error)
        outputs.append(torch.einsum("hk,hkv->hv", q[t], state) * SIZE**-0.5)
    return torch.stack(outputs)


def assert_same_with_gradients(kernel, plain, runs, per_token, weights=()):
    exact = [x.double().requires_grad_() for x in (*per_token, *weights)]
    rows, rest = exact[: len(per_token)], exact[len(per_token) :]
    each = zip(paths_of(runs), runs, strict=True)
    want = torch.cat([plain(*(x[path] for x in rows), *rest)[-own:] for path, (own, _) in each])
    inputs = [x.to(DEVICE).requires_grad_() for x in (*per_token, *weights)]
    got = kernel(*inputs)
    outer = torch.randn(want.shape).to(DTYPE)
    for found, right in zip(
        (got, *torch.autograd.grad(got, inputs, outer.to(DEVICE))),
        (want, *torch.autograd.grad(want, exact, outer.double())),
        strict=True,
    ):
        assert (found.cpu() - right).norm() < (0.02 if GPU else 1e-5) * right.norm()


@each_packing
@pytest.mark.parametrize("convolve", [convolve_torch, convolve_triton])
@pytest.mark.parametrize("size, taps, normalise", [(SIZE, 4, True), (SIZE, 4, False), (6, 3, True)])
def test_the_convolution_reads_each_tokens_own_past(runs, convolve, size, taps, normalise):
    def kernel(x, weight):
        beside_others = torch.cat([x + 1, x], dim=2)  # as in a projection's output
        return convolve(beside_others[..., size:], weight, windows, normalise)

    torch.manual_seed(0)
    windows = tables_of(runs, taps).windows
    plain = partial(plain_convolution, normalise=normalise)
    weight = torch.randn(2 * size, 1, taps).to(DTYPE)
    assert_same_with_gradients(kernel, plain, runs, [random(runs, 2, size)], [weight])


@each_packing
def test_the_recurrence_starts_from_the_state_after_each_runs_own_past(runs):
    if GPU:
        pytest.importorskip("fla")
    torch.manual_seed(0)
    q, k = (F.normalize(random(runs, 2, SIZE), dim=-1) for _ in range(2))
    log_decay = -random(runs, 4).float().abs() / 50
    inputs = q, k, random(runs, 4, SIZE), log_decay, random(runs, 4).sigmoid()
    _, *tree = tables_of(runs, 4)
    assert_same_with_gradients(
        lambda *x: delta_rule(Inputs(*x), *tree), plain_delta_rule, runs, inputs
    )


def test_the_norm_comes_before_its_gate():
    def plain(x, gate, weight):
        return x / (x.square().mean(-1, keepdim=True) + 0.5).sqrt() * weight * gate * gate.sigmoid()

    if GPU:
        pytest.importorskip("fla")
    torch.manual_seed(0)
    inputs = random(APART, 4, SIZE), random(APART, 4, SIZE)
    weight = torch.randn(SIZE).to(DTYPE)
    assert_same_with_gradients(lambda *x: gated_norm(*x, 0.5), plain, APART, inputs, [weight])


def test_fla_does_not_choose_a_back_end_that_needs_nvcc():
    backends = pytest.importorskip("fla.backends")
    flash_qla = pytest.importorskip("fla.ops.gated_delta_rule.backends.flash_qla")
    assert not backends.TileLangBackend().is_enabled()
    assert not flash_qla.FlashQLABackend().is_enabled()
