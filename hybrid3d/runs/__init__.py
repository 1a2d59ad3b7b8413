"""A run outlives its processes through its output folder, its fallbacks and orderly stops."""
