"""What `make test-gpu` runs. It needs only torch, numpy and Triton: nothing here may import pytest."""
