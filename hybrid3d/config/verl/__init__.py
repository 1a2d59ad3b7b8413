"""All that is only verl's spelling: its aliases, its use of Hydra, and its keys that we lack."""
