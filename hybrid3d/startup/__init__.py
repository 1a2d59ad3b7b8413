"""Starting a rank: its process, the checks of its input, and its engines."""
