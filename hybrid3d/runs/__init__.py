"""What lets a run outlive its processes: its folder, its fallbacks, and requests to stop."""
