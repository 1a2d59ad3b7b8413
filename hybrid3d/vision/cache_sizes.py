"""Says how much a rank keeps of its images, for the caches and for the planner."""

PIXEL_BYTES = 2**30  # on the host
FROZEN_OUTPUT_BYTES = 4 * 2**30  # on the host; 256 images of 500 tokens for Qwen3-VL-8B
CACHED_PASSES = 2


def generation_cache_tokens(pass_tokens: int, max_model_len: int) -> int:
    """Count the tower's outputs that stay on the device for a group's later responses."""
    return CACHED_PASSES * pass_tokens + max_model_len
