"""Parameters whose `.grad` is the memory of another gradient."""

import pytest
import torch
from torch import nn

import fused_dist_adam
from fused_dist_adam.comm import collectives
from tests.harness import Net, batch, new_model, rank, train

ROWS = 1300  # too many for the gradient to be copied as a small one


class WithPositions(Net):
    def __init__(self):
        super().__init__(depth=12)
        self.positions = nn.Parameter(torch.randn(ROWS, self.width))


def positions_first_in_backward(model):
    return [*model.layers.parameters(), model.positions]


def sample(step):
    return batch(step).repeat(ROWS // 5, 1)[None]


def test_reducing_a_gradient_leaves_its_alias_to_the_rest_of_backward(check, mode):
    def loss(run, step):
        layers = run.model.layers
        early, late = layers[0](sample(step)), sample(step)
        for layer in layers[1:]:
            late = layer(late).tanh()
        return (early + late + run.model.positions[None]).square().mean()

    check(lambda run: train(run, loss=loss), make=WithPositions, params=positions_first_in_backward, grad_mode=mode)


@pytest.mark.parametrize("edits", [[0], [0, 1]], ids=["on one rank", "on all"])
def test_a_hook_that_overwrites_a_held_gradient_is_refused(ranks, mode, edits):
    def script():
        model = new_model(WithPositions)
        optimizer = fused_dist_adam.AdamW(model.named_parameters(), grad_mode=mode)
        hidden = model.layers[0](sample(0))
        hidden.register_hook(torch.neg_ if rank() in edits else torch.neg)
        with pytest.raises(RuntimeError, match="'positions' was edited in place before it was reduced"):
            (hidden + model.positions[None]).square().mean().backward()
        optimizer.zero_grad()
        model(batch(0)).backward()
        optimizer.step()

    ranks(2).run(script)


def test_gradients_in_a_reused_workspace_are_copied(check, mode):
    def script(run):
        workspace = torch.empty(2 * ROWS * 13)

        class Through(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.clone())

            @staticmethod
            def backward(context, grad):
                is_ours = hasattr(run.optimizer, "no_sync")  # the reference, unlike DDP, reads `.grad` at the end
                return workspace[: grad.numel()].view_as(grad).copy_(grad) if is_ours else grad

        def loss(run, step):
            first, second = run.model
            return ((sample(step) * Through.apply(first)).tanh() * Through.apply(second)).square().sum()

        return train(run, loss=loss)

    def make():
        return nn.ParameterList(torch.randn(ROWS, 13) for _ in range(2))

    check(script, make=make, grad_mode=mode, bucket_cap_mb=8)


@pytest.mark.parametrize("transport", ["shared", "gloo"])
def test_autograd_may_reuse_the_memory_once_the_gradient_is_reduced(check, mode, transport):
    def loss(run, step):
        layers = run.model.layers
        early = late = layers[0](sample(step))
        for layer in layers[1:]:
            late = layer(late).tanh()
        return (early + late + run.model.positions[None]).square().mean()

    options = {"grad_mode": mode, "env": {"FUSED_DIST_ADAM_TRANSPORT": transport}}
    check(lambda run: train(run, loss=loss), make=WithPositions, params=positions_first_in_backward, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_a_gradient_that_fills_its_messages_is_sent_from_where_it_lies_unless_it_is_aliased(ranks, dtype):
    def script():
        sent, results = [], []

        def noting(send):
            return lambda incoming, outgoing, *rest: sent.append(outgoing.data_ptr()) or send(incoming, outgoing, *rest)

        for is_aliased in (False, True):
            weight, made, aliases = nn.Parameter(torch.ones(256, 256, dtype=dtype)), [], []
            optimizer = fused_dist_adam.AdamW([weight], bucket_cap_mb=1 / 16)
            weight.register_post_accumulate_grad_hook(lambda param, made=made: made.append(param.grad.data_ptr()))
            if is_aliased:
                weight.register_post_accumulate_grad_hook(lambda param, kept=aliases: kept.append(param.grad.detach()))
            with pytest.MonkeyPatch.context() as patch:
                for name in ("reduce_scatter", "all_to_all"):
                    patch.setattr(collectives, name, noting(getattr(collectives, name)))
                for step in range(2):  # the first round travels in fp32
                    sent.clear()
                    optimizer.zero_grad()
                    (batch(step, 256).to(dtype) @ weight).float().square().mean().backward()
            quarters = [made[-1] + at * weight.nbytes // 4 for at in range(4)]
            assert len(sent) == 4 and (set(sent).isdisjoint(quarters) if is_aliased else sent == quarters)
            results.append(optimizer.full_grad(weight))
        assert torch.equal(*results) and results[0].any()

    ranks(2).run(script, env={"FUSED_DIST_ADAM_TRANSPORT": "native"})
