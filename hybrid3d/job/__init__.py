"""Resolves a config into each model's layout and budgets, and checks it, without torch."""
