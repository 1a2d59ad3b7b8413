"""Benchmarks of a whole step and of the switch."""
