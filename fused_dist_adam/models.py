"""Answers every question about the model around an optimizer's parameters.

An optimizer is given bare tensors, and nothing leads from a tensor to its module. If the script passes `model=`, that
is the model. Otherwise we search the heap once, and take the outermost modules that hold the parameters.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ._platform import discovery, torch_private
from .errors import logger


class Models:
    def __init__(self) -> None:
        self._named: list[nn.Module] = []
        self._searched_for: set[int] = set()  # ids of parameters
        self._places: dict[int, tuple[weakref.ref[nn.Module], str]] = {}  # by a parameter's id

    def name(self, model: nn.Module | Sequence[nn.Module] | None) -> None:
        """Take the optimizer's `model=`. Wrappers are taken off, so that the script can still drop them."""
        self._named = [] if model is None else unwrapped(_as_list(model))

    def check_holds(self, params: Iterable[tuple[str, Tensor]]) -> None:
        """Raise if one of these labelled parameters is outside the model that the script has named."""
        if self._named:
            held = {id(param) for model in self._named for param in model.parameters()}
            for label, param in params:
                if id(param) not in held:
                    raise ValueError(
                        f"{label} is not a parameter of the module that was passed as model=. Register it there, or "
                        "pass a list of all modules that the optimizer trains; an nn.ParameterList can hold loose ones"
                    )

    def named(self, params: Iterable[Tensor]) -> list[nn.Module]:
        """The modules of `model=` that hold any of these parameters."""
        ours = set(map(id, params))
        return [model for model in self._named if not ours.isdisjoint(map(id, model.parameters()))]

    def roots(self, params: Iterable[Tensor]) -> list[nn.Module]:
        """The whole model, without DDP's and `torch.compile`'s wrappers, in an order that all ranks share.

        A guess can include a module that the script has dropped and that lingers in a reference cycle.
        """
        if self._named:
            return list(self._named)
        places = {id(param): place for place, param in enumerate(params)}
        is_new = not places.keys() <= self._searched_for
        if is_new:
            self._searched_for.update(places)
            discovery.search_for_modules()
        roots = unwrapped(discovery.outermost_modules(places))
        if len(roots) > 1:
            roots.sort(key=lambda root: [places.get(id(param), len(places)) for param in root.parameters()])
        if is_new:
            found = ", ".join(type(root).__name__ for root in roots) or "none"
            logger.info("model: searched the process and found %s; pass model= to name it instead", found)
        return roots

    def note_parameters(self, params: Iterable[Tensor]) -> None:
        """Remember where the model keeps these, for `find_replaced`."""
        ours = {id(param): param for param in params}
        for module in (module for root in self.roots(ours.values()) for module in root.modules()):
            for name, param in module.named_parameters(recurse=False):
                if id(param) in ours:
                    self._places[id(param)] = weakref.ref(module), name

    def find_replaced(self, params: Sequence[Tensor], trained: Collection[int]) -> int | None:
        """The index of one in whose place the model now has a trainable parameter whose id is not in `trained`."""
        for index, param in enumerate(params):
            reference, name = self._places.get(id(param), (None, ""))
            module = None if reference is None else reference()
            now = None if module is None else dict(module.named_parameters(recurse=False)).get(name)
            if now is not None and now.requires_grad and id(now) not in trained:
                return index
        return None

    def wrappers(self, params: Iterable[Tensor]) -> list[DistributedDataParallel]:
        """The live wrappers that reduce any of these parameters, whether built before or after the optimizer."""
        ours = set(map(id, params))

        def search() -> list[DistributedDataParallel]:
            wrappers = discovery.ddp_wrappers()
            return [ddp for ddp in wrappers if not ours.isdisjoint(map(id, torch_private.ddp_parameters(ddp)))]

        wrappers = discovery.still_in_use(search)
        if torch_private.in_backward():  # a frozen one that has not run by now has been dropped
            return [ddp for ddp in wrappers if torch_private.ddp_has_run(ddp) or not discovery.is_frozen(ddp)]
        return wrappers

    def script_uses_ddp(self, roots: Iterable[nn.Module]) -> bool:
        """Whether any wrapper is alive, even of other parameters. A frozen one counts only beside frozen `roots`."""
        wrappers = discovery.still_in_use(discovery.ddp_wrappers)
        return bool(wrappers) and (not all(map(discovery.is_frozen, wrappers)) or any(map(discovery.is_frozen, roots)))

    def may_be_reentrant(self) -> bool:
        """Whether backward may run further backward passes inside itself. Call it in the first one."""
        return discovery.reentrant_checkpoint_exists()


def _as_list(model: object) -> list[nn.Module]:
    models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    if not models:
        raise ValueError("model= is empty; pass the modules that hold the optimizer's parameters, or leave it out")
    for each in models:
        if not isinstance(each, nn.Module):
            raise TypeError(
                f"model= takes a torch.nn.Module or a list of them, but got a {type(each).__name__}; pass the module "
                "itself, and its parameters as the first argument"
            )
    return models


def tensors_of(modules: Iterable[nn.Module], recurse: bool = True) -> Iterator[Tensor]:
    """Their parameters and buffers."""
    for module in modules:
        yield from module.parameters() if recurse else nn.Module.parameters(module, recurse)  # an override may lack it
        yield from nn.Module.buffers(module, recurse)  # Megatron's wrapper hides `buffers()`


def unwrapped(models: Iterable[nn.Module]) -> list[nn.Module]:
    dynamo = sys.modules.get("torch._dynamo")  # slow to import, and loaded if any module has been compiled
    wrappers: tuple[type[nn.Module], ...] = (DistributedDataParallel, *([dynamo.OptimizedModule] if dynamo else []))
    bare: dict[int, nn.Module] = {}
    for model in models:
        while isinstance(model, wrappers) and (inner := next(model.children(), None)) is not None:
            model = inner
        bare[id(model)] = model
    return list(bare.values())
