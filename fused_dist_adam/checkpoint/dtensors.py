"""The state of pre-sharded parameters as DTensors, which is what torch's AdamW saves under FSDP2."""

from __future__ import annotations

import torch
from torch import Tensor

from .._platform import checkpoint_calls, fsdp
from .._platform.copies import Downloads
from ..domain import Domain
from ..state.param_info import ParamInfo
from .sharded import exposed_step, saved_keys
from .ties import TieTable
from .values import read_owned, saved_dtype
from .whole import Entries


def expose(domain: Domain, ties: TieTable) -> Entries:
    """Views of the live state, or copies on the CPU of what has to be decoded."""
    on_device = checkpoint_calls.current().is_loading  # torch's helper broadcasts into them, and wants one device
    downloads = Downloads()
    entries: Entries = {}
    for info in domain.infos:
        if info.is_placed:
            entries[info.row] = {"step": exposed_step(domain, info)}
            for key in saved_keys(domain, info):
                local = info.unflatten(_flat(info, key, ties, None if on_device else downloads))
                local = local.to(info.device) if on_device else local
                entries[info.row][key] = fsdp.spread_like(info.param, local) if info.is_dtensor else local
    downloads.finish()
    return entries


def _flat(info: ParamInfo, key: str, ties: TieTable, downloads: Downloads | None) -> Tensor:
    """Without `downloads`, a copy is made where the state is."""
    if info.formats.holding(key).is_plain:
        return info.state[key]
    device = torch.device("cpu") if downloads is not None else next(iter(info.state.values())).device
    flat = torch.empty(info.numel, dtype=saved_dtype(info, key), device=device)
    read_owned(info, key, flat, ties, downloads)
    return flat
