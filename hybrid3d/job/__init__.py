"""Resolves and checks a config's models, parallel layouts and micro-batch sizes, without torch."""
