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
from .param_info import Slot
from .state import State


class Sharding:
    def __init__(
        self, groups: list[dict[str, Any]], options: Options, topology: Topology, device: torch.device
    ) -> None:
        self.groups = groups  # the optimizer's own `param_groups`
        self.options = options
        self.topology = topology
        self.device = device
        self.slots: list[Slot] = []
        self.blocks: list[Block] = []  # in the order of reduction; gathers go in its reverse
        self.block_of: dict[int, Block] = {}
        self.transport = open_transport(topology.shard_group, device, topology)
        self.backends = Backends(options.backend, topology)
        self.state = State(self.slots, device, shaped=topology.shards == 1)
        self.version = 0  # changes whenever a table of addresses has to be built again
        self._in_graphs: list[object] = []

    def keep_for_graph(self, *parts: object) -> None:
        """A CUDA graph that is being captured uses these at every replay, even once they have been replaced."""
        if is_capturing(self.device):
            self._in_graphs += parts

    def extend(self, slots: Sequence[Slot]) -> None:
        if self._in_graphs:
            warn_caller("a CUDA graph was captured before these parameters were added; capture it again")
        self.slots += slots
        self.state.grow()
        self.version += 1

    def place(self, slots: Sequence[Slot]) -> None:
        """Give slots their weights' storage and their state, unless they have them. All ranks pass the same."""
        placing = [slot for slot in slots if not slot.is_placed]
        if not placing:
            return
        with torch.inference_mode(False), torch.no_grad():
            if self.topology.is_distributed:
                for block in new_blocks(placing, self.slots, self.options, self.topology, self.transport):
                    self.blocks.append(block)
                    self.block_of.update((slot.row, block) for slot in block.slots)
            else:
                for slot in placing:
                    slot.weight = slot.flatten(slot.data.detach())  # a staging copy, if the parameter has gaps
                    slot.fragments = [Fragment(0, 0, slot.numel, 0)] if slot.numel else []
            self.allocate_state(placing)

    def unplace(self, slots: Sequence[Slot]) -> list[Slot]:
        """Drop the state and the buckets of `slots`, and return all those that have to be placed again."""
        blocks = {self.block_of[slot.row] for slot in slots if slot.row in self.block_of}
        self.blocks[:] = [block for block in self.blocks if block not in blocks]
        homeless = {slot for slot in slots if slot.is_placed}.union(*(block.slots for block in blocks))
        for slot in homeless:
            self.block_of.pop(slot.row, None)
            slot.weight, slot.fragments, slot.state = None, [], {}
        self.version += 1
        return sorted(homeless, key=lambda slot: slot.row)

    def allocate_state(self, slots: Sequence[Slot]) -> None:
        """Bring the state of placed slots in line with their groups' `amsgrad`."""
        with torch.inference_mode(False), torch.no_grad():
            for slot in slots:
                if slot.is_placed:
                    self.state.allocate(slot, bool(self.groups[slot.group]["amsgrad"]))
        self.version += 1
