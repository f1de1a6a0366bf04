"""Sending a weight that lies in a bucket to another process, with a stand-in for the CUDA allocator's part."""

import copy
import ctypes
import gc
import inspect
import io
from unittest import mock

import safetensors.torch
import torch
from torch import nn
from torch.multiprocessing import reductions

from fused_dist_adam import DistributedFusedAdam

BLOCK_OFFSET = 512  # of an allocation within its segment, which is what a handle names


def sharded_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(40, 50), nn.Linear(50, 3))
    return model, DistributedFusedAdam(model.parameters())


def test_the_receiver_is_pointed_at_exactly_the_weight(ranks):
    def script():
        model, optimizer = sharded_model()
        allocated = {bucket.weights.data_ptr() for bucket in optimizer._engine.domain.placement.buckets}
        del optimizer  # the weights stay in its buckets
        gc.collect()

        def share(storage):
            if storage.data_ptr() not in allocated:
                raise RuntimeError("invalid device pointer")
            return 0, storage.data_ptr() - BLOCK_OFFSET, storage.nbytes(), BLOCK_OFFSET, b"counter", 7, b"event", True

        for tensor in [*model.parameters(), *model.state_dict().values(), model[0].weight.detach()[3:]]:
            with (
                mock.patch.object(torch.UntypedStorage, "_share_cuda_", share),
                mock.patch.object(torch.UntypedStorage, "device", torch.device("cuda", 0)),
            ):
                rebuild, arguments = reductions.reduce_tensor(tensor)
            sent = inspect.signature(rebuild).bind(*arguments).arguments
            mapped = ctypes.string_at(sent["storage_handle"] + sent["storage_offset_bytes"], sent["storage_size_bytes"])
            received = torch.frombuffer(bytearray(mapped), dtype=sent["dtype"])[sent["tensor_offset"] :]
            assert torch.equal(received, tensor.flatten())
            assert arguments[-4:] == (b"counter", 7, b"event", True)

    ranks(2).run(script)


def test_files_and_copies_hold_only_the_weight(ranks):
    def script():
        model, _optimizer = sharded_model()
        file = io.BytesIO()
        torch.save(model[1].bias, file)
        file.seek(0)
        for duplicate in torch.load(file), copy.deepcopy(model[1].bias):
            assert duplicate.untyped_storage().nbytes() == 12 and not vars(duplicate.untyped_storage())
        loaded = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
        torch.testing.assert_close(loaded, dict(model.state_dict()), rtol=0, atol=0)

    ranks(2).run(script)
