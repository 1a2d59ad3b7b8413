"""Users' rewards and tools run in this pool of processes, which are killed if a call hangs."""
