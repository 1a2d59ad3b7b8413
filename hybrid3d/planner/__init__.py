"""Estimates a job's memory and time, and searches for its best layout, without torch or a GPU."""
