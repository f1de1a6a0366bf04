"""Notices when a script saves the current weights with a one-file state dict of an earlier step.

Torch's dict is the live state, so a script may take it once and save it again and again. Ours is a copy. An old one
still makes a good checkpoint with the weights of its own step, so each is stamped with a checksum of the largest
weight. All that `torch.save` and `dcp.save` write between two steps counts as one checkpoint.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .._platform import checkpoint_calls, torch_private
from ..runtime.readings import sum_of
from .traces import tensors_in
from .whole import Blank

_all: weakref.WeakSet[Stamps] = weakref.WeakSet()


class _Stamp(NamedTuple):
    age: int  # of the optimizer, in steps
    weight_sum: int


class Stamps:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._age = weakref.ref(optimizer), 0
        self._stamps = WeakIdKeyDictionary()  # of the tensors that have been handed out
        self.after_step()
        _all.add(self)

    def after_step(self) -> None:
        self._age, self._thread = self._age + 1, threading.get_ident()
        self._saved_stamps: set[_Stamp] = set()
        self._saved_sums: set[int] = set()  # of the tensors that may be the largest weight

    def stamp(self, values: Iterable[Tensor]) -> None:
        tensors = list(values)
        if not any(isinstance(each, Blank) for each in tensors) and (weight := self._largest_weight()) is not None:
            stamp = _Stamp(self._age, sum_of(weight))
            for tensor in tensors:
                self._stamps[tensor] = stamp

    def note_load(self, loaded: object) -> None:
        """That dict is the state again."""
        for tensor in tensors_in(loaded) if self._stamps else ():
            if (stamp := self._stamps.get(tensor)) is not None:
                self._stamps[tensor] = stamp._replace(age=self._age)

    def check(self, saved: object) -> None:
        """It raises only once the weights are written, since they may be all that is left of a run.

        What another thread saves while steps go on is no whole step under torch's optimizers either.
        """
        if self._thread != threading.get_ident() or all(each.age == self._age for each in self._stamps.values()):
            return
        if (weight := self._largest_weight()) is None:
            return
        for tensor in tensors_in(saved):
            if tensor in self._stamps:
                self._saved_stamps.add(self._stamps[tensor])
            elif _is_like(tensor, weight):
                self._saved_sums.add(sum_of(tensor))
        stamps, sums = self._saved_stamps, self._saved_sums
        is_whole = any(stamp.age == self._age or stamp.weight_sum in sums for stamp in stamps)
        if stamps and sums and not is_whole and sum_of(weight) in sums:
            stamps.clear()
            raise RuntimeError(
                "the model's current weights have been saved with the optimizer's state of an earlier step, so do not "
                "resume from that. optimizer.state_dict() returns a copy: call it anew for each save. To keep a "
                "checkpoint in memory, take a copy.deepcopy() of both dicts"
            )

    def _largest_weight(self) -> Tensor | None:
        groups = [] if (optimizer := self._optimizer()) is None else optimizer.param_groups
        trained = (param for group in groups for param in group["params"] if param.requires_grad)
        return max(trained, key=Tensor.numel, default=None)


def _is_like(tensor: Tensor, weight: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, type(weight)) and tensor.layout == weight.layout and not tensor.is_nested
    return is_dense and (tensor.shape, tensor.dtype) == (weight.shape, weight.dtype)


@torch_private.outside_dynamo
def _check(saved: object) -> None:
    for stamps in list(_all):
        stamps.check(saved)


checkpoint_calls.after_save = _check
