"""The module names that pickles of earlier releases refer to. Nothing else may use them."""

from __future__ import annotations

import sys
from types import ModuleType

from . import apex
from .comm.groups import GroupArguments
from .engine.build import Recipe
from .optimizer import DistributedFusedAdam
from .weights import overlap

_MOVED: dict[str, dict[str, type]] = {
    "assembly": {"Recipe": Recipe},
    "attachment": {"_Hook": overlap._Hook},
    "groups": {"GroupArguments": GroupArguments},
}


def register() -> None:
    vars(apex)["DistributedFusedAdam"] = DistributedFusedAdam
    for name, classes in _MOVED.items():
        module = ModuleType(f"{__package__}.{name}")
        vars(module).update(classes)
        sys.modules[module.__name__] = module
