"""Benchmarks of single parts, which run from a checkout. `hybrid3d bench` times whole steps."""
