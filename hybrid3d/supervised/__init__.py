"""Trainers that learn from given rows. Each uses only the names that docs/api.md lists."""
