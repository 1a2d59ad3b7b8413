"""`hybrid3d report`: one HTML page of a run's curves, samples and likely faults."""
