"""What travels between the ranks: in which dtype, how many bytes, and how much of it while backward goes on."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fused_dist_adam
from fused_dist_adam.comm import collectives
from fused_dist_adam.comm.transport import shared
from fused_dist_adam.options import default_bucket_bytes
from tests.harness import HYPER, Ours, assert_replicas_equal, batch, logged, new_model, rank
from tests.ranks import Ranks

VARIABLE = "FUSED_DIST_ADAM_TRANSPORT"
BF16 = torch.bfloat16

pytestmark = pytest.mark.slow


def bytes_a_parameter(dtype, **options):
    """In a steady step, as the kernel counts them on the loopback device."""

    def on_loopback():
        dist.barrier()
        (line,) = (line for line in Path("/proc/self/net/dev").read_text().splitlines() if "lo:" in line)
        dist.barrier()
        return int(line.split()[1])

    params = [nn.Parameter(torch.ones(2**19, dtype=dtype)) for _ in range(8)]
    optimizer = fused_dist_adam.AdamW(params, **options)
    for _ in range(2):
        before = on_loopback()
        sum(param.sum() for param in params).backward()
        optimizer.step()
        optimizer.zero_grad()
    return (on_loopback() - before) / dist.get_world_size() / 2**22


def count_bytes():
    """Run this where no other process uses the loopback device."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    pool, counts = Ranks(4), {}
    for transport in ("gloo", "native"):
        cases = {"bf16": (BF16, {}), "replicas": (torch.float32, {"distributed_size": 1, "grad_sync_dtype": BF16})}
        for name, (dtype, options) in cases.items():
            counts[f"{name} on {transport}"] = pool.run(bytes_a_parameter, dtype, env={VARIABLE: transport}, **options)[
                0
            ]
    pool.close()
    print(json.dumps(counts))


@pytest.mark.needs("namespaces")
def test_bf16_costs_three_bytes_a_parameter_on_four_ranks_as_with_ddp(request):
    code = f"import {__name__} as module; module.count_bytes()"
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", code]
    output = subprocess.run(
        command, cwd=request.config.rootpath, stdout=subprocess.PIPE, check=True, timeout=200
    ).stdout
    counts = json.loads(output.splitlines()[-1])
    assert len(counts) == 4 and counts == pytest.approx(dict.fromkeys(counts, 3), rel=0.02)


