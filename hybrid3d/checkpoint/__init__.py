"""Save and read checkpoints, and export them as Hugging Face models."""
