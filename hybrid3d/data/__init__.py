"""Prompt files, and the prompts made from them."""
