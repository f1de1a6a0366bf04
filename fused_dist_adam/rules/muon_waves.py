"""The order of work in Muon's update, bound to its buffers. plan/waves.py says what holders, owners and waves are.

Note [Muon's waves]
-------------------
Momentum, master weights and gradients stay in their flat shards. A wave of matrices goes through these stages:

1. Each holder updates its momentum, writes the direction in bf16, and sends the parts to their owners.
2. Each owner puts its matrices together, orthogonalizes them, and sends the parts back.
3. With replicas, each holder has got only what its own shard group has computed, so it gathers the rest from them.
4. Each holder moves its weights along the result.

At each tick, every wave that is under way does its next stage, the newest first. So while one wave is computed, the
next is on its way there and the last on its way back. A matrix is computed once, and all ranks get copies of that
result, which keeps them bitwise equal. The exchanges follow from the layout alone: a matrix without a gradient, or in a
step that the device skips, travels all the same, and the kernel of the last stage leaves its weights alone.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._platform import fsdp, torch_private
from ..comm import collectives
from ..comm.topology import Topology
from ..domain import Domain
from ..kernels import Formula, Master, Precision
from ..kernels.newton_schulz import Iteration, NewtonSchulz, orthogonalizer
from ..options import Options
from ..plan.waves import InBucket, InChunks, Matrix, Owner, Part, Wave, plan_waves
from ..state.param_info import ParamInfo
from ..state.placement import Batch
from .base import Piece, Rule, Schedule, Task
from .matrices import Block, cutting_axis

_BF16 = torch.bfloat16
_ALIGNMENT = 8  # elements; the kernels' wide accesses need 16 bytes
IN_FLIGHT = 3  # waves: one arriving, one being computed, and one leaving


class _Job(NamedTuple):
    """One matrix."""

    info: ParamInfo
    iteration: Iteration
    matrix: Matrix
    batch: int  # the first whose gather needs its new weights


def schedule(
    domain: Domain,
    params: Sequence[tuple[ParamInfo, Sequence[tuple[Block, Iteration]]]],
    batches: Sequence[Batch],
    pieces: Sequence[Sequence[Piece]],
) -> Schedule:
    """As `Rule.schedule`. It does not communicate, since one rank alone may have to bind its launches again."""
    gathered = ((at, whole) for at, batch in enumerate(batches) for each in batch.gathers for whole in each.wholes)
    batch_of = {id(whole): at for at, whole in gathered}
    without_gather = next((at for at, batch in enumerate(batches) if not batch.gathers), 0)
    of_fsdp = fsdp.sharded_ids() if any(info.is_dtensor for info, _ in params) else set()
    alike: dict[Topology, list[_Job]] = {}
    for info, blocks in params:
        if blocks:
            ranks, holding = _holding(domain, info, id(info.param) in of_fsdp)
            bucket = domain.placement.bucket_of.get(info.row)
            batch = without_gather if bucket is None else batch_of[id(bucket.messages[0].weights)]
            for block, each in blocks:
                matrix = Matrix(each.rows, each.columns, len(each.rounds), holding.parts(block.start, block.stop))
                alike.setdefault(ranks, []).append(_Job(info, each, matrix, batch))
    own: dict[int, list[Piece]] = {}
    for piece in sorted((piece for each in pieces for piece in each), key=lambda piece: piece.fragment.start):
        own.setdefault(piece.info.row, []).append(piece)
    tasks: list[list[Task]] = [[] for _ in batches]
    nbytes = 0
    for ranks, jobs in alike.items():
        assert ranks.device is not None
        jobs.sort(key=lambda job: job.batch)
        capacity = wave_capacity(domain.options, ranks.device, ranks.shards, sum(job.matrix.numel for job in jobs))
        planned = plan_waves([job.matrix for job in jobs], ranks.shards, ranks.replicas, capacity)
        waves = [_Wave(ranks, jobs, wave) for wave in planned]
        nbytes += _allocate(waves, ranks)
        _interleave(waves, own, tasks)
    return Schedule(tasks, nbytes)


def wave_capacity(options: Options, device: torch.device, shards: int, numel: float) -> int:
    """Half the elements of an fp32 bucket, which keeps the links busy, and is still a small share of `numel`."""
    return options.bucket_bytes(device, shards, 4 * numel) // 8


def formulas_for(precision: Precision) -> tuple[Precision, Precision]:
    """Those of the two kernels, for a parameter of this precision."""
    momentum = Precision(_BF16, precision.grad, precision.state, Master.NONE, _BF16, formula=Formula.MOMENTUM)
    return momentum, replace(precision, grad=_BF16, state=torch.float32, formula=Formula.DESCENT)


def _holding(domain: Domain, info: ParamInfo, is_fsdps: bool) -> tuple[Topology, InBucket | InChunks]:
    """The ranks that share the work on a parameter's matrices, and how they hold it."""
    if (bucket := domain.placement.bucket_of.get(info.row)) is not None:
        return replace(bucket.home.topology, whole_group=None, device=info.device), InBucket(bucket.layout, info.row)
    if not is_fsdps or (axis := cutting_axis(info, domain.groups[info.group])) is None:
        return Topology(device=info.device), InChunks(1, info.numel, 1)
    param: Any = info.param
    mesh, dim = param.device_mesh, param.placements[axis].dim
    copies = (other for other in range(axis) if param.placements[other].is_replicate() and mesh.size(other) > 1)
    ranks = Topology(mesh.get_group(axis), next(map(mesh.get_group, copies), None), None, info.device)
    return ranks, InChunks(param.shape[dim], math.prod(info.shape[dim + 1 :]), ranks.shards)


