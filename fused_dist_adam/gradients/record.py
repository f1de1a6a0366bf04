"""The state of one parameter's gradient, when gradients are sharded.

Note [Life of a gradient]
-------------------------
Autograd puts a tensor in `p.grad`. Our hook takes it out, holds it as the *local* gradient, and leaves a handle in its
place. When the bucket is launched, the local gradient is dropped, and the sum over the ranks lands in the shards of the
ranks that own it. The script ends a gradient by replacing the handle, usually with `None`. Nothing tells us of that,
so each use of a record starts with `notice_reset`.

    ABSENT --hook--> LOCAL --launch--> REDUCED --hook--> ACCUMULATING --launch--> REDUCED --zero_grad--> ABSENT
"""

from __future__ import annotations

import enum
import sys
from types import SimpleNamespace

import torch
from torch import Tensor

from .._platform import glibc, torch_private
from ..domain import Domain
from ..errors import Problem
from ..state.param_info import ParamInfo
from ..steady import Guard, unbound
from .aliases import Watched, is_slice, report_edits, watch
from .handle import Address, GradHandle, Owner


class GradState(enum.IntEnum):
    """See Note [Life of a gradient]."""

    ABSENT = enum.auto()  # p.grad is not our handle
    AWAITED = enum.auto()  # the same, but the bucket has been launched, and other ranks may have put a gradient in it
    ZERO = enum.auto()  # the handle stands for zeros, whatever the shard holds
    LOCAL = enum.auto()  # it stands for this rank's own gradient, which has not been sent
    REDUCED = enum.auto()  # the shard holds the sum over all ranks, or will when the round ends
    ACCUMULATING = enum.auto()  # both: a local gradient waits to be added to that sum
    SPOILED = enum.auto()  # a backward raised while the gradient existed, so it may be incomplete


class Event(enum.IntEnum):
    HANDLE = enum.auto()  # p.grad gets a handle
    ARRIVAL = enum.auto()  # a local gradient is held
    LAUNCH = enum.auto()
    END_OF_ROUND = enum.auto()
    ZEROING = enum.auto()  # p.grad.zero_()
    RESET = enum.auto()  # p.grad has been replaced
    FAILURE = enum.auto()


ABSENT, AWAITED, ZERO, LOCAL, REDUCED, ACCUMULATING, SPOILED = GradState
WITH_HANDLE = frozenset({ZERO, LOCAL, REDUCED, ACCUMULATING, SPOILED})
WITH_SUM = frozenset({AWAITED, REDUCED, ACCUMULATING})  # the states in which the shard's contents count

_CHANGES: dict[Event, dict[GradState, GradState]] = {  # a state that is not listed stays as it is
    Event.HANDLE: {ABSENT: ZERO, AWAITED: REDUCED},
    Event.ARRIVAL: {ZERO: LOCAL, REDUCED: ACCUMULATING},
    Event.LAUNCH: {ABSENT: AWAITED, ZERO: REDUCED, LOCAL: REDUCED, ACCUMULATING: REDUCED},
    Event.END_OF_ROUND: {AWAITED: ABSENT, LOCAL: ZERO, ACCUMULATING: REDUCED},
    Event.ZEROING: dict.fromkeys(WITH_HANDLE, ZERO),
    Event.RESET: dict.fromkeys(WITH_HANDLE, ABSENT),
    Event.FAILURE: dict.fromkeys(WITH_HANDLE, SPOILED) | {AWAITED: ABSENT},
}


def _after(*events: Event) -> dict[GradState, GradState]:
    table = {state: state for state in GradState}
    for event in events:
        table = {before: _CHANGES[event].get(state, state) for before, state in table.items()}
    return table


_AFTER = {event: _after(event) for event in Event}
_AFTER_LAUNCH, _AFTER_ROUND = _AFTER[Event.LAUNCH], _AFTER[Event.END_OF_ROUND]
_AFTER_NEW_GRADIENT = _after(Event.RESET, Event.HANDLE, Event.ARRIVAL)

_probe = SimpleNamespace(handle=object())
_UNSHARED = sys.getrefcount(_probe.handle)  # what this call gives for an attribute that nothing else refers to


