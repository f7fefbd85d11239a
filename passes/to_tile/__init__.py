"""From `epi.kernel` regions to `tile` kernels."""
