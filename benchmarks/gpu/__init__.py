"""The runner behind `make test-gpu` and `make bench-gpu`; see docs/gpu.md. It may need no package that we do not."""
