"""Built-in scorers, users' reward functions, and reward models."""

from hybrid3d.rewards.builtin import compute_score

__all__ = ["compute_score"]
