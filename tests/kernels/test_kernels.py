"""The Triton kernels and their plain twins, against autograd. Without a GPU, Triton interprets."""

import pytest
import torch
import torch.nn.functional as F

from hybrid3d.kernels import adamw, log_probs, rope, swiglu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["torch", "triton"])
def implementation(request):
    """Give a function that finds an operation's torch or Triton version, and its device."""
    torch.manual_seed(0)
    device = DEVICE if request.param == "triton" else "cpu"
    return lambda module, name: getattr(module, f"{name}_{request.param}"), device


def test_rope_is_a_complex_rotation(implementation):
    version, device = implementation
    x = torch.randn(5, 3, 40, device=device)[:, :, 8:20]  # strided, as keys come out of QKV
    angles = torch.randn(5, 6, device=device)
    want = (
        torch.complex(*x.chunk(2, dim=-1)) * torch.polar(torch.ones_like(angles), angles)[:, None]
    )
    turned = version(rope, "rotate")(x, angles.cos(), angles.sin(), 1.0)
    torch.testing.assert_close(turned, torch.cat([want.real, want.imag], dim=-1))
    torch.testing.assert_close(version(rope, "rotate")(turned, angles.cos(), angles.sin(), -1.0), x)


def test_qkv_is_split_by_kv_head_with_rope_on_queries_and_keys(implementation):
    version, device = implementation
    qkv, angles = torch.randn(5, 3, 6, 12, device=device), torch.randn(5, 6, device=device)
    turn = torch.polar(torch.ones_like(angles), angles)[:, None, None]
    turned = torch.complex(*qkv.chunk(2, dim=-1)) * turn
    turned = torch.cat([turned.real, turned.imag], dim=-1)
    parts = version(rope, "split_qkv")(qkv, angles.cos(), angles.sin())
    want = turned[:, :, :4].reshape(5, 12, 12), turned[:, :, 4], qkv[:, :, 5]
    torch.testing.assert_close(parts, want)
    torch.testing.assert_close(version(rope, "join_qkv")(*want, angles.cos(), angles.sin()), qkv)


def test_qkvs_bias_is_added_before_rope(implementation):
    version, device = implementation
    split = version(rope, "split_qkv")
    qkv, angles = torch.randn(5, 3, 6, 12, device=device), torch.randn(5, 6, device=device)
    bias = torch.randn(3, 6, 12, device=device)
    want = split(qkv + bias, angles.cos(), angles.sin())
    torch.testing.assert_close(split(qkv, angles.cos(), angles.sin(), bias.flatten()), want)


def test_swiglu_and_its_gradient(implementation):
    version, device = implementation
    x, outer = (
        torch.randn(3, 2600, device=device, requires_grad=True),
        torch.randn(3, 1300, device=device),
    )
    want = F.silu(x[:, :1300]) * x[:, 1300:]
    want.backward(outer)
    torch.testing.assert_close(version(swiglu, "swiglu_fwd")(x.detach()), want)
    torch.testing.assert_close(version(swiglu, "swiglu_bwd")(x.detach(), outer), x.grad)


@pytest.mark.parametrize("vocab_size", [37, 9001])
def test_softmax_sums_and_the_logit_gradient(implementation, vocab_size):
    version, device = implementation
    logits = (3 * torch.randn(4, vocab_size, device=device) - 20).requires_grad_()
    labels, outer = (
        torch.tensor([0, vocab_size - 1, -5, vocab_size], device=device),
        torch.randn(2, 4, device=device),
    )
    z = logits / 0.7
    normaliser, mean = z.logsumexp(1), (z.softmax(1) * z).sum(1)
    picked = torch.stack([z[0, 0], z[1, -1], 0 * z[2, 0], 0 * z[3, 0]])  # two are another rank's
    torch.stack([picked - normaliser, normaliser - mean]).backward(outer)

    peak, total, weighted = version(log_probs, "softmax_sums")(logits.detach(), 1 / 0.7)
    torch.testing.assert_close(
        (peak + total.log(), weighted / total), (normaliser, mean), rtol=1e-5, atol=1e-4
    )
    terms = torch.stack([normaliser, mean, *outer]).detach()
    got = version(log_probs, "logit_gradient")(logits.detach().clone(), labels, terms, 1 / 0.7)
    torch.testing.assert_close(got, logits.grad, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adamw_takes_torchs_steps(implementation, dtype):
    version, device = implementation
    weight, want = (start := torch.randn(1500, device=device)).clone(), start.clone()
    first, second = torch.zeros_like(weight), torch.zeros_like(weight, dtype=dtype)
    settings = 0.1, (0.8, 0.99), 1e-2, 0.3
    plain = torch.optim.AdamW([want], *settings)
    for update in range(1, 6):
        want.grad = torch.randn_like(weight) / 10
        version(adamw, "adamw")(
            weight, want.grad, first, second, adamw.AdamStep.of(update, *settings)
        )
        plain.step()
    assert (weight - want).norm() < max(1e-5, torch.finfo(dtype).eps) * (want - start).norm()
    torch.testing.assert_close(first, plain.state[want]["exp_avg"])


@pytest.mark.parametrize(("updates", "rtol"), [(300, 0.03), (1000, 0.05)])
def test_a_bf16_moment_decays_although_each_step_is_below_its_precision(
    implementation, updates, rtol
):
    version, device = implementation
    second = torch.linspace(1, 2, 50, device=device).bfloat16()
    expected = second.float() * 0.999**updates
    weight, gradient, first = torch.zeros(3, 50, device=device)
    for update in range(1, updates + 1):
        step = adamw.AdamStep.of(update, 0.0, (0.9, 0.999), 1e-8, 0.0)
        version(adamw, "adamw")(weight, gradient, first, second, step)
    torch.testing.assert_close(second.float(), expected, rtol=rtol, atol=0)
