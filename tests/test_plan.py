"""`python -m fused_dist_adam plan`, against the bytes that the real optimizer holds and sends."""

import contextlib
import itertools
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from fused_dist_adam import AdamW, AdamW8bit, DistributedFusedAdam
from fused_dist_adam.__main__ import main
from fused_dist_adam.options import default_bucket_bytes
from fused_dist_adam.planning import Cluster, Setup, recommend

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def count_one_step(tensors, numel, precision, size):
    """Return this rank's memory report, and the bytes that it sends to each rank in a step."""
    params = [torch.nn.Parameter(torch.ones(numel, dtype=DTYPES[precision])) for _ in range(tensors)]
    optimizer = DistributedFusedAdam(params, distributed_size=size)
    sent = Counter()
    send, all_reduce = dist.ProcessGroup.send, dist.ProcessGroup.allreduce

    def counted_send(group, tensors, peer, tag):
        sent[dist.get_global_rank(group, peer)] += tensors[0].nbytes
        return send(group, tensors, peer, tag)

    def counted_all_reduce(group, tensors, options):
        (tensor,) = tensors
        if tensor.dtype == torch.float32 and tensor.numel() >= numel // size:  # not the small exchanges
            ring = dist.get_process_group_ranks(group)  # each member passes the next all but one part, twice
            sent[ring[(group.rank() + 1) % len(ring)]] += 2 * (len(ring) - 1) * tensor.nbytes // len(ring)
        return all_reduce(group, tensors, options)

    def step():
        sum(param.float().mean() for param in params).backward()
        optimizer.step()

    step()  # shows whether bf16 gradients can travel as they are
    optimizer.zero_grad()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist.ProcessGroup, "send", counted_send)
        patch.setattr(dist.ProcessGroup, "allreduce", counted_all_reduce)
        step()
    return optimizer.memory_report(), sent


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("size", [1, 2, 4])
def test_memory_and_traffic_are_those_of_the_real_optimizer(ranks, precision, size):
    results = ranks(4).run(count_one_step, 3, 1024, precision, size, env={"FUSED_DIST_ADAM_TRANSPORT": "gloo"})
    for ranks_per_node in (1, 2, 3, 4):
        costs = Cluster(4, ranks_per_node, backend="gloo").costs(3 * 1024, precision)
        cost = next(cost for cost in costs if cost.size == size)
        leaving = Counter()
        for rank, (report, sent) in enumerate(results):
            assert (report["weights"], report["gradients"]) == (cost.weights, cost.gradients)
            assert report["moments"] + report["master_weights"] == cost.state
            for peer, nbytes in sent.items():
                leaving[rank // ranks_per_node != peer // ranks_per_node] += nbytes / 4
        assert (leaving[False], leaving[True]) == pytest.approx((cost.within_nodes, cost.between_nodes))


@pytest.mark.parametrize(("transport", "backend"), [("shared", "gloo"), ("gloo", "gloo"), ("native", "nccl")])
@pytest.mark.slow
def test_buffers_are_those_of_the_real_optimizer(ranks, transport, backend):
    numel = default_bucket_bytes(torch.device("cpu"), 2) // 4
    results = ranks(2).run(count_one_step, 5, numel, "fp32", 2, env={"FUSED_DIST_ADAM_TRANSPORT": transport})
    cost = Cluster(2, 2, backend=backend).costs(10**9, "fp32")[-1]
    planned_bucket = default_bucket_bytes(torch.device("cuda" if backend == "nccl" else "cpu"), 2, 4e9)
    planned = cost.buffers / planned_bucket
    fewest = planned / 2 if transport == "shared" else planned  # ranks that keep in step need fewer trays
    for report, _ in results:
        assert fewest <= report["buffers"] / (4 * numel) <= planned


@pytest.mark.parametrize(
    ("world", "node", "split"), [(12, 4, 1), (12, 4, 2), (24, 4, 8), (18, 5, 1), (60, 8, 1), (6, 8, 1)]
)
def test_ring_traffic_matches_a_walk_around_every_ring(world, node, split):
    for cost in Cluster(world, node, split).costs(1e6, "bf16"):
        leaving = Counter()
        owned = 1e6 / split / cost.size
        for first in range(split):
            grid = torch.arange(first, world, split).view(-1, cost.size)
            replicas, on_one_node = len(grid), bool((grid // node == grid[:, :1] // node).all())
            for rings, nbytes in (
                (grid, (4 if on_one_node else 6) * owned * (cost.size - 1)),
                (grid.T, 8 * owned * (1 - 1 / replicas)),
            ):
                for ring in rings.tolist():
                    for sender, receiver in itertools.pairwise([*ring, ring[0]]):
                        leaving[sender // node != receiver // node] += nbytes / world
        assert (leaving[False], leaving[True]) == pytest.approx((cost.within_nodes, cost.between_nodes), abs=1e-3)


@pytest.mark.parametrize(("world", "node"), [(60, 8), (18, 5), (6, 8)])
def test_direct_traffic_matches_a_count_of_every_pair(world, node):
    for cost in Cluster(world, node, backend="gloo").costs(1e6, "bf16"):
        pairs = itertools.permutations(range(world), 2)
        crossing = sum(a // cost.size == b // cost.size and a // node != b // node for a, b in pairs)
        assert cost.weights_between_nodes == pytest.approx(2e6 / cost.size * crossing / world)


@pytest.mark.parametrize(
    ("world", "budget", "size"),
    [(131072, 40, 8), (720720, 40, 8), (512, 200, 8), (512, 40, 8), (512, 25, 512), (8, 200, 8)],
)
def test_recommendation(world, budget, size):
    assert recommend(Cluster(world, 8).costs(8e9, "bf16"), budget * 1e9).size == size


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.slow
def test_8_bit_and_offloaded_state_are_those_of_the_real_optimizer(ranks, world):
    def count(precision, setup):
        params = [torch.nn.Parameter(torch.ones(4096, dtype=DTYPES[precision]))]
        optimizer = (AdamW8bit if setup.state == "8bit" else AdamW)(params, offload_state=setup.offload_state)
        for _ in range(2):
            params[0].float().mean().backward()
        optimizer.step()
        return optimizer.memory_report()

    cases = [(precision, setup) for precision in DTYPES for setup in Setup(accumulates=True).leaner()]
    reports = ranks(world).run(lambda: [count(*case) for case in cases])[0]
    for (precision, setup), report in zip(cases, reports, strict=True):
        cost = Cluster(world, 8).costs(4096, precision, setup)[-1]
        counted = report["gradients"], report["moments"] + report["master_weights"], report["host"]
        assert counted == (cost.gradients, cost.state, cost.host)
        assert world > 1 or report["buffers"] == cost.buffers


@pytest.mark.parametrize("wrapper", ["default", "bucket-view", "sharded"])
@pytest.mark.parametrize("holds_back", [False, True])
def test_gradients_under_a_wrapper_are_those_that_a_rank_holds(ranks, wrapper, holds_back):
    def count():
        layer = torch.nn.Linear(64, 64, bias=False, dtype=torch.bfloat16)
        model = torch.nn.parallel.DistributedDataParallel(layer, gradient_as_bucket_view=wrapper == "bucket-view")
        optimizer, buckets = AdamW(model.parameters(), grad_mode="sharded" if wrapper == "sharded" else "auto"), []
        if wrapper != "sharded":
            model.register_comm_hook(
                None, lambda _, bucket: buckets.append(bucket.buffer()) or allreduce_hook(_, bucket)
            )
        for step in range(3):  # DDP lays its buckets out again after the first
            with model.no_sync() if holds_back and step == 2 else contextlib.nullcontext():
                model(torch.ones(64, dtype=torch.bfloat16)).sum().backward()
        apart = sum(bucket.nbytes for bucket in buckets[-1:] if bucket.data_ptr() != layer.weight.grad.data_ptr())
        return optimizer.memory_report()["gradients"] + apart

    cost = Cluster(2, 2).costs(4096, "bf16", Setup(wrapper=wrapper, holds_back=holds_back))[-1]
    assert ranks(2).run(count) == [cost.gradients] * 2


@pytest.mark.parametrize(("wrapper", "sent"), [("default", 6), ("sharded", 4)])
def test_traffic_under_a_wrapper_is_what_its_benchmark_counts(wrapper, sent):
    assert Cluster(2, 2, backend="gloo").costs(1, "fp32", Setup(wrapper=wrapper))[-1].within_nodes == sent


@pytest.mark.parametrize(
    ("precision", "setup", "whole", "sharded"),
    [
        ("bf16", Setup("8bit"), 2, 5.125),
        ("bf16", Setup("8bit", accumulates=True), 2, 7.125),
        ("fp32", Setup("8bit"), 4, 6.125),
        ("bf16", Setup("8bit", offload_state=True), 2, 2),
        ("bf16", Setup(offload_state=True), 2, 4),
        ("fp32", Setup(wrapper="default"), 12, 8),
        ("bf16", Setup(wrapper="default", holds_back=True), 6, 10),
        ("bf16", Setup(wrapper="bucket-view"), 4, 10),
        ("bf16", Setup(wrapper="sharded"), 2, 14),
        ("bf16", Setup(wrapper="sharded", holds_back=True), 6, 14),
    ],
)
def test_bytes_a_parameter_follow_the_documented_formulas(precision, setup, whole, sharded):
    for cost in Cluster(8, 8).costs(8e9, precision, setup):
        assert (cost.memory - cost.buffers) / 8e9 == pytest.approx(whole + sharded / cost.size)


@pytest.mark.parametrize(
    ("arguments", "offered"),
    [
        ("--memory-gb 20", ["AdamW8bit()", "AdamW(offload_state=True)", "AdamW8bit(offload_state=True)"]),
        ("--memory-gb 20 --accumulate", ["AdamW(offload_state=True)", "AdamW8bit(offload_state=True)"]),
        ("--memory-gb 17", ["AdamW8bit(offload_state=True)"]),
        ("--memory-gb 18.5 --state 8bit", ["AdamW8bit(offload_state=True)"]),
        ("--memory-gb 18 --offload-state", ["AdamW8bit(offload_state=True)"]),
        ("--memory-gb 15", []),
        ("--memory-gb 17 --wrapper default", ['AdamW8bit(offload_state=True, grad_mode="sharded")']),
        (
            "--memory-gb 30 --wrapper sharded --no-sync --state 8bit --offload-state",
            ['AdamW8bit(offload_state=True, grad_mode="sharded", shard_accumulation=True)'],
        ),
    ],
)
def test_leaner_options_are_offered_when_no_size_fits(arguments, offered, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["plan", "--parameters", "7B", "--world-size", "8", *arguments.split()])
    lines = [line[2:].partition(":")[0] for line in capsys.readouterr().out.splitlines() if line.startswith("- ")]
    assert [line.replace("distributed_size=8", "").replace("(, ", "(") for line in lines] == offered


def test_the_table_in_the_docs_is_what_the_command_prints(request, capsys):
    page = (request.config.rootpath / "docs/memory.md").read_text()
    (command,) = [line.split()[3:] for line in page.splitlines() if line.startswith("python -m fused_dist_adam plan")]
    with contextlib.suppress(SystemExit):  # when no size fits
        main(command)
    printed = capsys.readouterr().out
    assert printed and printed in page


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("--parameters 70B --world-size 512 --memory-gb 40", 1, "only --model-parallel splits"),
        ("--parameters many --world-size 8 --memory-gb 40", 2, "'many' is not a positive number"),
        ("--parameters 1e308T --world-size 8 --memory-gb 40", 2, "too many parameters"),
        ("--parameters 8B --world-size 0 --memory-gb 40", 2, "'0' is not a positive integer"),
        ("--parameters 8B --world-size 8000000000 --memory-gb 40", 2, "above the limit of 1048576"),
        ("--parameters 8B --world-size 8 --ranks-per-node 4096 --memory-gb 40", 2, "above the limit of 1024"),
        ("--parameters 8B --world-size 8 --memory-gb nan", 2, "'nan' is not a positive number"),
        ("--parameters 8B --world-size 8 --memory-gb 40 --model-parallel 3", 2, "does not divide"),
        ("--parameters 8B --world-size 24 --memory-gb 40 --model-parallel 3", 2, "must divide the other"),
    ],
)
def test_an_impossible_request_fails_with_its_cause(arguments, code, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["plan", *arguments.split()])
    assert stopped.value.code == code
    assert message in "".join(capsys.readouterr())


CLEAN = ["plan", "--parameters", "7B", "--world-size", "16", "--memory-gb", "80"]


@pytest.mark.parametrize(
    ("option", "clean", "spellings"),
    [
        ("--memory-gb", "8", [["8GB"], [" 8 gb "], ["8", "GB"], ["8G"], ["8000MB"], ["8e9B"]]),
        ("--memory-gb", "8.589934592", [["8GiB"], ["8192MiB"], ["8,192", "MiB"]]),
        ("--parameters", "7B", [["7,000,000,000"], ["7_000_000_000"], ["7 b"], ["7", "billion"], ["7", *["000"] * 3]]),
        ("--parameters", "1000", [["1K"], ["0.001M"], ["1,000"]]),
        ("--parameters", "0.007K", [["0.000007M"]]),
        ("--precision", "bf16", [["BF16"], ["bfloat16"], ["torch.bfloat16"], [" bf16 "]]),
        ("--precision", "fp16", [["half"], ["torch.float16"]]),
        ("--backend", "nccl", [["NCCL"]]),
        ("--world-size", "1024", [["1,024"], ["1_024"], [" 1024"]]),
    ],
)
def test_other_spellings_give_the_same_table(option, clean, spellings, capsys):
    def table(words):
        with contextlib.suppress(SystemExit):  # when no size fits, the advice shows the budget
            main([*CLEAN, option, *words])
        return capsys.readouterr().out

    expected = table([clean])
    assert "distributed_size" in expected
    assert [table(words) for words in spellings] == [expected] * len(spellings)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--parameters 7", "write 7B"),
        ("--parameters 1,5B", "ambiguous"),
        ("--parameters 1,500B", "ambiguous"),
        ("--parameters 7GB", "such as 7B"),
        ("--memory-gb 80e9", "looks like bytes: write 80GB"),
        ("--memory-gb 81920", "write 81920MiB"),
        ("--memory-gb 79,5", "ambiguous"),
        ("--precision fp8", "invalid choice"),
    ],
)
def test_a_doubtful_number_is_refused_with_its_likely_meaning(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*CLEAN, *arguments.split()])
    assert message in capsys.readouterr().err
