"""Where a model keeps its buffers, and which of them a forward may read."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Collection, Iterable, Sized

from torch import Tensor, nn

from .._platform import torch_private
from ..comm.broadcast import plain_parts

Slot = tuple[dict[str, Tensor | None], str]  # a table and a name, since a forward may replace a buffer


class Slots:
    def __init__(self, root: nn.Module, left_out: Collection[int]) -> None:
        """`left_out` are the ids of buffers."""
        modules = list(root.modules())
        tables, children = [*map(torch_private.buffer_table, modules)], [*map(torch_private.child_table, modules)]
        self._tables: list[Sized] = [*tables, *children]
        self._children = list(filter(None, children))
        self._structure = self._structure_now()
        weights = [
            (table, name, weight)
            for table in map(torch_private.parameter_table, modules)
            for name, weight in table.items()
            if weight is not None
        ]
        self.weights = {id(weight): weight for _, _, weight in weights}
        self._a_weight = next((each for each in weights if each[2].requires_grad), None)
        self.always_read: list[Slot] = []
        self._norms: list[tuple[nn.Module, list[Slot]]] = []
        for module, table in zip(modules, tables, strict=True):
            slots = [(table, name) for name, buffer in table.items() if id(buffer) not in left_out]
            if may_read_buffers(module):
                self.always_read += slots
            elif slots:
                self._norms.append((module, slots))
        self.statistics = [slot for _, slots in self._norms for slot in slots]  # read only under `eval()`
        self.all = self.always_read + self.statistics

    @property
    def are_outdated(self) -> bool:
        return self._structure != self._structure_now() or self.are_lent

    @property
    def are_lent(self) -> bool:
        """Whether the module holds other tensors for one call, as in `torch.func.functional_call`."""
        if self._a_weight is None:
            return False
        table, name, weight = self._a_weight
        return name in table and table[name] is not weight

    def statistics_read_now(self) -> list[Slot]:
        return [slot for norm, slots in self._norms if not norm.training for slot in slots]

    def _structure_now(self) -> object:
        """No Python code runs for each module that has no children."""
        children = itertools.chain.from_iterable([table.values() for table in self._children])
        return sum(map(len, self._tables)), list(map(id, children))


def may_read_buffers(module: nn.Module) -> bool:
    """In training mode, and not counting those of its children. Torch's own normalization layers do not."""
    if not hasattr(module, "track_running_stats"):
        return True
    return not inspect.getattr_static(type(module), "forward").__module__.startswith("torch.")


def buffers_in(slots: Iterable[Slot]) -> list[Tensor]:
    return [buffer for table, name in slots if name in table and (buffer := table[name]) is not None]


def parts_in(slots: Iterable[Slot]) -> list[Tensor]:
    return [part for buffer in buffers_in(slots) for part in plain_parts(buffer)]


def versions_of(tensors: Iterable[Tensor]) -> dict[int, int]:
    """By id. It changes when one is replaced or written to, except through `.data` or by a collective."""
    with torch_private.as_plain_tensors():
        return {id(each): 0 if each.is_inference() else each._version for each in tensors}
