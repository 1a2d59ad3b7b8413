"""The ranks' parallel layout (`layout`), and their devices and process groups (`world`)."""
