"""Generation with vLLM, on memory that the trainer lends."""
