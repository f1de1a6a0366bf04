"""Between a rank's stored state, and the values in a checkpoint: decoded moments and whole fp32 master weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from .._platform.copies import Downloads
from ..plan.layout import Fragment
from ..state.formats import MASTER, REMAINDER, StateSchema, Stored
from ..state.param_info import ParamInfo
from .ties import TieTable, find_ties


def saved_dtype(info: ParamInfo, key: str) -> torch.dtype:
    return info.formats.holding(key).value_dtype


def check_sign(rule: StateSchema, key: str, label: str, parts: Iterable[Tensor]) -> None:
    """Refuse a negative second moment. `parts` are those of the value under `key` that this rank is about to store."""
    if key in rule.squares and any((part < 0).any() for part in parts):
        raise ValueError(
            f"{label} has negative elements, but it is a mean of squares: its root would make the weights NaN. Was it "
            f"damaged, or swapped with {rule.moments[0]!r}? To go on with it, take clamp(min=0)"
        )


def read(
    info: ParamInfo,
    key: str,
    fragment: Fragment,
    stored: Stored,
    out: Tensor,
    ties: TieTable,
    downloads: Downloads | None = None,
) -> None:
    """Write one value of a fragment, whose state is `stored`, to the flat tensor `out`.

    An `out` on the host comes with `downloads`, and is complete when they have finished.
    """
    copy = Tensor.copy_ if downloads is None else downloads.copy
    device = next(iter(stored.values())).device  # offloaded state is decoded on the host
    info.formats.holding(key).read(key, stored, lambda: info.current_weights(fragment).to(device), out, copy)
    if key == MASTER and (found := ties.get((info.row, fragment))):
        if downloads is not None:
            downloads.finish()
        found.restore(out)


def read_owned(info: ParamInfo, key: str, flat: Tensor, ties: TieTable, downloads: Downloads | None = None) -> None:
    """As `read`, for all of this rank's fragments. `flat` has an element for each of the parameter's."""
    for fragment, stored in zip(info.fragments, info.fragment_states(), strict=True):
        read(info, key, fragment, stored, flat[fragment.start : fragment.stop], ties, downloads)


def write(info: ParamInfo, values: Mapping[str, Callable[[Fragment], Tensor]]) -> TieTable:
    """Store values, each given as a function that returns a fragment's flat part of it."""
    ties: TieTable = {}
    for fragment, stored in zip(info.fragments, info.fragment_states(), strict=True):
        parts = {key: part_of(fragment) for key, part_of in values.items()}
        for format in info.formats:
            if held := {key: part for key, part in parts.items() if info.formats.holding(key) is format}:
                format.write(held, stored)
        if MASTER in parts and REMAINDER in stored:
            ties |= find_ties(info, fragment, parts[MASTER], stored[REMAINDER])
    return ties
