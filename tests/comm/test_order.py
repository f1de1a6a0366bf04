"""All ranks launch on their shard and replica groups in one order, whichever layers each of them skips."""

import random
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import fused_dist_adam
from fused_dist_adam.comm import sequencer
from fused_dist_adam.comm.transport import native
from tests.gpu_code.stand_in.nccl import Job, Misuse
from tests.harness import TINY_BUCKETS, Net, batch, compare, logged, new_model, rank, train


def layers_of(seed, step, rank):
    draw = random.Random(f"{seed} {step} {rank}")
    return draw.sample(range(8), draw.randint(1, 8)) if seed % 2 else [0, *range(draw.randint(1, 7), 8)]


def on_nccl(seed, ranks, late, timeout=100, **options):
    """A blocking collective stands for NCCL at its worst: a rank's next launch waits for all members of this one."""
    models, job = [new_model(lambda: Net(depth=8)) for _ in range(ranks)], Job(ranks, late, timeout)

    def script(rank):
        optimizer = fused_dist_adam.AdamW(models[rank].parameters(), distributed_size=2, **TINY_BUCKETS | options)
        for step in range(3):
            models[rank](batch(step, of=rank), layers_of(seed, step, rank)).backward()
            optimizer.step()
            optimizer.zero_grad()

    job.run(script)
    return [[call[1:] for call in calls] for calls in job.calls]


@pytest.mark.slow
@settings(max_examples=8)
@given(
    st.integers(0, 1000), st.sampled_from([4, 6]), st.booleans(), st.integers(1, 3), st.sampled_from([2**-10, 2**-11])
)
def test_every_rank_launches_the_same_sequence(seed, ranks, late, depth, bucket_mb):
    first, *others = on_nccl(seed, ranks, late, pipeline_size=depth, bucket_cap_mb=bucket_mb)
    assert all(calls == first for calls in others)


@pytest.mark.slow
def test_orders_that_cross_would_block(monkeypatch):
    monkeypatch.setattr(native, "sequencer_for", lambda device, backend: None)
    with pytest.raises(Misuse, match="which another rank does not call"):
        on_nccl(2, 4, late=False, timeout=3)


@pytest.mark.parametrize("seed", [1, 2])
def test_real_ranks_launch_in_one_order_and_match(ranks, mode, seed):
    def script():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))

        def loss(run, step):
            return run.model(batch(step), layers_of(seed, step, rank()))

        with logged() as lines:
            compare(lambda run: train(run, loss=loss), lambda: Net(depth=8), device_mesh=mesh, grad_mode=mode)
        return [line.partition(": ")[2] for line in lines if line.startswith("#")]

    first, *others = ranks(4).run(script, env={"FUSED_DIST_ADAM_TRANSPORT": "native"})
    assert len(first) > 50 and all(lines == first for lines in others)


def test_on_a_gpu_a_side_stream_does_the_waiting(monkeypatch):
    cuda = mock.MagicMock()
    monkeypatch.setattr(torch, "cuda", cuda)
    side, current = cuda.Stream.return_value, cuda.current_stream.return_value
    wait = sequencer.sequencer_for(torch.device("cuda", 1), "nccl").run(cuda.job)
    current.wait_event.assert_not_called()
    wait()
    order = [name for name, *_ in cuda.mock_calls if name.endswith(("wait_stream", "__", "job", "_event"))]
    assert [name.rpartition(".")[2] for name in order] == [
        *("wait_stream", "__enter__", "job", "__exit__", "record_event", "wait_event")
    ]
    side.wait_stream.assert_called_once_with(current)
    cuda.stream.assert_called_once_with(side)
    current.wait_event.assert_called_once_with(side.record_event.return_value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_makes_no_call_on_a_group_that_construction_has_not(dtype):
    """NCCL allocates at the first call of each kind."""
    job, built = Job(4), {}

    def script(rank):
        params = [nn.Parameter(torch.ones(1000, dtype=dtype))]
        optimizer = fused_dist_adam.AdamW(params, distributed_size=2)
        built[rank] = len(job.calls[rank])
        for _ in range(2):
            params[0].sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    job.run(script)
    before, after = ({call[:2] for call in calls} for calls in (job.calls[0][: built[0]], job.calls[0][built[0] :]))
    assert len(after) == (3 if dtype == torch.float32 else 4) and after <= before  # bf16 also goes to its owners
