"""Generation with vLLM, which shares its GPU memory with the trainer."""