def _allocate(waves: Sequence[_Wave], ranks: Topology) -> int:
    """Give the waves their buffers, which they use in rotation. Returns the bytes of all."""

    def rotation(sizes: Sequence[int], count: int) -> list[Tensor]:
        sizes = [max(sizes[first::count]) for first in range(min(count, len(sizes)))]
        return [torch.zeros(size, dtype=_BF16, device=ranks.device) for size in sizes]

    with torch.inference_mode(False):
        held = rotation([wave.held_numel for wave in waves], waves[0].stages)
        owned = rotation([sum(wave.from_holders) for wave in waves], IN_FLIGHT) if ranks.shard_group else []
        work = torch.zeros(max(wave.work_bytes for wave in waves), dtype=torch.uint8, device=ranks.device)
        for number, wave in enumerate(waves):
            wave.bind(held[number % len(held)], owned[number % len(owned)] if owned else None, work)
    return sum(buffer.nbytes for buffer in (*held, *owned, work))


def _interleave(waves: Sequence[_Wave], pieces: Mapping[int, Sequence[Piece]], tasks: Sequence[list[Task]]) -> None:
    """Add each stage of each wave to the tasks of the last batch that it can wait for."""
    stages = [wave.tasks(pieces) for wave in waves]
    for tick in range(len(waves) + waves[0].stages - 1):
        under_way = range(min(tick, len(waves) - 1), max(-1, tick - waves[0].stages), -1)
        # The waves are in the order of their first batches, and the oldest is the next to end.
        for number in under_way:
            tasks[waves[under_way[-1]].first_batch] += stages[number][tick - number]


