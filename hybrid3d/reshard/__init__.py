"""Move weights between the training layout and the generation layout, in place."""
