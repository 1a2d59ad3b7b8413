"""Estimators of the KL divergence from the reference, and the controller of its weight."""

from collections.abc import Callable

from torch import Tensor

from hybrid3d.config.schema import KlControl


def _k3(x: Tensor) -> Tensor:
    y = (-x).clamp(-20, 20)
    return (y.expm1() - y).clamp(-10, 10)


# Functions of x = log π − log π_ref.
KL_ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(["kl", "k1"], lambda x: x),
    "abs": lambda x: x.abs(),
    **dict.fromkeys(["mse", "k2"], lambda x: x.square() / 2),
    **dict.fromkeys(["low_var_kl", "k3"], _k3),
}


def kl_estimate(log_probs: Tensor, ref_log_probs: Tensor, kind: str) -> Tensor:
    """Return each token's estimate of the KL divergence from the reference policy.

    `kind` names the estimator, such as k1 or k3. With a trailing `+` the value stays the same, but
    the gradient is that of k2, which is unbiased.
    """
    x = log_probs - ref_log_probs
    value = KL_ESTIMATORS[kind.removesuffix("+")](x)
    if kind.endswith("+"):
        k2 = KL_ESTIMATORS["k2"](x)
        return value.detach() + k2 - k2.detach()
    return value


def next_kl_coefficient(current: float, mean_kl: float, sequences: int, config: KlControl) -> float:
    """Return the next step's KL coefficient, adapted towards `target_kl` unless it is fixed."""
    if config.type == "fixed":
        return current
    error = min(max(mean_kl / config.target_kl - 1, -0.2), 0.2)
    return current * (1 + error * sequences / config.horizon)
