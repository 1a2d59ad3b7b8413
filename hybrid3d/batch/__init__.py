"""Trajectories, and a step's batch of them, which is spread over the ranks."""
