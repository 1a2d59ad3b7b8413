"""The modules that hybrid3d puts into megatron-core's transformer."""
