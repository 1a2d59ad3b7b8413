"""What survives a restart: the output folder, fallbacks recorded after faults, stop requests."""
