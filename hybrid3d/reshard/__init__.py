"""Moving weights between the training and the generation layout, in place."""
