"""The groups that an optimizer creates are set up like the one that they come from."""

import copy
import inspect
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from fused_dist_adam import DistributedFusedAdam
from tests.ranks import GROUP_TIMEOUT, Ranks


class NcclOptions:
    """The fields of `ProcessGroupNCCL.Options`, which a CPU build of torch lacks."""

    def __init__(self):
        self.is_high_priority_stream, self.config, self._timeout = False, {}, None
        self.split_from, self.global_ranks_in_group = None, []


def test_new_groups_get_the_stream_priority_and_config_and_leave_the_parents_options_alone():
    def script():
        parent = NcclOptions()
        vars(parent).update(is_high_priority_stream=True, config={"max_ctas": 4}, _timeout=GROUP_TIMEOUT)
        vars(parent).update(split_from="another communicator", global_ranks_in_group=["all"])
        before, options_of, given = copy.deepcopy(vars(parent)), {dist.group.WORLD: parent}, []
        get_backend, new_group = dist.ProcessGroup._get_backend, dist.new_group

        def backend_with_options(group, device):
            is_ours = "fused_dist_adam/_platform/group_options" in inspect.currentframe().f_back.f_code.co_filename
            return SimpleNamespace(options=options_of[group]) if is_ours else get_backend(group, device)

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
        assert [each.global_ranks_in_group for each in given] == [[0, 1, 2, 3], [0, 1], [2, 3], [0, 2], [1, 3]]
        for options in given:
            assert options.is_high_priority_stream and vars(options)["config"] == {"max_ctas": 4}
            assert options._timeout == GROUP_TIMEOUT and options.split_from is None

    fresh = Ranks(4)  # the shared ranks would reuse the groups of earlier tests
    try:
        fresh.run(script)
    finally:
        fresh.close()
