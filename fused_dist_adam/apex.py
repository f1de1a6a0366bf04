"""`DistributedFusedAdam`: the optimizer, with the keywords and methods that scripts written for Apex use."""

from __future__ import annotations

from .optimizer import ShardedAdam


class DistributedFusedAdam(ShardedAdam):
    """Adam whose state is sharded over `distributed_size` data-parallel ranks. See docs/api.md."""
