"""The kernels of a decode step, which has one token for each request."""
