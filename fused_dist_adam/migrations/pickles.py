"""The module names that pickles of earlier releases refer to. Nothing else may use them."""

from __future__ import annotations

import sys
from types import ModuleType

from ..comm.groups import GroupArguments
from ..engine.build import Recipe
from ..optim.distributed import DistributedFusedAdam
from ..optim.torch_like import Adam, AdamW, AdamW8bit
from ..runtime import overlap

_MOVED: dict[str, dict[str, type]] = {
    "apex": {"DistributedFusedAdam": DistributedFusedAdam},
    "assembly": {"Recipe": Recipe},
    "attachment": {"_Hook": overlap._Hook},
    "groups": {"GroupArguments": GroupArguments},
    "optimizer": {"DistributedFusedAdam": DistributedFusedAdam},
    "torch_like": {"Adam": Adam, "AdamW": AdamW, "AdamW8bit": AdamW8bit},
}


def register() -> None:
    for name, classes in _MOVED.items():
        module = ModuleType(f"fused_dist_adam.{name}")
        vars(module).update(classes)
        sys.modules[module.__name__] = module
