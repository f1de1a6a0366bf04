"""The rest of a script: its other tensors, hooks and optimizers."""

import warnings

import pytest
import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

from fused_dist_adam import AdamW
from tests.harness import HYPER, Net, attached, batch, new_model, rank, train


def one_step(model, optimizer):
    model(batch(0)).backward()
    optimizer.step()


@pytest.mark.parametrize("wrap", [False, True])
def test_parameters_in_another_order_on_each_rank_are_refused(ranks, wrap):
    def script():
        model = DDP(new_model()) if wrap else new_model(seed=rank())
        biases = [param for param in model.parameters() if param.ndim == 1]
        with pytest.raises(ValueError, match=r"layers\.3\.bias.*layers\.0\.bias.*same order"):
            AdamW(biases[::-1] if rank() else biases)
        if wrap:
            with pytest.raises(ValueError, match="same parameters"):
                ZeroRedundancyOptimizer(biases, AdamW)

    ranks(2).run(script)


def test_an_ordinary_script_gets_no_warning(ranks, mode):
    def script():
        model = new_model(seed=rank())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", UserWarning)
            optimizers = [AdamW(part.parameters(), grad_mode=mode) for part in (model.layers[:2], model.layers[2:])]
            one_step(model, optimizers[0])
        assert not [str(warning.message) for warning in caught]

    ranks(2).run(script)


@pytest.mark.parametrize("microbatches", [1, 2])
def test_hooks_that_edit_a_gradient_run_before_it_is_sent(check, mode, microbatches):
    def halve(param):
        param.grad.mul_(0.5)

    def script(run):
        for param in run.model.parameters():
            param.register_post_accumulate_grad_hook(halve)
        for step in range(3):
            for micro in range(microbatches):
                run.backward(run.model(batch(2 * step + micro)))
            run.clip(0.5)
            run.optimizer.step()
            run.optimizer.zero_grad()

    check(script, grad_mode=mode)


def test_a_function_that_overwrites_its_incoming_gradient(check):
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return grad.mul_(2)

    def script(run):
        first, second = (layer.bias for layer in run.model.layers[:2])
        for step in range(2):
            run.backward(((Doubling.apply(first) + second) * batch(step)[0]).sum())
        run.optimizer.step()

    check(script, bucket_cap_mb=1)


def test_a_step_inside_backward_is_refused(ranks):
    def script():
        model = new_model()
        optimizer = AdamW([model.layers[0].bias])
        model.layers[0].bias.register_post_accumulate_grad_hook(lambda param: optimizer.step())
        with pytest.raises(RuntimeError, match="inside backward"):
            model(batch(0)).backward()

    ranks(2).run(script)


def test_an_optimizer_works_again_after_a_temporary_one_is_gone(check, mode):
    def script(run):
        train(run, 1)
        type(run.optimizer)(run.model.parameters())
        return train(run, 2)

    check(attached(script), grad_mode=mode, overlap_param_sync=True)


def test_a_new_optimizer_waits_for_the_old_ones_gathers(check):
    def script(run):
        params = list(run.model.parameters())
        train(run, 1)
        run.optimizer = type(run.optimizer)(params, **HYPER)
        return train(run, 2)

    check(attached(script), overlap_param_sync=True)


def test_a_parametrization_added_after_attach_reads_fresh_weights(check):
    def script(run):
        nn.utils.parametrize.register_parametrization(run.model.layers[3], "weight", nn.Tanh())
        train(run, 2)
        return run.model.layers[3].weight.detach()

    check(attached(script), overlap_param_sync=True)


@pytest.mark.compiled
def test_recompiling_while_gradients_are_sharded(check):
    def script(run):
        torch.compiler.reset()
        compiled = torch.compile(run.model, backend="aot_eager", fullgraph=True)
        run.backward(compiled(batch(0)))
        run.backward(compiled(batch(1)[:3]))
        run.optimizer.step()
        with torch.no_grad():
            return compiled(batch(2))

    check(script)


@pytest.mark.parametrize("world", [1, 2])
def test_frozen_integer_parameters_are_left_alone(check, world):
    def make():
        model = Net()
        model.quantized = nn.Parameter(torch.arange(7, dtype=torch.uint8), requires_grad=False)
        return model

    def script(run):
        norms = train(run)
        run.optimizer.load_state_dict(run.optimizer.state_dict())
        return norms

    check(script, world=world, make=make)


def test_fp16_gradients_return_when_the_last_optimizer_is_gone():
    param = nn.Parameter(torch.ones(3, dtype=torch.float16))
    first, second = AdamW([param]), AdamW([param])
    del first
    assert param.grad_dtype == torch.float32
    del second
    assert param.grad_dtype == torch.float16
