"""What depends on where a GPU's weights lie, when they move into buckets: cuDNN's RNNs."""

import contextlib
import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fused_dist_adam import AdamW
from fused_dist_adam.guards import model_checks


def notices(word, layers, on_gpu=True):
    """How many warnings hold `word`, when an optimizer gets each layer as a group."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(model_checks, "is_asynchronous", lambda device: on_gpu))
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        optimizer = AdamW(layers[0].parameters())
        for layer in layers[1:]:
            optimizer.add_param_group({"params": layer.parameters()})
    return sum(word in str(warning.message) for warning in caught)


def test_rnns_on_a_gpu_give_one_notice(ranks):
    def script():
        model = nn.ModuleList([nn.Linear(3, 3), nn.LSTM(3, 3), nn.GRU(3, 3)])
        assert notices("cuDNN", model[:1]) == 0
        assert notices("cuDNN", copy.deepcopy(model)) == dist.is_initialized()
        assert notices("cuDNN", copy.deepcopy(model), on_gpu=False) == 0

    ranks(2).run(script)
    script()


class FlatteningLstm(nn.LSTM):
    @torch.no_grad()
    def flatten_parameters(self):
        """What torch does on a GPU: it copies `_flat_weights` into a new block, and points them there."""
        weights = self._flat_weights
        block = torch.cat([weight.flatten() for weight in weights])
        for weight, part in zip(weights, block.split([weight.numel() for weight in weights]), strict=True):
            weight.data = part.view_as(weight)  # cuDNN's runs below autograd too


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = FlatteningLstm(12, 16, num_layers=2)
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.head(self.lstm(x)[0])


@pytest.mark.parametrize("overlap", [False, True])
def test_a_parent_that_flattens_its_rnn_in_every_forward_trains_as_under_ddp(ranks, overlap):
    def script():
        torch.manual_seed(0)
        ours = Tagger()
        theirs = DistributedDataParallel(copy.deepcopy(ours))
        optimizer = AdamW(ours.parameters(), lr=0.01, eps=1e-4, bucket_cap_mb=0.002, overlap_param_sync=overlap)
        optimizer.attach(ours)
        pairs = (ours, optimizer), (theirs, torch.optim.AdamW(theirs.parameters(), lr=0.01, eps=1e-4))
        torch.manual_seed(dist.get_rank())
        for batch in torch.randn(4, 3, 2, 12):
            for model, stepper in pairs:
                (model(batch) - 1).square().mean().backward()
                stepper.step()
                stepper.zero_grad()
        torch.testing.assert_close(ours.state_dict(), theirs.module.state_dict())

    ranks(2).run(script)
