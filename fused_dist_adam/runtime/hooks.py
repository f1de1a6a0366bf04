"""How autograd calls us: for each parameter's gradient, and at the end of backward."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._platform import torch_private
from .._platform.swaps import OUR_HOOK, revive_hooks
from ..state.param_info import ParamInfo

_Method = Callable[[int], None]  # a bound method, which gets the parameter's row


class Hooks:
    """They hold their receiver weakly, and are removed when this object is dropped."""

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._handles).atexit = False

    def after_accumulating(self, infos: Sequence[ParamInfo], method: _Method) -> None:
        """It runs after the script's own hooks, which may edit the gradient."""
        self._register(infos, method, _register_last)

    def before_accumulating(self, infos: Sequence[ParamInfo], method: _Method) -> None:
        self._register(infos, method, _register_before)

    def _register(self, infos: Sequence[ParamInfo], method: _Method, register: Callable[..., RemovableHandle]) -> None:
        owner, function = weakref.ref(method.__self__), method.__func__  # type: ignore[attr-defined]
        for info in infos:
            with _trainable(info.param) as can_have_hooks:
                if can_have_hooks:
                    self._handles.append(register(info.param, owner, function, info.row))
                    revive_hooks(info.param)


@contextmanager
def _trainable(param: Tensor) -> Iterator[bool]:
    """Torch refuses hooks on a frozen parameter, which may be unfrozen later. Yields whether it ever can be."""
    was_trainable = param.requires_grad
    yield param.requires_grad_(param.is_floating_point() or param.is_complex()).requires_grad
    param.requires_grad_(was_trainable)


def _register_before(
    param: Tensor, owner: Callable[[], object], function: Callable[..., None], row: int
) -> RemovableHandle:
    def hook(tensor: Tensor) -> None:
        if (alive := owner()) is not None:
            function(alive, row)

    return param.register_hook(_marked(hook))


def _register_last(
    param: Tensor, owner: Callable[[], object], function: Callable[..., None], row: int
) -> RemovableHandle:
    def hook(tensor: Tensor) -> None:
        if (alive := owner()) is None:
            return
        if len(hooks) == 1 or all(hasattr(other, OUR_HOOK) for other in hooks.values()):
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
    vars(hook).update({OUR_HOOK: True, "__torch_unserializable__": True})  # without the second, torch.save warns
    return torch_private.never_compiled(hook)


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


# The end of the outermost backward pass

_positions = itertools.count()


def next_position() -> int:
    """Ranks build their optimizers in one order, so these numbers sort them alike everywhere."""
    return next(_positions)


@dataclass(eq=False)
class Waiter:
    """Only autograd holds it, so it dies without being called when backward raises."""

    callback: Callable[[Waiter], None]
    position: int  # callbacks communicate, so those of several optimizers must run in one order on all ranks
    was_nested: bool = False  # it was registered in a backward inside backward, as reentrant checkpoints run


class _Ending:
    def __init__(self) -> None:
        self.waiters: list[Waiter] = []

    def __call__(self) -> None:
        node = torch_private.current_node()
        if node is not None:  # only an inner backward has ended, which this node of the outer one started
            node.register_hook(self._move_outward)
            return
        errors = []
        for waiter in sorted(self._take(), key=lambda waiter: waiter.position):
            try:
                waiter.callback(waiter)
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _move_outward(self, *gradients: object) -> None:
        for waiter in self._take():
            waiter.was_nested = True
            at_end_of_backward(waiter)

    def _take(self) -> list[Waiter]:
        waiters, self.waiters = self.waiters, []
        return waiters


_endings: weakref.WeakValueDictionary[int, _Ending] = weakref.WeakValueDictionary()


def at_end_of_backward(waiter: Waiter) -> None:
    backward = torch_private.backward_id()
    ending = _endings.get(backward)
    if ending is None:
        ending = _endings[backward] = _Ending()
        torch_private.at_end_of_backward(ending)
    ending.waiters.append(waiter)
