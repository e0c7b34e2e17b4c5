"""Device-specific kernels behind functions that have the same interface on CPU and GPU."""
