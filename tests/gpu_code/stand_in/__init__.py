"""Stand-ins for a GPU, its driver and its runtime, on which the real host code launches the real kernels."""
