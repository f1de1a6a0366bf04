"""The exchanges between hosts, which use gloo groups of their own beside a backend for GPUs."""

import warnings

import numpy as np
import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from fused_dist_adam._platform import torch_private
from fused_dist_adam.comm import hosts
from fused_dist_adam.comm.topology import Topology
from tests.harness import batch, compare, logged, rank, train

NATIVE = {"FUSED_DIST_ADAM_TRANSPORT": "native"}


@given(st.integers(1, 600))
@pytest.mark.slow
def test_a_maximum_along_each_axis_in_turn_reaches_all_ranks(count):
    ranks = [3 * index + 1 for index in range(count)]
    lines = {rank: hosts.axes(ranks, position) for position, rank in enumerate(ranks)}
    known = {rank: {rank} for rank in ranks}
    for axis in range(len(lines[1])):
        assert all(lines[peer][axis] == lines[rank][axis] for rank in ranks for peer in lines[rank][axis])
        known = {rank: set().union(*(known[peer] for peer in lines[rank][axis])) for rank in ranks}
    assert all(heard == set(ranks) for heard in known.values())


def test_four_thousand_ranks_each_connect_to_28_others():
    assert sum(len(line) - 1 for line in hosts.axes(range(4096), 1234)) == 28


def skipping(run):
    return train(run, loss=lambda run, step: run.model(batch(step), [0, 3] if rank() == step else None))


def as_beside_nccl(patch):
    patch.setattr(hosts, "carries_host_memory", lambda group: False)


@pytest.mark.slow
def test_ranks_skip_layers_over_a_grid_of_gloo_groups(ranks):
    def script():
        with pytest.MonkeyPatch.context() as patch:
            as_beside_nccl(patch)
            patch.setattr(hosts, "_WIDEST_AXIS", 2)
            domain = compare(skipping, distributed_size=2).optimizer._engine.domain
        assert [group.size() for group in domain.hosts.groups] == [2, 2]
        assert not set(domain.hosts.groups) & set(domain.topology.all_groups)
        values = np.eye(4, dtype=np.int32)[rank()] * (rank() + 1)
        domain.hosts.maximum(values, "a test")
        assert values.tolist() == [1, 2, 3, 4]

    ranks(4).run(script, env=NATIVE)


def test_where_gloo_cannot_connect_on_one_rank_all_use_the_main_backend_and_say_so(ranks):
    def script():
        connect, made = torch_private.new_gloo_group, []  # closing one early could make the other rank fail too

        def failing_on_one_rank(*args):
            made.append(group := connect(*args))
            if rank():
                raise RuntimeError("no route to host")
            return group

        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            as_beside_nccl(patch)
            patch.setattr(torch_private, "new_gloo_group", failing_on_one_rank)
            domain = compare(skipping).optimizer._engine.domain
        assert domain.hosts.groups == domain.topology.groups
        assert any("GLOO_SOCKET_IFNAME" in str(each.message) and "rank 1" in str(each.message) for each in caught)

    ranks(2).run(script, env=NATIVE)


def test_a_group_of_one_gpu_sends_nothing_through_it(ranks):
    def script():
        with pytest.MonkeyPatch.context() as patch:
            as_beside_nccl(patch)
            alone = hosts.Hosts(Topology(whole_group=dist.group.WORLD), "a1")
        with logged() as lines:
            assert alone.check_in([3.0], hosts.GRAD_SYNC) == [3.0]
        assert lines == []

    ranks(1).run(script)
