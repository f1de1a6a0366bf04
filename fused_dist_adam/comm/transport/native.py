"""The backend's own reduce-scatter and all-gather. This is the path that NCCL takes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..._platform import torch_private
from .base import Piece, Transport, Wait, pack


class NativeTransport(Transport):
    name = "native"

    def __init__(self, group: ProcessGroup, device: torch.device) -> None:
        super().__init__(device)
        self._group = group

    def reduce(self, pieces: Sequence[Piece], wire: torch.dtype, shard: Tensor) -> Wait:
        bucket = self.pool.take(shard.numel() * self._group.size(), wire)
        pack(pieces, 0, bucket)
        output = shard if shard.dtype == wire else self.pool.take(shard.numel(), wire)
        work = torch_private.reduce_scatter(output, bucket, self._group)

        def wait() -> None:
            work.wait()
            self.pool.give_back(bucket)
            if output is not shard:
                shard.copy_(output)
                self.pool.give_back(output)

        return wait

    def gather(self, bucket: Tensor) -> Wait:
        mine = bucket.view(self._group.size(), -1)[self._group.rank()]  # NCCL gathers in place from this position
        work = torch_private.all_gather(bucket, mine, self._group)

        def wait() -> None:
            work.wait()

        return wait
