"""The training loop and its maths, which know nothing of Megatron or vLLM."""
