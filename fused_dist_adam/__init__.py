"""ZeRO-style sharded Adam for PyTorch."""

from . import _legacy
from .comm.groups import new_shard_groups
from .optimizer import DistributedFusedAdam
from .torch_like import Adam, AdamW, AdamW8bit

__version__ = "0.1.0"
__all__ = ["Adam", "AdamW", "AdamW8bit", "DistributedFusedAdam", "new_shard_groups"]

_legacy.register()
