"""How data-parallel ranks share a model: DDP, FSDP, the optimizer and offloading."""
