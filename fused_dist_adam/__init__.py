"""ZeRO-style sharded Adam for PyTorch."""

from .comm.groups import new_shard_groups
from .migrations import pickles as _pickles
from .optim.distributed import DistributedFusedAdam
from .optim.torch_like import Adam, AdamW, AdamW8bit

__version__ = "0.1.0"
__all__ = ["Adam", "AdamW", "AdamW8bit", "DistributedFusedAdam", "new_shard_groups"]

_pickles.register()