def run_bf16(transport, microbatches, **options):
    """Returns the gradients, the weights, and for each step the operations that carried gradients."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(VARIABLE, transport)
        run = Ours(new_model().to(BF16), nn.Module.parameters, options)
    grads, operations = [], []
    for step, count in enumerate(microbatches):
        with logged() as lines:
            for micro in range(count):
                run.backward(run.model(batch(10 * step + micro)) * 1000 ** rank(), sync=micro == count - 1)
        operations.append({line.split()[1] for line in lines} & {"all-to-all", "reduce-scatter"})
        grads.append([run.grad(param) for param in run.model.parameters()])
        run.optimizer.step()
        run.optimizer.zero_grad()
    assert_replicas_equal(run.model)
    return grads, list(run.model.parameters()), operations


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("transport", ["gloo", "native"])
def test_the_narrow_wire_gives_the_bits_of_fp32_over_gloo(ranks, transport, size):
    def script():
        microbatches = [1, 1, 1, 2, 1, 1, 1] if size == 2 or transport == "gloo" else [1, 1, 1]
        options = {"distributed_size": size, "lr": 0.0 if transport == "native" and size == 4 else HYPER["lr"]}
        *narrow, operations = run_bf16(transport, microbatches, **options)
        *wide, _ = run_bf16("gloo", microbatches, grad_sync_dtype=torch.float32, **options)
        first = 1 if transport == "native" and size == 4 else 0  # in fp32, the backend chooses the order of the sum
        torch.testing.assert_close([narrow[0][first:], narrow[1]], [wide[0][first:], wide[1]], rtol=0, atol=0)
        return operations

    operations = ranks(4).run(script)[0]
    narrow, wide = {"all-to-all"}, {"reduce-scatter"}
    if transport == "native":
        assert operations == [wide, narrow, narrow, narrow | wide, wide, wide, narrow][: len(operations)]


@pytest.mark.parametrize("transport", ["gloo", "native"])
def test_a_sum_from_no_sync_on_one_rank_alone_is_not_rounded(ranks, transport):
    def script():
        microbatches = [1, 1, 1 + 2 * (rank() == 1), 1]
        narrow, _, _ = run_bf16(transport, microbatches, lr=0.0, distributed_size=2)
        wide, _, _ = run_bf16("gloo", microbatches, lr=0.0, distributed_size=2, grad_sync_dtype=torch.float32)
        for ours, expected in zip(narrow[2], wide[2], strict=True):
            assert (ours - expected).abs().max() <= 2**-22 * expected.abs().max()

    ranks(4).run(script)


@pytest.mark.parametrize("options", [{"static_graph": True}, {"hosts": 2}], ids=str)
def test_bf16_travels_as_fp32_where_the_narrow_wire_cannot_serve(ranks, options):
    def script():
        hosts = options.pop("hosts", 1)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys.modules[shared.__package__], "this_host", lambda: rank() % hosts)
            return run_bf16("native", [1, 1, 2], **options)[2]

    assert ranks(2).run(script)[0] == [{"reduce-scatter"}] * 3


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("transport", ["gloo", "native"])
def test_replicas_sum_in_grad_sync_dtype(ranks, transport, size):
    def script():
        param = nn.Parameter(torch.zeros(1000))
        optimizer = fused_dist_adam.AdamW([param], distributed_size=size, grad_sync_dtype=BF16, bucket_cap_mb=2**-11)
        grads = 1 + torch.rand(2, 4, 1000, generator=torch.Generator().manual_seed(0))
        for grad in grads[:, rank()]:
            param.backward(grad)
        ours, exact = optimizer.full_grad(param), grads.sum(0).mean(0)
        assert torch.equal(ours, ours.to(BF16).float())
        assert 0 < ((ours - exact) / exact).abs().max() < 3 * 2**-8

    ranks(4).run(script, env={VARIABLE: transport})


def exposed_share(shrink=128):
    """Of Llama-3-8B's gradient bytes: those that are waited for with no gradient computed since their launch."""
    layer = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)]
    shapes = [(128256, 4096), *[*layer, (4096,), (4096,)] * 32, (4096,), (128256, 4096)]
    params = [nn.Parameter(torch.ones([size // shrink for size in shape])) for shape in shapes]
    bucket = default_bucket_bytes(torch.device("cuda"), 8, 4 * 8.03e9) / shrink**2
    groups = [{"params": [p for p in params if p.ndim > 1]}, {"params": [p for p in params if p.ndim == 1]}]
    optimizer = fused_dist_adam.AdamW(groups, bucket_cap_mb=bucket / 2**20)
    computed, launches, exposed, held = [0], {}, [], []
    scatter, wait = collectives.reduce_scatter, collectives.Blocking.wait

    def on_gradient(grad):
        computed[0] += grad.ndim > 1  # a norm's weight takes no time
        held.append(sum(optimizer.memory_report()[key] for key in ("gradients", "buffers")))

    def noted_scatter(shard, whole, *rest):
        launches[pending := scatter(shard, whole, *rest)] = computed[0], whole.nbytes
        return pending

    def noted_wait(pending, *deadline):
        if pending in launches and launches[pending][0] == computed[0]:
            exposed.append(launches[pending][1])
        wait(pending, *deadline)

    for step in range(2):
        with pytest.MonkeyPatch.context() as patch:
            if step:
                patch.setattr(collectives, "reduce_scatter", noted_scatter)
                patch.setattr(collectives.Blocking, "wait", noted_wait)
                for param in params:
                    param.register_hook(on_gradient)
            sum(param.mean() for param in params).backward()
        optimizer.zero_grad()
    total = sum(nbytes for _, nbytes in launches.values())
    assert max(held) <= total / 2 + 3 * bucket + 1.5 * params[0].nbytes  # the shards, the buffers and the backlog
    return sum(exposed) / total


def test_little_of_an_8b_models_traffic_is_reduced_while_compute_waits(ranks):
    for share in ranks(2).run(exposed_share, env={VARIABLE: "native"}):
        assert 0.06 < share < 0.09  # the embedding, whose gradient comes last, is 6.5%


@pytest.mark.parametrize(("parameters", "buckets"), [(1e6, 1), (124e6, 30), (1.5e9, 32), (8e9, 120)])
def test_the_default_bucket_on_a_gpu_follows_the_model(parameters, buckets):
    assert -(-4 * parameters // default_bucket_bytes(torch.device("cuda"), 8, 4 * parameters)) == buckets
