"""The megatron-core engine, which knows samples and losses, and not where they come from."""
