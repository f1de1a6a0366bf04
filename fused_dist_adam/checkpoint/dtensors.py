"""The state of pre-sharded parameters as DTensors, which is what torch's AdamW saves under FSDP2."""

from __future__ import annotations

import torch
from torch import Tensor

from .._platform import checkpoint_calls, fsdp
from .._platform.downloads import Downloads
from ..domain import Domain
from ..state.formats import MOMENTS
from ..state.param_info import ParamInfo
from .sharded import saved_keys
from .ties import TieTable
from .values import read, saved_dtype
from .whole import Entries


def expose(domain: Domain, ties: TieTable) -> Entries:
    """Views of the live state, or copies on the CPU of what has to be decoded."""
    on_device = checkpoint_calls.current().is_loading  # torch's helper broadcasts into them, and wants one device
    downloads = Downloads()
    entries: Entries = {}
    for info in domain.infos:
        if info.is_placed:
            step = domain.state.steps[info.row]
            entries[info.row] = {"step": step if _has_live_moments(info) else step.clone()}
            for key in saved_keys(domain, info):
                local = info.unflatten(_flat(info, key, ties, None if on_device else downloads))
                local = local.to(info.device) if on_device else local
                entries[info.row][key] = fsdp.spread_like(info.param, local) if info.is_dtensor else local
    downloads.finish()
    return entries


class LostLoad:
    """Notices that `dcp.load` has written to entries that are only copies, by their step counts."""

    def __init__(self, domain: Domain, entries: Entries) -> None:
        self._steps = [entry["step"] for row, entry in entries.items() if not _has_live_moments(domain.infos[row])]
        self._versions = fsdp.versions(self._steps)

    def has_happened(self) -> bool:
        return fsdp.versions(self._steps) != self._versions


def _has_live_moments(info: ParamInfo) -> bool:
    return info.formats.holding(MOMENTS[0]).is_plain


def _flat(info: ParamInfo, key: str, ties: TieTable, downloads: Downloads | None) -> Tensor:
    """Without `downloads`, a copy is made where the state is."""
    if info.formats.holding(key).is_plain:
        return info.state[key]
    device = torch.device("cpu") if downloads is not None else next(iter(info.state.values())).device
    flat = torch.empty(info.numel, dtype=saved_dtype(info, key), device=device)
    for fragment, stored in zip(info.fragments, info.fragment_states(), strict=True):
        read(info, key, fragment, stored, flat[fragment.start : fragment.stop], ties, downloads)
    return flat