class _Wave:
    """This rank's share in one wave, as a holder and as an owner.

    The *held* buffer has a slot for each replica, with this rank's parts of the matrices that are computed there, by
    owner. The *owned* buffer has the parts of this rank's own matrices, by holder.
    """

    def __init__(self, ranks: Topology, jobs: Sequence[_Job], wave: Wave) -> None:
        assert ranks.device is not None
        self._ranks = ranks
        self._kernel = orthogonalizer(ranks.device)
        self._pending: collectives.Pending | None = None
        self.first_batch = min(jobs[index].batch for indices in wave.values() for index in indices)
        self._label = f"Muon's wave of {jobs[min(map(min, wave.values()))].info.label}"
        self.stages = (IN_FLIGHT if ranks.is_distributed else 1) + (ranks.replica_group is not None)

        self._held: list[tuple[_Job, Part, int, int]] = []  # each with its replica, and its offset in that one's slot
        ends, self._to_owners = [0] * ranks.replicas, [0] * ranks.shards
        for owner in sorted(wave):
            for job in (jobs[index] for index in wave[owner]):
                for part in (part for part in job.matrix.parts if part.holder == ranks.shard_rank):
                    self._held.append((job, part, owner.replica, ends[owner.replica]))
                    ends[owner.replica] += _aligned(part.numel)
                    self._to_owners[owner.shard] += _aligned(part.numel) * (owner.replica == ranks.replica_rank)
        self._slot = max(_ALIGNMENT, *ends)
        self.held_numel = ranks.replicas * self._slot

        self._owned = [jobs[index] for index in wave.get(Owner(ranks.shard_rank, ranks.replica_rank), ())]
        self.from_holders = [0] * ranks.shards
        alike: dict[Iteration, list[int]] = {}
        for position, job in enumerate(self._owned):
            alike.setdefault(job.iteration, []).append(position)
            for part in job.matrix.parts:
                self.from_holders[part.holder] += _aligned(part.numel)
        most = self._kernel.largest_batch
        self._batches = [
            (each, same[at : at + most]) for each, same in alike.items() for at in range(0, len(same), most)
        ]
        self.work_bytes = max((self._kernel.nbytes(each, len(same)) for each, same in self._batches), default=0)

    def bind(self, held: Tensor, owned: Tensor | None, work: Tensor) -> None:
        """Without a shard group there is no `owned`, since the holder is the owner."""
        self._slots = held[: self.held_numel].view(self._ranks.replicas, self._slot)
        self._own_slot = self._slots[self._ranks.replica_rank]
        self._outgoing = self._own_slot[: sum(self._to_owners)]
        self._incoming = self._outgoing if owned is None else owned[: sum(self.from_holders)]
        rests = list(self._incoming.split(self.from_holders))
        arrived: list[list[Tensor]] = []  # for each matrix, the place of each part
        for job in self._owned:
            arrived.append([])
            for part in job.matrix.parts:
                arrived[-1].append(rests[part.holder][: part.numel].view(part.runs, -1))
                rests[part.holder] = rests[part.holder][_aligned(part.numel) :]
        self._work: list[tuple[NewtonSchulz, list[int], list[Tensor], list[Tensor]]] = []
        for iteration, positions in self._batches:
            kernel, jobs = self._kernel(iteration, len(positions), work), [self._owned[at] for at in positions]
            places = [_place(kernel.matrices[at], part) for at, job in enumerate(jobs) for part in job.matrix.parts]
            parts = [view for at in positions for view in arrived[at]]
            self._work.append((kernel, [job.info.row for job in jobs], places, parts))

    def tasks(self, pieces: Mapping[int, Sequence[Piece]]) -> list[list[Task]]:
        """Those of each stage. `pieces` has this rank's, by row and in order."""
        advancing, descending = [], []
        for job, part, replica, offset in self._held:
            own = pieces[job.info.row]
            piece = own[bisect.bisect_right(own, part.start, key=lambda piece: piece.fragment.start) - 1]
            start = part.start - piece.fragment.start
            # Each kernel gets only its own state, so that offloaded state travels once.
            master = {key: tensor[start : start + part.numel] for key, tensor in piece.stored.items()}
            moments = {key: master.pop(key) for key in job.info.rule.moments}
            piece = piece.cut(start, start + part.numel, {})
            piece = piece._replace(direction=self._slots[replica, offset : offset + part.numel])
            momentum, descent = formulas_for(piece.precision)
            advancing.append(piece._replace(stored=moments, precision=momentum))
            descending.append(piece._replace(stored=master, precision=descent))
        if not self._ranks.is_distributed:
            return [[advancing, self._orthogonalize, descending]]
        sharing: list[list[Task]] = [[self._share]] if self._ranks.replica_group is not None else []
        return [[advancing, self._send], [self._orthogonalize], *sharing, [self._wait, descending]]

    def _send(self, *_: object) -> None:
        self._exchange(self._incoming, self._outgoing, self.from_holders, self._to_owners)

    def _orthogonalize(self, grads: Sequence[Tensor | None], coefficients: Mapping[Rule, Tensor]) -> None:
        self._wait()
        with torch_private.profiled("orthogonalize"):
            for kernel, rows, places, parts in self._work:
                if any(grads[row] is not None for row in rows):
                    torch._foreach_copy_(places, parts)
                    kernel()
                    torch._foreach_copy_(parts, places)
        self._exchange(self._outgoing, self._incoming, self._to_owners, self.from_holders)

    def _share(self, *_: object) -> None:
        assert self._ranks.replica_group is not None
        self._wait()
        self._pending = collectives.all_gather(
            self._slots.view(-1), self._own_slot, self._ranks.replica_group, self._label
        )

    def _exchange(self, into: Tensor, out_of: Tensor, receives: list[int], sends: list[int]) -> None:
        if (group := self._ranks.shard_group) is not None:
            self._pending = collectives.all_to_all(into, out_of, group, self._label, receives, sends)

    def _wait(self, *_: object) -> None:
        if self._pending is not None:
            self._pending.wait()
            self._pending = None


def _place(matrix: Tensor, part: Part) -> Tensor:
    """A view of a matrix, with a row for each run of the part."""
    run = part.numel // part.runs
    pitch = part.pitch if part.runs > 1 else run
    return matrix.as_strided((part.runs, run), (pitch, 1), int(matrix.storage_offset()) + part.offset)


def _aligned(numel: int) -> int:
    return -(-numel // _ALIGNMENT) * _ALIGNMENT
