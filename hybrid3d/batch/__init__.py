"""Turns, trajectories and samples, and a batch of samples that is spread over the ranks."""
