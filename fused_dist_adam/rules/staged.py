"""The update of state that lives on the host. See Note [Staged state] in storage/staging.py."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..domain import Domain
from ..kernels import Update
from ..plan.layout import Fragment
from ..state.formats import Stored
from ..state.param_info import ParamInfo
from ..state.staging import Staging
from .windows import Window, cut, window_bytes

Work = Sequence[tuple[ParamInfo, Fragment, Stored]]  # fragments to update, each with its state


class Launch(NamedTuple):
    update: Update
    rows: list[int] | None  # whose gradients it takes; None stands for all, in order
    device: torch.device


def bind_staged(domain: Domain, batches: Sequence[Work], bind: Callable[[Work], list[Launch]]) -> list[list[Launch]]:
    """The launches of each batch, with their copies. `bind` makes the launches for state that is on the device."""
    windows = [cut(batch, window_bytes(domain.options)) for batch in batches]
    in_order = [window for of_batch in windows for window in of_batch]
    bound: dict[int, Launch] = {}
    with torch.inference_mode(False):
        for device in dict.fromkeys(window.device for window in in_order):
            staging, here = domain.state.memory.staging(device), [each for each in in_order if each.device == device]
            buffers = staging.reserve([window.nbytes for window in here])
            for number, (window, buffer) in enumerate(zip(here, buffers, strict=True)):
                bound[id(window)] = Launch(_StagedUpdate(staging, number, window, buffer, bind), None, device)
    return [[bound[id(window)] for window in of_batch] for of_batch in windows]


class _StagedUpdate:
    """The `Update` of one window. It takes the gradients of all rows."""

    def __init__(
        self, staging: Staging, number: int, window: Window, buffer: Tensor, bind: Callable[[Work], list[Launch]]
    ) -> None:
        self._staging = staging
        self._number = number
        self._rows = [cutting.info.row for cutting in window.cuttings]
        self._stored: list[Tensor] = []
        self._staged: list[Tensor] = []
        work = []
        for (info, fragment, stored), places in zip(window.cuttings, window.lay_out(buffer), strict=True):
            work.append((info, fragment, places))
            for key, planes in stored.items():
                self._stored += planes
                self._staged += places[key].view(len(planes), -1).unbind()
        self._launches = bind(work)

    def __call__(self, grads: Sequence[Tensor | None], coefficients: Tensor) -> None:
        if all(grads[row] is None for row in self._rows):  # nothing would change, so nothing need travel
            return
        self._staging.bring(self._number, self._staged, self._stored)
        for update, rows, _ in self._launches:
            update(grads if rows is None else [grads[row] for row in rows], coefficients)
        self._staging.send_back(self._number, self._staged, self._stored)
