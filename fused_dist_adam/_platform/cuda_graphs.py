"""The CUDA graphs that the script holds. A graph keeps the addresses that it was captured with, and hides them."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch

from . import patches

_graphs: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()  # in the order of their captures


def any_exists() -> bool:
    """Whether one has been captured, or is being captured."""
    return bool(_graphs)


def latest() -> list[weakref.ref[Any]]:
    """During a capture, the graph that is being captured."""
    return _graphs.keyrefs()[-1:]


def can_replay(graph: weakref.ref[Any]) -> bool:
    return graph() is not None and graph() in _graphs


def note_capture(graph: object) -> None:
    note_reset(graph)
    _graphs[graph] = None


def note_reset(graph: object) -> None:
    _graphs.pop(graph, None)


def _call_before(name: str, note: Callable[[object], None]) -> None:
    def noted(run: Callable[[], object], self: object) -> object:
        note(self)
        return run()

    patches.wrap(torch.cuda.CUDAGraph, name, noted)


def _start_noting_graphs() -> None:
    """Torch keeps no list of graphs, and a search of the heap is too slow for a step."""
    _call_before("capture_begin", note_capture)
    _call_before("reset", note_reset)
    if torch.cuda.is_initialized():  # or there cannot be a graph yet
        _graphs.update((each, None) for each in gc.get_objects() if issubclass(type(each), torch.cuda.CUDAGraph))


_start_noting_graphs()
