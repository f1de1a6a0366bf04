"""Benchmarks. `python -m benchmarks` runs them all, and each also runs alone, as `python -m benchmarks.step`."""
