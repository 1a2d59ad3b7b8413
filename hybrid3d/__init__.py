"""PPO and GRPO for language models, from one copy of the weights."""

__version__ = "0.1.0"
