"""The all-gathers that follow an update, and the waits for them."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from .._platform import torch_private
from .._platform.cuda import SharedWaits
from ..comm.agreement import Problem
from ..comm.transport import Wait
from ..kernels import Column
from ..storage.buckets import Block
from ..storage.sharding import Sharding


class ParamSync:
    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding
        self._pending: dict[Block, list[Wait]] = {}
        self._versions: dict[Block, list[int]] = {}
        self._problem = 0
        self._waits = SharedWaits(sharding.device)

    def is_stale(self, row: int) -> bool:
        return self._sharding.block_of.get(row) in self._pending

    def start(self, block: Block, bucket: int, coefficients: Tensor) -> None:
        """`coefficients` are those of the update before it."""
        self._waits.reset()
        if block.precision.rounding == block.precision.param:
            wait = self._sharding.transport.gather(block.bucket(bucket))
        else:
            wait = self._start_narrow(block, bucket, coefficients[:, Column.ACTIVE] != 0)
        self._pending.setdefault(block, []).append(wait)

    def note_versions(self) -> None:
        """A weight that is edited before its gather has ended would keep the edit only in this rank's part."""
        self._versions = {block: [info.param._version for info in block.infos] for block in self._pending}

    def take_problem(self) -> int:
        problem, self._problem = self._problem, 0
        return problem

    def wait_for(self, rows: Iterable[int]) -> None:
        self._waits.follow()
        for row in rows:
            if (block := self._sharding.block_of.get(row)) in self._pending:
                self._wait(block)
                self._waits.record()

    def finish(self) -> None:
        self._waits.follow()
        for block in list(self._pending):
            self._wait(block)

    def _wait(self, block: Block) -> None:
        for info, version in zip(block.infos, self._versions.pop(block, ()), strict=False):
            if info.param._version != version:
                self._problem = Problem.STALE_WEIGHTS.code(info.row)
        with torch_private.profiled(f"gather {block.name}"), torch.no_grad():
            for wait in self._pending.pop(block, ()):
                wait()

    def _start_narrow(self, block: Block, bucket: int, active: Tensor) -> Wait:
        """Updated weights are already rounded to the wire's type. The others must keep their bits."""
        transport, topology = self._sharding.transport, self._sharding.topology
        weights = block.bucket(bucket)
        wire = transport.pool.take(weights.numel(), block.precision.rounding)
        wire.view(topology.shards, -1)[topology.shard_rank].copy_(
            weights.view(topology.shards, -1)[topology.shard_rank]
        )
        gathered = transport.gather(wire)

        def wait() -> None:
            gathered()
            for info, (offset, numel, _) in zip(
                block.infos, block.pieces(bucket, [None] * len(block.infos)), strict=True
            ):
                part = weights[offset : offset + numel]
                part.copy_(torch.where(active[info.row], wire[offset : offset + numel], part))
            transport.pool.give_back(wire)

        return wait