class GradRecord:
    def __init__(self, info: ParamInfo, owner: Owner, domain: Domain) -> None:
        self.info = info
        self.row = info.row
        self.param = info.param
        self.state = ABSENT
        self.handle: GradHandle | None = None  # it outlives a reset, to be used again
        self.local: Tensor | None = None  # in the weight's shape and memory order
        self.watched: Watched | None = None  # see Note [Aliased gradients]
        self.was_rescaled = False  # it has a factor that the next reduction has to apply to its sum
        self.was_zeroed_unsent = False  # so the other ranks may not know that there is a gradient
        self.tends_heap = False  # see _platform/glibc.py
        self._is_borrowed = False  # `local` must be copied before it is edited: it is autograd's, or too narrow
        self._domain = domain
        self._address = Address(owner, info)
        # Allocate the handle now. It is long-lived, so allocating it during backward would fragment glibc's heap.
        with torch.inference_mode(False):
            self._first_handle = GradHandle(self._address, info.param, info.dtype) if info.is_placed else None
        self._is_as_before: Guard = unbound
        self._usual_is_narrow = False
        self._is_small_on_cpu = info.device.type == "cpu" and info.numel * info.dtype.itemsize < glibc.SMALL_GRADIENT

    def take_steadily(self) -> bool:
        """Do what `take` would, if `.grad` is a new gradient just like the last. See Note [The steady path]."""
        grad = self.param.grad
        if not self._is_as_before(grad):
            return False
        assert grad is not None and self.handle is not None
        is_alone = torch_private.is_alone_on_its_storage(grad)
        if not is_alone and is_slice(grad):
            return False
        # A handle that the script has kept must go stale, so only one that nothing else refers to is used again.
        if sys.getrefcount(self.handle) != _UNSHARED or torch_private.is_entangled(self.handle):
            self.handle = self.handle.successor()
        if self.tends_heap or not is_alone:
            grad = self._safe_to_keep(grad)
        self.local, self.watched = grad, (self.row, grad, grad._version)
        self.param.grad = self.handle
        self.state = _AFTER_NEW_GRADIENT[self.state]
        self.was_rescaled, self._is_borrowed = False, self._usual_is_narrow
        return True

    def take(self, is_sent_soon: bool) -> None:
        """If `.grad` is a real tensor, take it out as a local gradient, and leave a handle.

        `is_sent_soon` is false under `no_sync`, where the gradient has to outlast its backward.
        """
        grad = self.notice_reset()
        if grad is None or self.state in WITH_HANDLE:
            return
        self.give_handle()
        if isinstance(grad, GradHandle):
            self._domain.report(Problem.STALE, self.row)
            return
        is_borrowed = grad.requires_grad or is_slice(grad)
        self.add_from_autograd(grad, is_borrowed, is_sent_soon)
        is_plain = type(grad) is Tensor and not is_borrowed and not grad.is_inference()
        if is_plain and self.local is not None and self.info.lies_like_weight(grad):
            self._is_as_before = self._domain.steady.layout_guard([grad])
            self._usual_is_narrow = grad.dtype != self.info.precision.grad

    def notice_reset(self) -> Tensor | None:
        """Forget the gradient if the script has replaced its handle. Returns `.grad`."""
        grad = self.param.grad
        if self.state in WITH_HANDLE and grad is not self.handle and not self.is_current(grad):
            self.apply(Event.RESET)
        return grad

    def is_current(self, grad: Tensor | None) -> bool:
        """Whether `grad` is the handle of the present gradient, or an alias of it."""
        return self.state in WITH_HANDLE and isinstance(grad, GradHandle) and grad.original() is self.handle

    def problem(self) -> int:
        """The code of what keeps a step from using this gradient."""
        grad = self.notice_reset()
        if grad is not None and self.state not in WITH_HANDLE:
            return (Problem.STALE if isinstance(grad, GradHandle) else Problem.ASSIGNED).code(self.row)
        return Problem.SPOILED.code(self.row) if self.state is SPOILED else 0

    def give_handle(self) -> None:
        param = self.param
        param.grad = None
        self.info.widen_gradient()
        dtype = param.grad_dtype or param.dtype
        if self.handle is None or (self.handle.dtype, self.handle.shape) != (dtype, param.shape):
            self._is_as_before = unbound
        handle, self._first_handle = self._first_handle, None
        if handle is None or _layout(handle, handle.dtype) != _layout(param, dtype):
            handle = GradHandle(self._address, param, dtype)
        param.grad = self.handle = handle
        self.state = _AFTER[Event.HANDLE][self.state]

    def add_from_autograd(self, grad: Tensor, is_borrowed: bool, is_sent_soon: bool) -> None:
        info = self.info
        if not info.can_train:
            self._domain.report(Problem.UNTRAINABLE, self.row)
            return
        if grad.layout != torch.strided or info.was_converted():
            self._domain.report(Problem.CONVERTED if info.was_converted() else Problem.SPARSE, self.row)
            return
        grad = info.local_gradient(grad.detach()) if type(grad) is not Tensor or grad.requires_grad else grad
        grad = self._safe_to_keep(grad) if type(grad) is Tensor else grad
        self.add(grad, is_borrowed)
        if is_borrowed or not is_sent_soon:  # a later node of the graph may overwrite a tensor that autograd has lent
            self.own()
        elif self.local is not None:
            self.watched = watch(self.row, self.local)

    def add(self, grad: Tensor, is_borrowed: bool) -> None:
        if self.local is not None:
            self.own().add_(grad)
            return
        self.local = self.info.unflatten(self.info.flatten(grad))
        self._is_borrowed = is_borrowed or grad.dtype != self.info.precision.grad
        self.state = _AFTER[Event.ARRIVAL][self.state]

    def own(self) -> Tensor:
        """Return the local gradient as a tensor that may be edited."""
        assert self.local is not None
        report_edits([self.watched], self._domain)
        self.watched = None
        if self._is_borrowed:
            self._is_borrowed = False
            self.local = self.local.to(self.info.precision.grad, copy=True)
        return self.local

    def launched(self) -> None:
        self.was_zeroed_unsent = False
        self.state, self.local, self.watched, self.was_rescaled = _AFTER_LAUNCH[self.state], None, None, False

    def postponed(self) -> None:
        """The bucket was launched without the local gradient, which waits for its next launch."""
        self.state, self.was_rescaled = _AFTER[Event.ARRIVAL][_AFTER_LAUNCH[self.state]], False

    def end_round(self) -> None:
        self.state, self.local, self.watched = _AFTER_ROUND[self.state], None, None

    def apply(self, event: Event) -> None:
        """For the events that discard the gradient."""
        self.was_zeroed_unsent = event is Event.ZEROING and (self.was_zeroed_unsent or self.local is not None)
        self.state, self.local, self.watched, self.was_rescaled = _AFTER[event][self.state], None, None, False

    def _safe_to_keep(self, grad: Tensor) -> Tensor:
        if self.tends_heap:
            return glibc.settle(grad)
        is_aliased = self._is_small_on_cpu and not torch_private.is_alone_on_its_storage(grad)
        return grad.clone() if is_aliased else grad  # see Note [Aliased gradients]


def _layout(tensor: Tensor, dtype: torch.dtype) -> object:
    return tensor.shape, tensor.stride(), tensor.device, dtype
