"""The autograd hooks of one optimizer. They hold it weakly, and are removed when it is dropped."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from .._platform import torch_private
from ..storage.param_info import ParamInfo

_reducers = WeakIdKeyDictionary()  # from a parameter to the hooks that may reduce its gradient, weakly, with its row


class Hooks:
    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []
        self._successors: list[tuple[weakref.ref[Hooks], int]] = []
        self._unchecked = False
        self.on_superseded: Callable[[], None] | None = None
        self.user: Callable[[], object | None] = lambda: None
        weakref.finalize(self, _remove, self._handles).atexit = False

    @property
    def superseded(self) -> int | None:
        """A row that a newer optimizer has claimed. It is cached, since ranks collect garbage at different times."""
        if self._unchecked:
            self.check_successors()
        return self._successors[0][1] if self._successors else None

    def check_successors(self) -> None:
        """Take the parameters back if the newer optimizers are gone, as after a search for the learning rate."""
        self._unchecked = False
        if any(successor() is not None for successor, _ in self._successors):
            gc.collect()
        self._successors = [pair for pair in self._successors if pair[0]() is not None]

    def claim(self, infos: Sequence[ParamInfo]) -> None:
        """Only one optimizer can reduce a gradient. A script that builds a second usually drops the first."""
        for other, row in dict(_claims_on(infos)).items():
            if other is not self:
                other._successors.append((weakref.ref(self), row))
                other._unchecked = True
                if other.on_superseded is not None:
                    other.on_superseded()
        for info in infos:
            earlier = [claim for claim in _reducers.get(info.param, ()) if claim[0]() is not None]
            _reducers[info.param] = [*earlier, (weakref.ref(self), info.row)]

    def after_accumulating(self, infos: Sequence[ParamInfo], method: Callable[[ParamInfo], None]) -> None:
        """`method` runs after the script's own hooks, which may edit the gradient."""
        self._register(infos, method, after=True)

    def before_accumulating(self, infos: Sequence[ParamInfo], method: Callable[[ParamInfo], None]) -> None:
        self._register(infos, method, after=False)

    def _register(self, infos: Sequence[ParamInfo], method: Callable[[ParamInfo], None], after: bool) -> None:
        reference = weakref.WeakMethod(method)
        for info in (info for info in infos if info.param.is_floating_point()):
            param, trainable = info.param, info.param.requires_grad
            param.requires_grad_(True)  # torch refuses hooks on a frozen parameter, which may be unfrozen later
            register = param.register_post_accumulate_grad_hook if after else param.register_hook
            self._handles.append(register(_hook(reference, weakref.ref(info), after)))
            param.requires_grad_(trainable)


def is_claimed(param: Tensor) -> bool:
    return any(reference() is not None for reference, _ in _reducers.get(param, ()))


def previous_users(infos: Sequence[ParamInfo]) -> list[Any]:
    """The optimizers that a new one for these parameters takes over from."""
    return [hooks.user() for hooks in dict(_claims_on(infos))]


def _claims_on(infos: Sequence[ParamInfo]) -> list[tuple[Hooks, int]]:
    claims = (claim for info in infos for claim in _reducers.get(info.param, ()))
    return [(hooks, row) for reference, row in claims if (hooks := reference()) is not None]


def _hook(method: weakref.WeakMethod[Any], info: weakref.ref[ParamInfo], last: bool) -> Callable[[Tensor], None]:
    def run() -> None:
        if (call := method()) is not None:
            call(info())

    def hook(tensor: Tensor) -> None:
        node = torch_private.current_node() if last else None
        if node is None or all(hasattr(other, "is_ours") for other in torch_private.post_accumulate_hooks(tensor)):
            run()
            return

        @torch_private.outside_dynamo
        def once(*gradients: object) -> None:
            handle.remove()
            run()

        handle = node.register_hook(once)  # the node's hooks run after all the tensor's

    wrapped = torch_private.outside_dynamo(hook)
    wrapped.is_ours = True  # type: ignore[attr-defined]
    wrapped.__torch_unserializable__ = True  # type: ignore[attr-defined]  # or torch.save warns about it
    return wrapped


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()
