"""Compatibility with verl's configs: key aliases, Hydra files, and keys that hybrid3d lacks."""
