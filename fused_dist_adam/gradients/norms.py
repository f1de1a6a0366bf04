"""Each gradient's sum of squares and largest magnitude, which are all that clipping and loss scaling need.

*Statistics* are an fp64 `[2, rows]` tensor of these two.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._platform import fsdp
from .._platform.cuda import Uploads
from ..comm import collectives, mesh
from ..domain import Domain
from ..kernels import Backend, Norm, Span
from ..state.param_info import ParamInfo

_LABEL = "the norm of the gradients"


class Norms:
    def __init__(self, domain: Domain, numel_of: Callable[[ParamInfo], int]) -> None:
        self._domain = domain
        self._numel_of = numel_of
        self._bound_to: object = None
        self._launches: list[tuple[list[int], Norm]] = []
        self._elsewhere: list[int] = []  # the rows that have another home than the optimizer's
        self._masks = Uploads(torch.bool, domain.device)
        self._split: dict[dist.ProcessGroup, list[int]] = {}  # the rows of DTensors, by the groups that divide them
        self._averaged: dict[dist.ProcessGroup, int] = {}  # how many rows at the end of those are copies instead

    def measure(self, tensors: Sequence[Tensor | None], dtypes: Sequence[torch.dtype]) -> Tensor:
        """Run the norm kernel on one dense tensor for each row, of `numel_of` elements."""
        domain = self._domain
        if self._bound_to != (domain.version, dtypes):
            self._bind(dtypes)
        domain.keep_for_graph(self._launches)
        results = [norm([tensors[row] for row in rows]).to(domain.device) for rows, norm in self._launches]
        return sum(results[1:], results[0])

    def join(self, statistics: Tensor, are_shards: bool) -> None:
        """After `measure`, extend the statistics from this rank's part of each parameter to the whole."""
        domain, slices = self._domain, None
        if elsewhere := self._elsewhere:  # one replica of each slice counts
            homes = (domain.infos[row].home.topology for row in elsewhere)
            counts = self._masks.of(tuple((home.replica_rank if are_shards else home.rank) == 0 for home in homes))
            slices = torch.where(counts, statistics[:, domain.select(elsewhere)], 0).contiguous()
            combine(slices, domain.topology.groups)
        if are_shards and domain.topology.shard_group is not None:
            combine(statistics, [domain.topology.shard_group])
        if slices is not None:
            statistics[:, domain.select(elsewhere)] = slices
        self._join_tensor_parallel(statistics)

    def _join_tensor_parallel(self, statistics: Tensor) -> None:
        """The ranks that divide a DTensor are not among the optimizer's.

        Beside FSDP2, nothing makes the ranks' gradients of any other parameter equal. Their squares are averaged, so
        that all ranks clip by one factor, and copies that are equal count once.
        """
        for group, rows in self._split.items():
            indices = self._domain.select(rows)
            squares, largest = statistics[0, indices].clone(), without_nan(statistics[1, indices])
            if averaged := self._averaged.get(group):
                squares[-averaged:] /= group.size()
            collectives.all_reduce(squares, dist.ReduceOp.SUM, group, _LABEL).wait()
            collectives.all_reduce(largest, dist.ReduceOp.MAX, group, _LABEL).wait()
            statistics[:, indices] = with_nan(squares, largest)

    def _bind(self, dtypes: Sequence[torch.dtype]) -> None:
        domain = self._domain
        domain.steady.left_for("the norm's tables")
        spans: dict[tuple[torch.device, Backend], list[Span]] = {}
        self._split, self._elsewhere = {}, [info.row for info in domain.infos if info.home is not domain.home]
        for info in domain.infos:
            where = info.device, domain.backends.get(info.device, info.precision)
            spans.setdefault(where, []).append(Span(info.row, dtypes[info.row], 0, self._numel_of(info)))
            for group in mesh.split_groups(info.param) if info.is_dtensor else ():
                if not (info.is_slice and set(dist.get_process_group_ranks(group)) <= set(domain.ranks)):
                    self._split.setdefault(group, []).append(info.row)
        self._average_copies()
        self._launches = [
            ([span.row for span in members], backend.prepare_norm(members, len(domain.infos), device))
            for (device, backend), members in spans.items()
        ]
        self._bound_to = domain.version, dtypes

    def _average_copies(self) -> None:
        infos, self._averaged = self._domain.infos, {}
        if not self._domain.mesh_groups:
            return
        params: list[Any] = [info.param for info in infos if info.is_dtensor]
        widest = max(params, key=lambda param: param.device_mesh.size())
        sharded = fsdp.sharded_ids()
        others = [info for info in infos if id(info.param) not in sharded]
        for group in mesh.all_groups([widest]):
            if rows := [info.row for info in others if not (info.is_dtensor and mesh.spans(info.param, group))]:
                self._split.setdefault(group, []).extend(rows)
                self._averaged[group] = len(rows)


def combine(statistics: Tensor, groups: Sequence[dist.ProcessGroup]) -> None:
    """Make them those of all ranks' parts together. All add the same numbers in the same order, to the same bits."""
    for group in groups:
        parts = statistics.new_empty(group.size(), *statistics.shape)
        collectives.all_gather(parts.view(-1), statistics.view(-1), group, _LABEL).wait()
        torch.sum(parts[:, 0], 0, out=statistics[0])
        torch.amax(parts[:, 1], 0, out=statistics[1])


def total_norm(statistics: Tensor, norm_type: float, across: dist.ProcessGroup | None) -> Tensor:
    """The 2-norm or inf-norm over all rows, and over the ranks of `across`."""
    squares, largest = torch.nn.functional.pad(statistics, (0, 1))
    total, peak = squares.sum(), without_nan(largest).amax()
    if across is not None:
        collectives.all_reduce(total, dist.ReduceOp.SUM, across, _LABEL).wait()
        collectives.all_reduce(peak, dist.ReduceOp.MAX, across, _LABEL).wait()
    return total.sqrt() if norm_type == 2 else torch.where(total.isnan(), total, peak)


def without_nan(largest: Tensor) -> Tensor:
    """A MAX reduction may drop a NaN. The sum of squares carries it instead, and `with_nan` puts it back."""
    return largest.nan_to_num(nan=torch.inf, posinf=torch.inf)


def with_nan(squares: Tensor, largest: Tensor) -> Tensor:
    return torch.stack([squares, torch.where(squares.isnan(), squares, largest)])


def scaled(statistics: Tensor, factor: Tensor) -> Tensor:
    """The statistics of the gradients times `factor`."""
    return statistics * torch.stack([factor * factor, factor.abs()])
