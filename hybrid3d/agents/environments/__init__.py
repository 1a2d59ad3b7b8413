"""Environments give each episode a state of its own. See docs/environments.md."""
