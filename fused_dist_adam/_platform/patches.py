"""Puts our code around a private function of torch, where torch offers no hook."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from operator import attrgetter
from typing import Any


def wrap(owner: object, name: str, around: Callable[..., Any], *callers: str) -> None:
    """`around` gets a function that makes the call, with any arguments replaced, and those arguments that it names.

    It raises unless each of `callers`, which `owner` has too, still calls the function.
    """
    function = getattr(owner, name)
    signature, wanted = inspect.signature(function), list(inspect.signature(around).parameters)[1:]
    if missing := set(wanted) - signature.parameters.keys():
        raise TypeError(f"{name}() has no argument {min(missing)!r}")
    for caller in (inspect.unwrap(attrgetter(caller)(owner)) for caller in callers):
        is_torchs = caller.__module__.startswith("torch.")  # a framework may have put its own around it
        if is_torchs and name not in caller.__code__.co_names:
            raise TypeError(f"{caller.__name__}() does not call {name}()")

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()

        def run(**replaced: Any) -> Any:
            bound.arguments.update(replaced)
            return function(*bound.args, **bound.kwargs)

        return around(run, *(bound.arguments[each] for each in wanted))

    setattr(owner, name, wrapper)
