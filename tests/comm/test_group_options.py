"""The groups that optimizers create: as few as possible, and set up like the one that they come from."""

import copy
import inspect
import time
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fused_dist_adam import DistributedFusedAdam, new_shard_groups
from fused_dist_adam._platform import process_groups, torch_private
from fused_dist_adam.comm import collectives
from fused_dist_adam.comm.groups import group_of_one
from tests.gpu_code.stand_in.nccl import Job
from tests.harness import compare, train
from tests.ranks import GROUP_TIMEOUT, Ranks


class NcclOptions:
    """The fields of `ProcessGroupNCCL.Options`, which a CPU build of torch lacks."""

    def __init__(self):
        self.is_high_priority_stream, self.config, self._timeout = False, {}, None
        self.split_from, self.global_ranks_in_group = None, []


def on_fresh_ranks(size, script):
    fresh = Ranks(size)  # the shared ranks would reuse the groups of earlier tests
    try:
        return fresh.run(script)
    finally:
        fresh.close()


def build(**options):
    return DistributedFusedAdam([nn.Parameter(torch.ones(8))], **options)


def test_new_groups_get_the_stream_priority_and_config_and_leave_the_parents_options_alone():
    def script():
        parent = NcclOptions()
        vars(parent).update(is_high_priority_stream=True, config={"max_ctas": 4}, _timeout=GROUP_TIMEOUT)
        vars(parent).update(split_from="another communicator", global_ranks_in_group=["all"])
        before, options_of, given = copy.deepcopy(vars(parent)), {dist.group.WORLD: parent}, []
        get_backend, new_group = dist.ProcessGroup._get_backend, dist.new_group

        def backend_with_options(group, device):
            backend = get_backend(group, device)
            if "fused_dist_adam/_platform/process_groups" not in inspect.currentframe().f_back.f_code.co_filename:
                return backend
            return SimpleNamespace(options=options_of[group], _set_default_timeout=backend._set_default_timeout)

        def new_nccl_group(*args, **kwargs):
            arguments = inspect.signature(new_group).bind(*args, **kwargs).arguments
            options = arguments.pop("pg_options")
            options.global_ranks_in_group = arguments["ranks"]  # as torch does
            given.append(options)
            group = new_group(**arguments)
            options_of[group] = options
            return group

        with (
            mock.patch.object(dist.ProcessGroup, "_get_backend", backend_with_options),
            mock.patch.object(dist, "new_group", new_nccl_group),
        ):
            DistributedFusedAdam([nn.Parameter(torch.ones(8))], distributed_size=2)
        assert vars(parent) == before
        assert [each.global_ranks_in_group for each in given] == [[0, 1, 2, 3], [0, 2], [1, 3], [0, 1], [2, 3]]
        for options in given:
            assert options.is_high_priority_stream and vars(options)["config"] == {"max_ctas": 4}
            assert options._timeout == GROUP_TIMEOUT and options.split_from is None

    on_fresh_ranks(4, script)


def test_optimizers_share_their_groups(ranks):
    def script():
        first = build(distributed_size=2)
        count = dist.get_pg_count()
        second, third = build(distributed_size=2), build()
        assert dist.get_pg_count() == count
        assert second._engine.topology == first._engine.topology
        assert third._engine.topology.shard_group is first._engine.topology.whole_group is not dist.group.WORLD

    ranks(4).run(script)


@pytest.mark.parametrize("fails", [False, True], ids=["unpaired", "timed out"])
@pytest.mark.slow
def test_a_new_optimizer_trains_after_the_ranks_fell_out_of_step_on_the_shared_group(fails):
    def script():
        group = build()._engine.topology.whole_group
        if fails:  # each waits for a message that never comes, so their counts of collectives stay equal
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.5), group)
            with pytest.raises(RuntimeError, match="out of step"):
                collectives.receive(torch.ones(3), 1 - dist.get_rank(), 5, group, "a test").wait()
        elif dist.get_rank() == 0:
            collectives.all_reduce(torch.ones(3), dist.ReduceOp.SUM, group, "a test")
        assert compare(train).optimizer._engine.topology.whole_group is not group

    on_fresh_ranks(2, script)


