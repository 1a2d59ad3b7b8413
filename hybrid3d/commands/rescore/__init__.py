"""`hybrid3d rescore`: runs a changed reward over the dumps of a run, without a GPU."""
