"""Build time: finds batched functions, sizes limits, and judges keys."""
