"""Large tensors pin their own pages. The CUDA runtime is a mock."""

import contextlib
from unittest import mock

import pytest
import torch

from fused_dist_adam._platform import pinned

GPU = torch.device("cuda", 1)
NUMEL = 2**18 + 5


@pytest.fixture
def runtime(monkeypatch):
    runtime = mock.Mock()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "synchronize", runtime.synchronize)
    monkeypatch.setattr(pinned, "selected", lambda device: contextlib.nullcontext())
    return runtime


def test_pages_are_pinned_at_their_exact_size_until_the_last_view_and_copy_are_done(runtime):
    runtime.cudaHostRegister.return_value = 0
    tensor = pinned.empty(NUMEL, torch.float32, GPU)
    address, view = tensor.data_ptr(), tensor[3:].detach()
    del tensor
    assert runtime.mock_calls == [mock.call.cudaHostRegister(address, 4 * NUMEL, 1)]
    del view
    assert runtime.mock_calls[1:] == [mock.call.synchronize(GPU), mock.call.cudaHostUnregister(address)]


def test_pages_that_cannot_be_pinned_are_an_error(runtime, monkeypatch):
    runtime.cudaHostRegister.return_value = 2
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError("out of memory")))
    with pytest.raises(RuntimeError, match="more host memory"):
        pinned.empty(NUMEL, torch.float32, GPU)
    runtime.cudaHostUnregister.assert_not_called()
