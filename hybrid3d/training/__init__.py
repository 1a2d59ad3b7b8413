"""The megatron-core engine, packed micro-batches and checkpoints."""
