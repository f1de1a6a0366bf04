"""ZeRO-style sharded Adam for PyTorch."""

from .apex import DistributedFusedAdam
from .groups import new_shard_groups
from .torch_like import Adam, AdamW

__all__ = ["Adam", "AdamW", "DistributedFusedAdam", "new_shard_groups"]
