"""The RMSNorm kernels, against the formula in float64."""

import pytest
import torch

from hybrid3d.kernels import rms_norm
from hybrid3d.kernels.card import INTERPRETER

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)


@pytest.mark.parametrize("norm", [rms_norm.rms_norm_triton, rms_norm.rms_norm_torch])
@pytest.mark.parametrize("as_residual", [False, True])
@pytest.mark.parametrize("shape, zero_centered", [((7, 1, 1536), False), ((37, 5, 24), True)])
def test_the_norm_and_its_gradients(shape, zero_centered, as_residual, norm, monkeypatch):
    monkeypatch.setattr(rms_norm, "BACKWARD_PROGRAMS_PER_SM", 2)
    monkeypatch.setattr(rms_norm, "current_card", lambda: INTERPRETER._replace(sms=1))
    torch.manual_seed(0)
    x, *outer = torch.randn(3, *shape).to(DEVICE, DTYPE)
    weight = torch.randn(shape[-1]).to(DEVICE, DTYPE)

    def plain(x, weight, eps, zero_centered):
        return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (weight + zero_centered), x

    def with_gradients(function, dtype):
        inputs = [each.to(dtype).detach().requires_grad_() for each in (x, weight)]
        outputs = function(*inputs, 0.5, zero_centered)[: 1 + as_residual]
        loss = sum((a * b).sum() for a, b in zip(outputs, outer, strict=False))
        return *outputs, *torch.autograd.grad(loss, inputs)

    found, right = with_gradients(norm, DTYPE), with_gradients(plain, torch.float64)
    for got, want in zip(found, right, strict=True):
        assert (got - want).norm() < (1e-5 if DEVICE == "cpu" else 5e-3) * want.norm()
