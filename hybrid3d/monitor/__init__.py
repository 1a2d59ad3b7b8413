"""Timers, metrics and sample dumps."""
