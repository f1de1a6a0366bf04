"""A model that runs on several CUDA streams: each must come after the waits and the hooks of the others."""

from unittest import mock

import pytest
import torch

from fused_dist_adam._platform import cuda, torch_private
from fused_dist_adam.runtime import gather

from .stand_in.bus import Bus
from .stand_in.nccl import Job
from .training import Script

GPU = torch.device("cuda", 0)


@pytest.fixture
def streams(monkeypatch):
    """Two streams, of which the one in `streams.current` is selected."""
    streams = mock.Mock()
    streams.current = streams.main
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: streams.current)
    monkeypatch.setattr(cuda, "is_capturing", lambda device: False)
    monkeypatch.setattr(torch_private, "current_stream_id", lambda device: id(streams.current))
    return streams


@pytest.mark.parametrize("layer", [0, 1], ids=["the same module", "another module of the bucket"])
def test_a_stream_that_did_not_wait_for_a_gather_follows_the_one_that_did(streams, layer, monkeypatch):
    waits = iter([cuda.SharedWaits(GPU), cuda.SharedWaits(torch.device("cpu"))])
    monkeypatch.setattr(gather, "SharedWaits", lambda device: next(waits))
    script = Script({"overlap_param_sync": True, "bucket_cap_mb": 1})

    def train(rank):
        model, optimizer = script.build()
        batches = script.batches(0, rank)
        script.backward(model, optimizer, batches)
        script.update(model, optimizer)
        model.layers[0](batches[0])
        if optimizer._engine.gathers._waits._device == GPU:
            streams.current = streams.side
            model.layers[layer](batches[0])

    Job(2).run(train)
    streams.side.wait_event.assert_called_with(streams.main.record_event.return_value)
    streams.main.wait_event.assert_not_called()


@pytest.mark.parametrize("follows", [True, False], ids=["as it is", "with the wait left out"])
def test_a_hook_on_another_stream_reads_what_the_one_before_it_wrote(streams, follows):
    """Both streams run only as far as somebody waits for them."""
    bus, order = Bus(late="copies"), cuda.StreamOrder(GPU)
    main, side = bus.Stream(GPU), bus.Stream(GPU)
    message, sent = torch.zeros(4), torch.zeros(4)
    for stream, work in (main, lambda: message.fill_(1)), (side, lambda: sent.copy_(message)):
        streams.current = stream
        if follows:
            order.follow()
        stream.put(work)
    side.synchronize()
    assert sent.tolist() == [float(follows)] * 4
