"""The Triton kernels and their plain twins, against autograd. Without a GPU, Triton interprets."""

import importlib

import pytest
import torch
import torch.nn.functional as F

from hybrid3d.training import ops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["plain", "triton"])
def implementation(request):
    torch.manual_seed(0)
    if request.param == "plain":
        return ops, "cpu"
    return importlib.import_module("hybrid3d.training.kernels"), DEVICE


def test_rope_is_a_complex_rotation(implementation):
    module, device = implementation
    x = torch.randn(5, 3, 40, device=device)[:, :, 8:20]  # strided, as keys come out of QKV
    angles = torch.randn(5, 6, device=device)
    want = (
        torch.complex(*x.chunk(2, dim=-1)) * torch.polar(torch.ones_like(angles), angles)[:, None]
    )
    turned = module.rotate(x, angles.cos(), angles.sin(), 1.0)
    torch.testing.assert_close(turned, torch.cat([want.real, want.imag], dim=-1))
    torch.testing.assert_close(module.rotate(turned, angles.cos(), angles.sin(), -1.0), x)


def test_swiglu_and_its_gradient(implementation):
    module, device = implementation
    x, outer = (
        torch.randn(3, 2600, device=device, requires_grad=True),
        torch.randn(3, 1300, device=device),
    )
    want = F.silu(x[:, :1300]) * x[:, 1300:]
    want.backward(outer)
    torch.testing.assert_close(module.swiglu(x.detach()), want)
    torch.testing.assert_close(module.swiglu_gradient(x.detach(), outer), x.grad)


@pytest.mark.parametrize("words", [37, 9001])
def test_softmax_sums_and_the_logit_gradient(implementation, words):
    module, device = implementation
    logits = (3 * torch.randn(4, words, device=device) - 20).requires_grad_()
    labels, outer = (
        torch.tensor([0, words - 1, -5, words], device=device),
        torch.randn(2, 4, device=device),
    )
    z = logits / 0.7
    normaliser, mean = z.logsumexp(1), (z.softmax(1) * z).sum(1)
    picked = torch.stack([z[0, 0], z[1, -1], 0 * z[2, 0], 0 * z[3, 0]])  # two are another rank's
    torch.stack([picked - normaliser, normaliser - mean]).backward(outer)

    peak, total, weighted = module.softmax_sums(logits.detach(), 1 / 0.7)
    torch.testing.assert_close(
        (peak + total.log(), weighted / total), (normaliser, mean), rtol=1e-5, atol=1e-4
    )
    terms = torch.stack([normaliser, mean, *outer]).detach()
    got = module.logit_gradient(logits.detach().clone(), labels, terms, 1 / 0.7)
    torch.testing.assert_close(got, logits.grad, rtol=1e-3, atol=1e-4)
