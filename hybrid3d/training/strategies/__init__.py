"""Data-parallel strategies (DDP and FSDP), and the optimizer and offloading that both use."""
