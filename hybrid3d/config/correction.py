"""Reads the rules of rejection sampling, which verl writes as text with commas."""

import math
import re
from typing import NamedTuple

from hybrid3d.config.limits import shorten
from hybrid3d.config.schema import RolloutCorrection, read_bounds
from hybrid3d.errors import InputError

SECTION = "algorithm.rollout_correction"


class RejectionRule(NamedTuple):
    """Keeps the tokens for which an estimate of the KL between two policies lies within bounds."""

    level: str  # token, seq_sum, seq_mean or seq_max
    estimator: str  # k1, k2 or k3
    low: float
    high: float


def rejection_rules(config: RolloutCorrection) -> list[RejectionRule]:
    """Return the rules that `rollout_rs` names, or raise an InputError."""
    names, texts = (
        [part.strip() for part in (text or "").split(",") if part.strip()]
        for text in (config.rollout_rs, config.rollout_rs_threshold)
    )
    for name in names:
        if not re.fullmatch(r"(token|seq_sum|seq_mean)_k[123]|seq_max_k[23]", name):
            raise InputError(
                f"{SECTION}.rollout_rs: {shorten(repr(name))} is not token, seq_sum or seq_mean "
                "with _k1, _k2 or _k3, nor seq_max with _k2 or _k3"
            )
    if names and len(texts) not in (1, len(names)):
        raise InputError(f"{SECTION}.rollout_rs_threshold needs one bound, or one for each rule")
    return [_rule(name, texts[index % len(texts)]) for index, name in enumerate(names)]


def _rule(name: str, text: str) -> RejectionRule:
    level, _, estimator = name.rpartition("_")
    try:
        low, high = read_bounds(text)
        if estimator != "k1" and low:
            raise ValueError("only k1 has a lower bound")
        if estimator == "k1" and not low and high < 1:
            raise ValueError("a ratio's upper bound should be at least 1")
    except ValueError as error:
        raise InputError(f"{SECTION}.rollout_rs_threshold={shorten(text)}: {error}") from None
    if estimator == "k1":  # Its bounds are on the ratio.
        return RejectionRule(level, estimator, math.log(low or 1 / high), math.log(high))
    return RejectionRule(level, estimator, -math.inf, high)
