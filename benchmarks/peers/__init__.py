"""These scripts time TRL and verl on the workload of `hybrid3d bench grpo-1.5b`."""