@pytest.mark.slow
def test_a_timeout_that_is_raised_later_on_the_world_reaches_our_groups():
    def script():
        set_timeout, weight = dist.distributed_c10d._set_pg_timeout, nn.Parameter(torch.ones(8))
        compare(train)  # the slow imports, before the timeout is short
        dist.barrier()
        set_timeout(timedelta(seconds=3))
        optimizer = DistributedFusedAdam([weight], distributed_size=2)
        topology = optimizer._engine.topology
        groups = topology.whole_group, topology.shard_group, topology.replica_group
        assert {process_groups.timeout_of(group).seconds for group in groups} == {3}
        set_timeout(timedelta(seconds=60))
        time.sleep(4 * (dist.get_rank() == 0))
        weight.sum().backward()
        optimizer.step()
        assert {process_groups.timeout_of(group).seconds for group in groups} == {60}

    on_fresh_ranks(4, script)


@pytest.mark.slow
def test_training_works_with_torchs_checks_of_each_collective():
    def script():
        dist.set_debug_level(dist.DebugLevel.DETAIL)  # as TORCH_DISTRIBUTED_DEBUG=DETAIL does, for new groups
        for grad_mode in ("sharded", "full"):
            compare(train, grad_mode=grad_mode)

    on_fresh_ranks(2, script)


def test_a_world_that_is_bound_to_a_device_is_split_once_for_each_axis():
    """Only NCCL's splits can be relied on, so here ordinary groups stand in for them."""

    def script():
        def split_group(parent, lines, timeout, options):
            return next(group for group in [new_group(line) for line in lines] if isinstance(group, dist.ProcessGroup))

        build()
        new_group, dist.group.WORLD.bound_device_id = dist.new_group, torch.device("cpu", 0)
        assert not process_groups.splits_world_for(dist.group.WORLD)
        dist.group.WORLD.bound_device_id = None
        with (
            mock.patch.object(process_groups, "splits_world_for", lambda like: True),
            mock.patch.object(dist, "split_group", side_effect=split_group) as split,
            mock.patch.object(dist, "new_group", side_effect=AssertionError("this splits the whole world too")),
        ):
            topology, alone = build(distributed_size=2)._engine.topology, group_of_one(True)
        assert split.call_count == 3
        compare(train, distributed_size=2)
        return [dist.get_process_group_ranks(each) for each in (topology.shard_group, topology.replica_group, alone)]

    assert on_fresh_ranks(4, script)[1:3] == [[[0, 1], [1, 3], [1]], [[2, 3], [0, 2], [2]]]


def test_overlapping_groups_are_refused(ranks):
    def script():
        pair = dist.new_group([0, 1])
        with pytest.raises(ValueError, match="groups that overlap"):
            new_shard_groups(pair if dist.get_rank() < 2 else dist.group.WORLD, 2)

    ranks(4).run(script)


@pytest.mark.parametrize("name", ["nccl", "nccl2", "nccl-lazy", "nccl-legacy"])
def test_each_of_torchs_nccl_backends_counts_as_nccl(monkeypatch, name):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: f"cpu:gloo,cuda:{name}")
    assert [torch_private.backend_for(mock.Mock(), torch.device(kind)) for kind in ("cpu", "cuda")] == ["gloo", "nccl"]


@pytest.mark.slow
def test_on_nccl_each_large_collective_of_training_has_run_at_its_real_size_before():
    job = Job(2)

    def script(rank):
        weight = nn.Parameter(torch.ones(3 * 2**21, dtype=torch.bfloat16))
        optimizer = DistributedFusedAdam([weight], bucket_cap_mb=64)
        count = len(job.calls[rank])
        weight.sum().backward()
        optimizer.step()
        large = {call for call in job.calls[rank][count:] if call[-1] > 1000}
        assert len(large) == 2 and large <= set(job.calls[rank][:count])

    job.run(script)
