"""PPO and GRPO for language models, from one copy of the weights."""
