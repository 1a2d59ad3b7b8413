"""What a config amounts to, worked out without torch or a GPU."""
