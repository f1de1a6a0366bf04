"""`DistributedFusedAdam`: the optimizer, with the keywords and methods that scripts written for Apex use."""

from __future__ import annotations

from .checkpoint import CheckpointedAdam


class DistributedFusedAdam(CheckpointedAdam):
    """Adam whose state is sharded over `distributed_size` data-parallel ranks. See docs/api.md."""
