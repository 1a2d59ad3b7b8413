"""Describes models layer by layer, and works out which part of each weight a rank holds."""
