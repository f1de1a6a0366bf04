"""Comparisons of two jobs, for use inside a rank."""

import pytest
import torch

# With tensor parallelism, the other dispatcher gathers tensors of unequal sizes, which gloo cannot.
EXPERTS = {"num_moe_experts": 4, "add_bias_linear": False, "moe_token_dispatcher_type": "allgather"}
SWIGLU = {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu}


def job(*args, **kwargs):
    from tests.integrations.megatron.training import Job

    return Job(*args, **kwargs)


def assert_same_records(got, expected, dtype=torch.float32):
    tolerance = 2e-5 if dtype == torch.float32 else 5e-3
    for (loss, success, norm, zeros), (loss_0, success_0, norm_0, zeros_0) in zip(got, expected, strict=True):
        assert success == success_0
        assert loss == pytest.approx(loss_0, rel=tolerance)
        assert norm == pytest.approx(norm_0, rel=tolerance)
        assert zeros == pytest.approx(zeros_0, abs=20)  # some gradients are zero only up to rounding


def assert_same_weights(got, expected):
    """A 16-bit weight that rounds the other way changes later gradients, so those agree in the mean."""
    assert got.keys() == expected.keys()
    ours, theirs = (torch.cat([weights[name].flatten() for name in got]) for weights in (got, expected))
    if ours.dtype == torch.float32:
        torch.testing.assert_close(got, expected, rtol=0, atol=5e-6)
    else:
        torch.testing.assert_close(got, expected, rtol=2**-7, atol=2e-3)
        assert (ours.float() - theirs.float()).abs().mean() < 1e-4


def assert_trains_as_megatron(ours, steps=3, **settings):
    reference = job(**settings)
    expected, expected_weights = reference.train(steps), reference.weights()
    subject = job(ours, **settings)
    assert_same_records(subject.train(steps), expected, settings.get("dtype", torch.float32))
    assert_same_weights(subject.weights(), expected_weights)
    return subject


def state_elements(optimizer):
    """How many first moments this rank holds."""
    states = [state for link in optimizer.chained_optimizers for state in link.optimizer.state.values()]
    return sum(state["exp_avg"].numel() for state in states)
