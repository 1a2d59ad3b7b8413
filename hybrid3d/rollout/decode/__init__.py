"""Our decode step, which is assembled from a `ModelSpec` and knows nothing of vLLM's classes."""
