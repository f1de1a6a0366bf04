"""State on the host, against the same run with its state on the card. Every rank runs each check."""

import gc
import warnings
from unittest import mock

import torch

from fused_dist_adam import AdamW8bit, DistributedFusedAdam
from fused_dist_adam._platform import copies

from .training import Run, _delay, _host_may_not_wait

BF16 = torch.bfloat16


def _allocated(device):
    gc.collect()
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def _staged_run(device, backend, dtype, **options):
    warnings.filterwarnings("ignore", "offload_state=True saves no memory")  # in a rehearsal
    return Run(device, backend, dtype, offload_state=True, **options)


def _assert_same_bits(first, second):
    results = [(run.optimizer.state_dict()["state"], run.model.state_dict()) for run in (first, second)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def _steps(run, indices):
    for batch in list(map(run.batch, indices)):
        run.step(batch)
    return run


def offload_and_reload(device, backend):
    run = Run(device, backend, BF16)
    for index in range(3):
        _steps(run, [index])
        before, report = _allocated(device), run.optimizer.memory_report()
        run.optimizer.offload()
        left = run.optimizer.memory_report()
        assert left["total"] == left["weights"]
        if device.type == "cuda":
            assert before - _allocated(device) >= report["total"] - report["weights"], "the card's memory was not freed"
        run.optimizer.reload()
    _assert_same_bits(run, _steps(Run(device, backend, BF16), range(3)))


def staged_state(device, backend):
    """With each of the three streams held up in turn, so that whatever fails to wait for it runs too early."""
    start, plain = copies.start, _steps(Run(device, backend, BF16), range(2))

    def delayed(way):
        def start_late(targets, sources):
            if way == ("out" if targets[0].is_cpu else "in"):
                _delay(device)
            start(targets, sources)

        return mock.patch.object(copies, "start", start_late)

    for way in ("in", "out", "kernels") if device.type == "cuda" else ("out",):
        run = _staged_run(device, backend, BF16)
        if way == "kernels":
            staging = run.optimizer._engine.domain.state.memory.staging(run.model[0].weight.device)
            staging.bring = lambda *arguments, bring=staging.bring: (bring(*arguments), _delay(device))
        with delayed(way):
            _steps(run, range(2))
        _assert_same_bits(run, plain)


def staged_8_bit_state(device, backend):
    runs = Run(device, backend, BF16), _staged_run(device, backend, BF16)
    for run in runs:
        run.optimizer = None
        run.optimizer = AdamW8bit(run.model.parameters(), **run.options)
        _steps(run, range(3))
    _assert_same_bits(*runs)


def staged_step_without_a_host_sync(device, backend):
    run = _staged_run(device, backend, torch.float32, static_graph=True)
    run.train(range(2))
    run.follow(2)
    batch = run.batch(2)
    with _host_may_not_wait(device):
        run.step(batch)
    run.compare()


def checkpoints_on_the_host(device, backend):
    """Only on a card can a tensor on the host meet one that is not."""
    plain, run = _steps(Run(device, backend, BF16), range(2)), _staged_run(device, backend, BF16)
    run.optimizer.load_state_dict(plain.optimizer.state_dict())
    run.model.load_state_dict(plain.model.state_dict())
    for each in (plain, run):
        each.optimizer.load_state_dict(each.optimizer.state_dict(sharded=True))
        with each.optimizer.full_state(each.model[0].weight) as state:
            state["exp_avg"][:5] = 0
        _steps(each, [2])
    torch.testing.assert_close(*(list(each.optimizer.state_norms().values()) for each in (run, plain)))
    _assert_same_bits(run, plain)


def bounded_staging(device, backend):
    """On a card, 640 MiB of state pass through 96."""
    weight = torch.ones(2**26 if device.type == "cuda" else 2**12, dtype=BF16, device=device, requires_grad=True)
    before = _allocated(device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    warnings.filterwarnings("ignore", "offload_state=True saves no memory")
    optimizer = DistributedFusedAdam([weight], lr=0.25, backend=backend, offload_state=True)
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    if device.type == "cuda":  # the gradient, and the staging with some room
        assert torch.cuda.max_memory_allocated(device) - before < weight.nbytes + 2**27
        assert optimizer.state[weight]["exp_avg"].is_pinned()
    assert weight.min() == weight.max() == 0.75


CHECKS = [
    offload_and_reload,
    staged_state,
    staged_8_bit_state,
    staged_step_without_a_host_sync,
    checkpoints_on_the_host,
]
IN_ONE_PROCESS = [bounded_staging]
