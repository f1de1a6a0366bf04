"""The work, the memory and the traffic of a rank."""

import math
from collections import Counter
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import muon_work
from fused_dist_adam import AdamW, Muon, planning
from fused_dist_adam.__main__ import main
from fused_dist_adam.comm import collectives
from fused_dist_adam.plan.layout import Item, plan_buckets
from fused_dist_adam.plan.waves import InBucket, Matrix, plan_waves

from .harness import descend, new_params

LAYER = [(64, 64), (16, 64), (16, 64), (64, 64), (224, 64), (224, 64), (64, 224)]  # Llama-3-8B's, divided by 64
BUCKETS = {"bucket_cap_mb": 256 / 64**2}


@pytest.mark.parametrize(("shards", "replicas"), [(8, 1), (64, 1), (8, 8)])
def test_at_llamas_layout_no_rank_does_more_than_its_share(shards, replicas):
    figures = muon_work.count(shards, replicas)
    assert 1 <= figures["Busiest rank, times N"] <= figures["Busiest of each wave, times N"] <= 1.1
    assert figures["Sent, over AdamW"] <= 1 + 1.1 / shards


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from([1, 7, 40]), st.sampled_from([3, 40, 90])), min_size=1, max_size=30),
    st.integers(1, 6),
    st.integers(1, 3),
    st.sampled_from([0, 500, 10**6]),
)
def test_every_matrix_has_one_owner_and_no_wave_outgrows_its_bound(shapes, shards, replicas, capacity):
    buckets = plan_buckets([Item(row, math.prod(shape), None, 700) for row, shape in enumerate(shapes)], shards)
    holdings = {member.row: InBucket(bucket, member.row) for bucket in buckets for member in bucket.members}
    matrices = [Matrix(*shape, 5, holdings[row].parts(0, math.prod(shape))) for row, shape in enumerate(shapes)]
    waves = plan_waves(matrices, shards, replicas, capacity)
    assert sorted(index for wave in waves for own in wave.values() for index in own) == list(range(len(shapes)))
    assert all(sum(part.numel for part in matrix.parts) == matrix.numel for matrix in matrices)
    bound = max(capacity, *map(math.prod, shapes))
    for wave in waves:
        assert all(sum(matrices[index].numel for index in own) <= bound for own in wave.values())
        held = Counter()
        for part in (part for own in wave.values() for index in own for part in matrices[index].parts):
            held[part.holder] += part.numel
        assert max(held.values()) <= 2 * replicas * bound


@pytest.mark.slow
def test_a_bf16_parameter_takes_2_plus_10_over_n_bytes_and_the_buffers_do_not_grow_with_depth(ranks):
    def report(layers):
        descend(optimizer := Muon(params := new_params(LAYER * layers, torch.bfloat16), **BUCKETS), params, [0])
        found = optimizer.memory_report()
        return (found["total"] - found["buffers"]) / sum(map(torch.numel, params)), found["buffers"]

    shallow, deep = (ranks(4).run(report, layers, env={"FUSED_DIST_ADAM_TRANSPORT": "native"}) for layers in (6, 12))
    assert sum(each for each, _ in deep) / 4 == pytest.approx(2 + 10 / 4, rel=0.01)
    assert max(buffers for _, buffers in deep) <= 1.25 * max(buffers for _, buffers in shallow)


@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.slow
def test_it_sends_at_most_1_1_over_n_more_than_adamw(ranks, world):
    def sent(kind):
        optimizer = kind(params := new_params(LAYER * 4, torch.bfloat16), **BUCKETS)
        descend(optimizer, params, [0])
        names = ("all_to_all", "all_gather", "all_gather_many", "reduce_scatter")
        spies = {name: mock.Mock(wraps=getattr(collectives, name)) for name in names}
        with mock.patch.multiple(collectives, **spies):
            descend(optimizer, params, [1])
        total = 0
        for name, spy in spies.items():
            for first, second, group, _, *sizes in (call.args for call in spy.call_args_list):
                wholes = first if name == "all_gather_many" else [first if name == "all_gather" else second]
                nbytes = sum(whole.nbytes for whole in wholes)
                total += nbytes - (2 * sizes[1][group.rank()] if sizes else nbytes // group.size())
        return total

    muon, adamw = (
        sum(ranks(world).run(sent, kind, env={"FUSED_DIST_ADAM_TRANSPORT": "native"})) for kind in (Muon, AdamW)
    )
    assert 1 < muon / adamw <= 1 + 1.1 / world


def test_plan_counts_one_moment_and_the_waves(capsys):
    cluster, muon = planning.Cluster(8, 8), planning.Setup(muon_share=1, largest_matrix=4096 * 14336)
    adamw, ours = (cluster.costs(7e9, "bf16", setup)[-1] for setup in (planning.Setup(), muon))
    assert ours.memory - ours.buffers == pytest.approx(7e9 * (2 + 10 / 8))
    assert ours.within_nodes / adamw.within_nodes == pytest.approx(1 + 1 / 8)
    assert ours.buffers - adamw.buffers == pytest.approx(20 * 4096 * 14336)
    arguments = ["plan", "--parameters", "8B", "--world-size", "8", "--memory-gb", "24", "--muon-share"]
    with pytest.raises(SystemExit):
        main([*arguments, "0.87", "--largest-matrix", "59M"])
    assert capsys.readouterr().out.endswith("pinned on the host\n")
    with pytest.raises(SystemExit):
        main([*arguments, "87"])
    assert "must be a fraction" in capsys.readouterr().err
