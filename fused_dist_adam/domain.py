"""The parameters of one optimizer, with the memory and the groups that serve them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup

from ._platform.cuda import is_capturing
from .comm import mesh
from .comm.topology import Topology
from .comm.transport import open_transport
from .errors import warn_caller
from .kernels import Backends
from .models import Models
from .options import Options
from .plan.layout import Item
from .state.param_info import ParamInfo
from .state.placement import BucketedPlacement, LocalPlacement, Placement
from .state.state import State
from .steady import SteadyPath


class Domain:
    """What the gradients, the update, the gathers and the checkpoints all work on."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        options: Options,
        topology: Topology,
        device: torch.device,
        is_presharded: bool = False,
    ) -> None:
        self.groups = groups  # the optimizer's own `param_groups`
        self.options = options
        self.models = Models()
        self.topology = topology
        self.device = device
        self.is_presharded = is_presharded  # see Note [Pre-sharded parameters] in engine/presharded.py
        self.mesh_groups: list[ProcessGroup] = []  # if so, those of the parameters' meshes
        self.infos: list[ParamInfo] = []  # by row
        self.row_of: dict[int, int] = {}  # by the parameter's id
        self.transport = open_transport(topology.shard_group, device, topology)
        self.placement: Placement = LocalPlacement()
        if topology.is_distributed:
            items_of = functools.partial(_items, options, topology.shards, self.infos)
            self.placement = BucketedPlacement(topology, self.transport, items_of)
        self.backends = Backends(options.backend, topology.gather_objects)
        shaped = topology.shards == 1 and not is_presharded
        self.state = State(
            self.infos, device, shaped, fixed_addresses=options.capturable, on_host=options.offload_state
        )
        self.steady = SteadyPath()
        self.version = 0  # changes whenever what was bound to the parameters or their addresses has to be bound again
        self._in_graphs: list[object] = []

    @property
    def is_in_a_graph(self) -> bool:
        """Whether a CUDA graph has ever been captured that uses the state, the gradient shards or the buffers."""
        return bool(self._in_graphs) or self.transport.pool.is_in_a_graph

    @property
    def peer_groups(self) -> list[ProcessGroup]:
        """A collective over each in turn reaches the ranks that have the same parameters, in the same order."""
        return self.mesh_groups or self.topology.groups

    def keep_for_graph(self, *parts: object) -> None:
        """A CUDA graph that is being captured uses these at every replay, even once they have been replaced."""
        if is_capturing(self.device):
            self._in_graphs += parts

    def extend(self, infos: Sequence[ParamInfo]) -> None:
        if self._in_graphs:
            warn_caller("a CUDA graph was captured before these parameters were added; capture it again")
        self.infos += infos
        self.row_of.update((id(info.param), info.row) for info in infos)
        if self.is_presharded:
            self.mesh_groups = mesh.all_groups(info.param for info in self.infos if info.is_dtensor)
        self.state.grow()
        self.version += 1

    def place(self, infos: Sequence[ParamInfo]) -> None:
        """Give parameters their place and their state, unless they have them. All ranks pass the same."""
        if placing := [info for info in infos if not info.is_placed]:
            with torch.inference_mode(False), torch.no_grad():
                self.placement.place(placing)
            self.allocate_state(placing)

    def unplace(self, infos: Sequence[ParamInfo]) -> list[ParamInfo]:
        """Drop the state and the buckets of `infos`, and return all parameters that have to be placed again."""
        homeless = self.placement.unplace(infos)
        for info in homeless:
            info.weight, info.lent, info.fragments, info.state = None, None, [], {}
        self.version += 1
        return sorted(homeless, key=lambda info: info.row)

    def allocate_state(self, infos: Sequence[ParamInfo]) -> None:
        """Bring the state of placed parameters in line with the settings of their groups."""
        with torch.inference_mode(False), torch.no_grad():
            for info in infos:
                if info.is_placed:
                    self.state.allocate(info, self.moments_of(info))
        self.version += 1

    def moments_of(self, info: ParamInfo) -> tuple[str, ...]:
        return info.rule.moments_of(self.groups[info.group])


def _items(options: Options, shards: int, infos: Sequence[ParamInfo], placing: Sequence[ParamInfo]) -> list[Item]:
    trained = [*placing, *(info for info in infos if info.is_placed)]
    gradient_bytes = sum(info.numel * info.wire_dtype.itemsize for info in trained)
    nbytes = options.bucket_bytes(placing[0].device, shards, gradient_bytes)
    return [
        Item(
            info.row,
            info.numel,
            key=(info.precision.param, info.precision.rounding, info.wire_dtype),
            capacity=nbytes // info.wire_dtype.itemsize,
            group=info.group,
        )
        for info in placing
    ]
