"""Gated DeltaNet's kernels on a packed row, against a loop over each sequence's tokens."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from hybrid3d.kernels.delta_rule import convolve, delta_rule, gated_norm

GPU = torch.cuda.is_available()
DEVICE, DTYPE, SIZE = ("cuda", torch.bfloat16, 128) if GPU else ("cpu", torch.float32, 8)
ENDS = [0, 1, 3, 67, 200, 202]  # Some are shorter than the convolution, and one has three chunks.


def plain_convolution(x, weight):
    padded = F.pad(x, (0, 0, 3, 0))
    return F.silu(sum(padded[tap : tap + len(x)] * weight[:, 0, tap] for tap in range(4)))


def plain_delta_rule(q, k, v, log_decay, beta):
    q, k = (F.normalize(x, dim=-1).repeat_interleave(2, dim=1) for x in (q, k))
    state, outputs = v.new_zeros(4, SIZE, SIZE), []
    for t in range(len(q)):
        state = state * log_decay[t].exp()[:, None, None]
        error = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
        state = state + torch.einsum("h,hk,hv->hkv", beta[t], k[t], error)
        outputs.append(torch.einsum("hk,hkv->hv", q[t], state) * SIZE**-0.5)
    return torch.stack(outputs)


def assert_same_with_gradients(kernel, plain, per_token, weights=()):
    if GPU:
        pytest.importorskip("fla")
    exact = [x.double().requires_grad_() for x in (*per_token, *weights)]
    rows, rest = exact[: len(per_token)], exact[len(per_token) :]
    want = torch.cat([plain(*(x[a:b] for x in rows), *rest) for a, b in pairwise(ENDS)])
    inputs = [x.to(DEVICE).requires_grad_() for x in (*per_token, *weights)]
    got = kernel(*inputs, ENDS, torch.tensor(ENDS, dtype=torch.int32, device=DEVICE))
    outer = torch.randn(want.shape).to(DTYPE)
    for found, right in zip(
        (got, *torch.autograd.grad(got, inputs, outer.to(DEVICE))),
        (want, *torch.autograd.grad(want, exact, outer.double())),
        strict=True,
    ):
        assert (found.cpu() - right).norm() < (0.02 if GPU else 1e-5) * right.norm()


def test_the_convolution_starts_afresh_in_each_sequence():
    torch.manual_seed(0)
    x, weight = torch.randn(ENDS[-1], SIZE).to(DTYPE), torch.randn(SIZE, 1, 4).to(DTYPE)
    assert_same_with_gradients(convolve, plain_convolution, [x], [weight])


def test_the_recurrence_starts_afresh_in_each_sequence():
    torch.manual_seed(0)
    q, k, v = (torch.randn(ENDS[-1], heads, SIZE).to(DTYPE) for heads in (2, 2, 4))
    log_decay, beta = -torch.rand(ENDS[-1], 4) / 5, torch.rand(ENDS[-1], 4).to(DTYPE)
    assert_same_with_gradients(delta_rule, plain_delta_rule, [q, k, v, log_decay, beta])


def test_the_norm_comes_before_its_gate():
    def plain(x, gate, weight):
        return x / (x.square().mean(-1, keepdim=True) + 0.5).sqrt() * weight * gate * gate.sigmoid()

    torch.manual_seed(0)
    x, gate, weight = *torch.randn(2, ENDS[-1], 4, SIZE).to(DTYPE), torch.randn(SIZE).to(DTYPE)
    assert_same_with_gradients(lambda *x: gated_norm(*x[:3], 0.5), plain, [x, gate], [weight])


def test_fla_does_not_choose_a_back_end_that_needs_nvcc():
    backends = pytest.importorskip("fla.backends")
    flash_qla = pytest.importorskip("fla.ops.gated_delta_rule.backends.flash_qla")
    assert not backends.TileLangBackend().is_enabled()
    assert not flash_qla.FlashQLABackend().is_enabled()
