"""`clip_grad_norm(max_norm, parameters)` scales all gradients in Apex, and only those parameters' in torch."""

import pytest
import torch
from torch import nn

from fused_dist_adam import AdamW, DistributedFusedAdam
from tests.harness import HYPER, Reference, batch, new_model


@pytest.mark.parametrize("kind", [DistributedFusedAdam, AdamW])
def test_each_class_clips_as_the_one_that_it_replaces(ranks, mode, kind):
    def script():
        model, theirs = new_model(), Reference(new_model(), nn.Module.parameters, {})
        optimizer = kind(model.parameters(), **HYPER, grad_mode=mode)
        model(batch(0)).backward()
        theirs.backward(theirs.model(batch(0)))
        first = theirs.model.layers[0]
        norm = nn.utils.get_total_norm([param.grad for param in first.parameters()])
        nn.utils.clip_grads_with_norm_((first if kind is AdamW else theirs.model).parameters(), 0.05, norm)
        torch.testing.assert_close(optimizer.clip_grad_norm(0.05, model.layers[0].parameters()), norm)
        optimizer.step()
        theirs.optimizer.step()
        torch.testing.assert_close(model.state_dict(), theirs.model.state_dict())

    ranks(2).run(script)
