"""A set of parameters, with the ranks that hold them, and the memory and the groups that serve them."""

from __future__ import annotations

import copy
import functools
import gc
import secrets
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ._platform import cuda_graphs, torch_private
from ._platform.cuda import Uploads, is_asynchronous, is_capturing
from .comm import mesh
from .comm.hosts import Hosts
from .comm.topology import Topology
from .comm.transport import Transport, open_transport
from .errors import Problem
from .kernels import Backends
from .models import Models
from .options import Options
from .plan.layout import Item
from .state.home import Home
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
        self.ranks = topology.global_ranks()
        self.ranks_were_given = False  # to the constructor, as a group or a mesh
        self.device = device
        self.is_presharded = is_presharded  # see Note [Pre-sharded parameters] in engine/presharded.py
        self.mesh_groups: list[ProcessGroup] = []  # if so, those of the parameters' meshes
        self.infos: list[ParamInfo] = []  # by row
        self.row_of: dict[int, int] = {}  # by the parameter's id
        self.is_of_companions = False  # see Note [Companions] in runtime/whole.py
        self.name = topology.broadcast_object(secrets.token_hex(8))  # the same on all ranks, and new in each job
        self.hosts = Hosts(topology, self.name)
        self.backends = Backends(options.backend, topology.gather_objects)
        self.transport = self.open_transport(topology)
        self.home = Home(topology, self.transport)  # of the parameters that all ranks hold
        self.other_homes: dict[object, Home] = {}  # see Note [Slices] in state/home.py
        self.rows_of_slices: dict[Home, list[int]] = {}
        self.shared_rows: list[int] = []  # all others
        self.placement: Placement = LocalPlacement()
        if topology.is_distributed:
            self.placement = BucketedPlacement(self.transport, functools.partial(_items, options, self.infos))
            self.placement.neighbours = self.infos
        self.state = State(self.infos, device, fixed_addresses=options.capturable, on_host=options.offload_state)
        self.steady = SteadyPath()
        self.version = 0  # changes whenever what was bound to the parameters or their addresses has to be bound again
        self.device_problem: Tensor | None = None  # an fp64 `[1]` with the code of one that only the GPU knows
        self._in_graphs: list[object] = []
        self._graphs: set[weakref.ref[Any]] = set()  # the CUDA graphs that use those
        self._indices = Uploads(torch.int64, device, keep=8)
        self._problem = 0

    def beside(self, companions: Sequence[ParamInfo]) -> Domain:
        """A domain on the same ranks whose gradients are averaged, and which has no state. It does not communicate."""
        other = copy.copy(self)
        other.infos, other.row_of = list(companions), {id(info.param): info.row for info in companions}
        other.options = replace(self.options, average_grad_sync=True)
        other.placement, other.is_of_companions, other._problem = LocalPlacement(), True, 0
        del other.state
        for info in companions:
            info.home = self.home
        other.review_homes()
        return other

    def open_transport(self, topology: Topology) -> Transport:
        """It is collective over `topology`."""
        transport = open_transport(topology.shard_group, self.device, topology)
        transport.prepare_sum = self.backends.prepare_sum
        return transport

    @property
    def homes(self) -> list[Home]:
        return list(dict.fromkeys([self.home, *self.other_homes.values()]))

    def review_homes(self) -> None:
        self.shared_rows, self.rows_of_slices = [info.row for info in self.infos if not info.is_slice], {}
        for info in self.infos:
            if info.is_slice:
                self.rows_of_slices.setdefault(info.home, []).append(info.row)

    def report(self, problem: Problem, row: int) -> None:
        """All ranks will raise it at their next exchange: at the end of backward, or at the start of a step."""
        self._problem = self._problem or problem.code(row)

    def report_if(self, problem: Problem, is_so: Tensor) -> None:
        """As `report`, without waiting for a GPU to work out `is_so`; see `Agreement`. All ranks call it."""
        if not is_asynchronous(self.device):
            self._problem = self._problem or problem.code() * bool(is_so)
        elif is_capturing(self.device):
            message = f"fused_dist_adam: in a replay, {problem.value}. Run the same work eagerly just before a capture"
            torch_private.assert_on_device(~is_so, message)
        elif self.device_problem is None:
            self.device_problem = is_so.to(torch.float64).reshape(1) * problem.code()
        else:
            self.device_problem.masked_fill_(is_so, problem.code())

    def take_problem(self) -> int:
        problem, self._problem = self._problem, 0
        return problem

    def select(self, rows: Sequence[int]) -> slice | Tensor:
        """An index for these rows of a tensor on the device."""
        return slice(rows[0], rows[0] + 1) if len(rows) == 1 else self._indices.of(tuple(rows))

    def items(self, infos: Sequence[ParamInfo]) -> list[Item]:
        """The input from which `plan_buckets` lays these out."""
        return _items(self.options, self.infos, infos)

    @property
    def is_in_a_graph(self) -> bool:
        """Whether a CUDA graph has ever been captured that uses the state, the gradient shards or the buffers."""
        return bool(self._in_graphs) or any(home.transport.pool.is_in_a_graph for home in self.homes)

    @property
    def peer_groups(self) -> list[ProcessGroup]:
        """A collective over each in turn reaches the ranks that have the same parameters, in the same order."""
        return self.mesh_groups or self.topology.groups

    def keep_for_graph(self, *parts: object) -> None:
        """A CUDA graph that is being captured uses these at every replay, even once they have been replaced."""
        if is_capturing(self.device):
            self._in_graphs += parts
            self._graphs.update(cuda_graphs.latest())

    def check_can_grow(self) -> None:
        """More parameters need longer tables, of which a CUDA graph would go on using the old ones."""
        if self._graphs:
            gc.collect()
        if any(map(cuda_graphs.can_replay, self._graphs)):
            raise RuntimeError(
                "a CUDA graph of this optimizer exists, whose replays would leave the new parameters out. Delete it or "
                "call its reset(), add the group, run one step, and capture again"
            )

    def extend(self, infos: Sequence[ParamInfo]) -> None:
        self.infos += infos
        self.row_of.update((id(info.param), info.row) for info in infos)
        if self.is_presharded:
            self.mesh_groups = mesh.all_groups(info.param for info in self.infos if info.is_dtensor)
        self.review_homes()
        self.state.grow()
        self.version += 1

    def place(self, infos: Sequence[ParamInfo]) -> None:
        """Give parameters their place and their state, unless they have them. All ranks pass the same."""
        if placing := [info for info in infos if info.can_train and not info.is_placed]:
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


def _items(options: Options, infos: Sequence[ParamInfo], placing: Sequence[ParamInfo]) -> list[Item]:
    trained = {*placing, *(info for info in infos if info.is_placed)}
    gradient_bytes = sum(info.room * info.wire_dtype.itemsize for info in trained if info.home.is_reduced)
    homes = {info.home for info in placing}
    nbytes = {home: options.bucket_bytes(placing[0].device, home.topology.shards, gradient_bytes) for home in homes}
    return [
        Item(
            info.row,
            info.room,
            # An ordinary `.grad` is read from the parameter's start, so that parameter has a bucket to itself.
            key=(
                info.precision.param,
                info.precision.rounding,
                info.wire_dtype,
                info.home,
                info.home.is_reduced or info,
            ),
            capacity=nbytes[info.home] // info.wire_dtype.itemsize,
            group=info.group,
            unused=info.room - info.numel,
        )
        for info in placing
    ]
