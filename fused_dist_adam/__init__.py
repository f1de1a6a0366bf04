"""ZeRO-style sharded Adam for PyTorch."""

from .comm.groups import new_shard_groups
from .migrations import pickles as _pickles
from .optim.distributed import DistributedFusedAdam
from .optim.muon import Muon, MuonAdamW
from .optim.torch_like import Adam, AdamW, AdamW8bit
from .runtime.overlap import AttachHook

__version__ = "0.1.0"
__all__ = ["Adam", "AdamW", "AdamW8bit", "DistributedFusedAdam", "Muon", "MuonAdamW", "new_shard_groups"]

# Pickles name these classes by this module, so they keep opening when files move.
_PICKLED = (Adam, AdamW, AdamW8bit, DistributedFusedAdam, Muon, MuonAdamW, AttachHook)
for _class in _PICKLED:
    _class.__module__ = __name__
_pickles.register({each.__name__: each for each in _PICKLED} | {"_Hook": AttachHook})
