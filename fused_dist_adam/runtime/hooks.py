"""The autograd hooks of one optimizer. They hold it weakly, and are removed when it is dropped."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from .._platform import torch_private
from ..state.param_info import ParamInfo

_Method = Callable[[int], None]
_reducers = WeakIdKeyDictionary()  # from a parameter to the hooks that may reduce its gradient, weakly, with its row


class Hooks:
    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []
        self._successors: list[tuple[weakref.ref[Hooks], int]] = []  # newer optimizers, each with a row that it took
        self._unchecked = False  # whether a successor has come since the last look at which are alive
        self.on_superseded: Callable[[], None] | None = None
        self.user: Callable[[], object | None] = lambda: None
        weakref.finalize(self, _remove, self._handles).atexit = False

    @property
    def superseded(self) -> int | None:
        """A row that a newer optimizer has claimed. It is cached, since ranks collect garbage at different times."""
        if self._unchecked:
            self.check_successors()
        return self._successors[0][1] if self._successors else None

    @property
    def has_successors(self) -> bool:
        """As `superseded`, without a look at whether they are still alive."""
        return bool(self._successors)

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

    def after_accumulating(self, infos: Sequence[ParamInfo], method: _Method) -> None:
        """`method` gets the parameter's row. It runs after the script's own hooks, which may edit the gradient."""
        for info in infos:
            with _trainable(info.param) as can_have_hooks:
                if can_have_hooks:
                    self._handles.append(_register_last(info.param, method, info.row))

    def before_accumulating(self, infos: Sequence[ParamInfo], method: _Method) -> None:
        for info in infos:
            with _trainable(info.param) as can_have_hooks:
                if can_have_hooks:
                    self._handles.append(info.param.register_hook(_weakly(method, info.row)))


def weak_call(method: Callable[[], None]) -> Callable[[], None]:
    """A callback that does not keep the method's object alive."""
    reference = weakref.WeakMethod(method)
    return lambda: None if (alive := reference()) is None else alive()


def is_claimed(param: Tensor) -> bool:
    return any(reference() is not None for reference, _ in _reducers.get(param, ()))


def previous_users(infos: Sequence[ParamInfo]) -> list[Any]:
    """The optimizers that a new one for these parameters takes over from."""
    return [hooks.user() for hooks in dict(_claims_on(infos))]


def _claims_on(infos: Sequence[ParamInfo]) -> list[tuple[Hooks, int]]:
    claims = (claim for info in infos for claim in _reducers.get(info.param, ()))
    return [(hooks, row) for reference, row in claims if (hooks := reference()) is not None]


@contextmanager
def _trainable(param: Tensor) -> Iterator[bool]:
    """Torch refuses hooks on a frozen parameter, which may be unfrozen later. Yields whether it ever can be."""
    was_trainable = param.requires_grad
    yield param.requires_grad_(param.is_floating_point()).requires_grad
    param.requires_grad_(was_trainable)


def _weakly(method: _Method, row: int) -> Callable[[Tensor], None]:
    owner, function = weakref.ref(method.__self__), method.__func__  # type: ignore[attr-defined]

    def hook(tensor: Tensor) -> None:
        if (alive := owner()) is not None:
            function(alive, row)

    return _marked(hook)


def _register_last(param: Tensor, method: _Method, row: int) -> RemovableHandle:
    owner, function = weakref.ref(method.__self__), method.__func__  # type: ignore[attr-defined]

    def hook(tensor: Tensor) -> None:
        if (alive := owner()) is None:
            return
        if len(hooks) == 1 or all(hasattr(other, "is_ours") for other in hooks.values()):
            function(alive, row)
        else:
            _after_other_hooks(functools.partial(function, alive, row))

    handle = param.register_post_accumulate_grad_hook(_marked(hook))
    hooks = torch_private.post_accumulate_hooks(param)
    return handle


def _after_other_hooks(run: Callable[[], None]) -> None:
    """The hooks of the autograd node run after all those of its tensor."""
    if (node := torch_private.current_node()) is None:
        run()
        return

    def once(*gradients: object) -> None:
        handle.remove()
        run()

    handle = node.register_hook(torch_private.never_compiled(once))


def _marked(hook: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    vars(hook).update(is_ours=True, __torch_unserializable__=True)  # without the second, torch.save warns about it
    return torch_private.never_compiled(hook)


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()
