"""The parameters of one optimizer, with the memory and the groups that serve them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._platform.cuda import is_capturing
from ..comm.topology import Topology
from ..comm.transport import open_transport
from ..errors import warn_caller
from ..options import Options
from ..update.launches import Backends
from .buckets import Block, new_blocks
from .layout import Fragment
from .param_info import ParamInfo
from .state import State


class Sharding:
    def __init__(
        self, groups: list[dict[str, Any]], options: Options, topology: Topology, device: torch.device
    ) -> None:
        self.groups = groups  # the optimizer's own `param_groups`
        self.options = options
        self.topology = topology
        self.device = device
        self.infos: list[ParamInfo] = []
        self.blocks: list[Block] = []  # in the order of reduction; gathers go in its reverse
        self.block_of: dict[int, Block] = {}
        self.transport = open_transport(topology.shard_group, device, topology)
        self.backends = Backends(options.backend, topology)
        self.state = State(self.infos, device, shaped=topology.shards == 1)
        self.version = 0  # changes whenever a table of addresses has to be built again
        self._in_graphs: list[object] = []

    def keep_for_graph(self, *parts: object) -> None:
        """A CUDA graph that is being captured uses these at every replay, even once they have been replaced."""
        if is_capturing(self.device):
            self._in_graphs += parts

    def extend(self, infos: Sequence[ParamInfo]) -> None:
        if self._in_graphs:
            warn_caller("a CUDA graph was captured before these parameters were added; capture it again")
        self.infos += infos
        self.state.grow()
        self.version += 1

    def place(self, infos: Sequence[ParamInfo]) -> None:
        """Give infos their weights' storage and their state, unless they have them. All ranks pass the same."""
        placing = [info for info in infos if not info.is_placed]
        if not placing:
            return
        with torch.inference_mode(False), torch.no_grad():
            if self.topology.is_distributed:
                for block in new_blocks(placing, self.infos, self.options, self.topology, self.transport):
                    self.blocks.append(block)
                    self.block_of.update((info.row, block) for info in block.infos)
            else:
                for info in placing:
                    info.weight = info.flatten(info.data.detach())  # a staging copy, if the parameter has gaps
                    info.fragments = [Fragment(0, 0, info.numel, 0)] if info.numel else []
            self.allocate_state(placing)

    def unplace(self, infos: Sequence[ParamInfo]) -> list[ParamInfo]:
        """Drop the state and the buckets of `infos`, and return all those that have to be placed again."""
        blocks = {self.block_of[info.row] for info in infos if info.row in self.block_of}
        self.blocks[:] = [block for block in self.blocks if block not in blocks]
        homeless = {info for info in infos if info.is_placed}.union(*(block.infos for block in blocks))
        for info in homeless:
            self.block_of.pop(info.row, None)
            info.weight, info.fragments, info.state = None, [], {}
        self.version += 1
        return sorted(homeless, key=lambda info: info.row)

    def allocate_state(self, infos: Sequence[ParamInfo]) -> None:
        """Bring the state of placed infos in line with their groups' `amsgrad`."""
        with torch.inference_mode(False), torch.no_grad():
            for info in infos:
                if info.is_placed:
                    self.state.allocate(info, bool(self.groups[info.group]["amsgrad"]))
        self.version += 1
