"""The errors that the FP8 cache's format leaves in attention's scores."""

import torch

from hybrid3d.kernels.decode import fp8
from hybrid3d.kernels.rope import rotate_torch

HEAD, PROMPT, REACH = 64, 100, 4000
FREQUENCIES = 10000 ** -torch.linspace(0, 1, HEAD // 2)


def random_heads():
    """Return two heads of queries and one of keys, before RoPE."""
    torch.manual_seed(0)
    return torch.randn(REACH, 3, HEAD).split([2, 1], dim=1)


def score_errors(queries, keys, reach=REACH, balances=True):
    """Fit the format to a prompt, and return the errors of the last queries' scores, by key."""
    angles = torch.arange(REACH)[:, None] * FREQUENCIES
    queries, keys = (rotate_torch(x, angles.cos(), angles.sin(), 1) for x in (queries, keys))
    means, balance = torch.zeros(1, HEAD), torch.ones(1, HEAD)
    stored = fp8.Fp8Format(means, balance, fp8.hadamard_matrix(HEAD), *torch.ones(2))
    later = (fp8.at_later_positions(x[:PROMPT], FREQUENCIES, reach) for x in (queries, keys))
    stored.fit_channels(*later, centers=True)
    if not balances:
        balance.fill_(1)
    stored.key_scale.copy_(fp8.scale_for(stored.mixed(queries, keys)[1][:PROMPT]))
    stored.make_exact(keys[0])

    mixed_queries, mixed_keys = stored.mixed(queries[-100:], keys)
    read = fp8.to_fp8(mixed_keys, stored.key_scale).float() * stored.key_scale
    exact = queries[-100:] @ (keys - means)[:, 0].T
    return (mixed_queries @ read[:, 0].T - exact).square().mean((0, 1)).sqrt()


def test_a_channel_that_is_large_only_in_the_keys_does_not_spoil_the_others():
    queries, keys = random_heads()
    keys[..., 5] *= 30
    unbalanced = score_errors(queries, keys, balances=False)
    assert score_errors(queries, keys).mean() < 0.75 * unbalanced.mean()


def test_a_mean_that_rope_turns_away_is_allowed_for_at_later_positions():
    queries, keys = random_heads()
    keys[..., 24] += 50  # It turns by 0.08 within the prompt, and by 3.2 within the sequence.
    fitted_to_the_prompt = score_errors(queries, keys, reach=0)
    assert score_errors(queries, keys)[-1000:].mean() < 0.5 * fitted_to_the_prompt[-1000:].mean()


def test_the_first_key_is_stored_exactly():
    errors = score_errors(*random_heads())
    assert errors[0] < 1e-3 * errors.mean()
