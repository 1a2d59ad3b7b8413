"""Finds what is wrong with a run from its metrics, for the training log and for the report."""
