"""Large tensors pin their own pages. A stand-in for the CUDA runtime copies from them as late as a GPU may."""

import contextlib
import ctypes

import pytest
import torch

from fused_dist_adam._platform import copies

GPU = torch.device("cuda", 1)
NUMEL = 2**18 + 5


class Runtime:
    """Like a GPU, it knows only addresses, so it keeps no tensor alive. A copy from unpinned pages is lost."""

    def __init__(self, capacity):
        self._capacity = capacity
        self.ranges = {}  # the pinned bytes, by their address
        self._copies = []

    def cudaHostRegister(self, address, nbytes, flags):
        if sum(self.ranges.values()) + nbytes > self._capacity:
            return 2  # cudaErrorMemoryAllocation
        self.ranges[address] = nbytes
        return 0

    def cudaHostUnregister(self, address):
        del self.ranges[address]

    def start_copy(self, target, source):
        self._copies.append((target.data_ptr(), source.data_ptr(), source.nbytes))

    def synchronize(self, device):
        while device == GPU and self._copies:
            target, source, nbytes = self._copies.pop(0)
            if any(start <= source <= start + size - nbytes for start, size in self.ranges.items()):
                ctypes.memmove(target, source, nbytes)


@pytest.fixture
def runtime(monkeypatch):
    """It has room for exactly one tensor of `NUMEL` floats."""
    runtime = Runtime(capacity=4 * NUMEL)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "synchronize", runtime.synchronize)
    monkeypatch.setattr(copies, "selected", lambda device: contextlib.nullcontext())
    return runtime


def test_a_copy_arrives_although_its_source_was_dropped_and_the_pages_are_then_released(runtime):
    values, on_the_gpu = torch.randn(NUMEL), torch.zeros(NUMEL - 3)
    view = copies.pinned_empty(NUMEL, torch.float32, GPU).copy_(values)[3:].detach()
    runtime.start_copy(on_the_gpu, view)
    del view
    runtime.synchronize(GPU)
    assert torch.equal(on_the_gpu, values[3:])
    assert not runtime.ranges


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_pages_that_cannot_be_pinned_are_an_error_until_there_is_room(runtime, monkeypatch):
    def launch(*args, **kwargs):
        raise RuntimeError("out of memory")  # CUDA repeats its last error

    monkeypatch.setattr(torch, "ones", launch)
    first = copies.pinned_empty(NUMEL, torch.float32, GPU)
    with pytest.raises(RuntimeError, match="more host memory"):
        copies.pinned_empty(NUMEL, torch.float32, GPU)
    assert list(runtime.ranges) == [first.data_ptr()]
    del first
    assert copies.pinned_empty(NUMEL, torch.float32, GPU).numel() == NUMEL
