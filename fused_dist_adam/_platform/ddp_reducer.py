"""Takes the reducer out of a `DistributedDataParallel` wrapper, and puts one back.

The reducer is the C++ object that owns a wrapper's buckets and autograd hooks. The wrapper calls it around each
forward, and tells its logger of each option that is set later. A `StandIn` plays both, so the rest of the wrapper runs
as ever: it broadcasts buffers, moves inputs to the device, and has `torch.compile` split the graph.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, NoReturn, Protocol

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from . import torch_private

_Arguments = tuple[list[Tensor], list[bool], dict[int, str]]  # parameters, which are sparse, and their names


class Heir(Protocol):
    """Whoever reduces a wrapper's gradients in its place."""

    def follow_wrapper(self) -> None:
        """What the wrapper expects of the next backward has changed."""

    def review(self) -> None:
        """Another heir of the same wrapper has come or gone."""


def refuse(what: str) -> NoReturn:
    raise ValueError(
        f'grad_mode="sharded" takes over the reduction from DistributedDataParallel, and cannot honour {what}. Drop '
        'that, or pass grad_mode="auto" to leave the reduction to the wrapper'
    )


class StandIn:
    """The methods whose names start with an underscore, and the `prepare_` ones, are those that torch calls."""

    def __init__(self, wrapper: DistributedDataParallel, arguments: _Arguments) -> None:
        self.reduced_parameters = arguments[0]
        self.is_accumulating = False  # the last forward was under `no_sync()`, and no step has followed
        self._parameters = torch_private.ddp_parameters(wrapper)  # also the frozen ones
        self._awaited: dict[int, Tensor] = {}  # by id: those without a gradient since a forward outside `no_sync()`
        self.heirs: list[weakref.ref[Heir]] = []
        self._wrapper = weakref.ref(wrapper)
        self._arguments = arguments  # for a real reducer

    @property
    def expects_backward(self) -> bool:
        """Whether a real reducer would reduce the next one. It waits for all gradients, over any number of passes."""
        if len(self._awaited) == len(self._parameters):
            return bool(self._awaited)
        return any(param.requires_grad for param in self._awaited.values())

    @property
    def allows_unused(self) -> bool:
        """Whether a real reducer would finish without the parameters that a backward does not reach."""
        return (wrapper := self._wrapper()) is None or wrapper.find_unused_parameters or wrapper.static_graph

    def note_gradients(self, params: Iterable[Tensor]) -> None:
        for param in params if self._awaited else ():
            self._awaited.pop(id(param), None)
        self._tell_heirs()

    def note_step(self) -> None:
        self.is_accumulating = False
        if self.allows_unused and len(self._awaited) < len(self._parameters):
            self._awaited = {}
        self._tell_heirs()

    def live_heirs(self) -> list[Heir]:
        return [heir for reference in self.heirs if (heir := reference()) is not None]

    @torch_private.never_compiled
    def prepare_for_forward(self) -> None:
        if (reducer := self._follow_heirs()) is not None:
            reducer.prepare_for_forward()

    @torch_private.never_compiled
    def _rebuild_buckets(self) -> bool:
        """This is the only call in a forward under `no_sync()`."""
        self._follow_heirs()
        if (wrapper := self._wrapper()) is not None and not wrapper.require_backward_grad_sync:
            self._awaited, self.is_accumulating = {}, True
            self._tell_heirs()
        return False

    @torch_private.never_compiled
    def prepare_for_backward(self, outputs: object) -> None:
        self._awaited, self.is_accumulating = {id(param): param for param in self._parameters}, False
        self._tell_heirs()

    def _set_comm_hook_name(self, name: str) -> None:
        refuse(_hook_named(name))

    def _install_post_backward_futures(self, futures: object) -> None:
        refuse("a buffer communication hook that returns futures")

    def _get_ddp_logging_data(self) -> SimpleNamespace:
        return SimpleNamespace(strs_map={}, ints_map={})

    @torch_private.never_compiled
    def _nothing_to_do(self, *arguments: object) -> None:
        """These concern only the reducer's own buckets and statistics."""

    set_runtime_stats_and_log = set_error_and_log = _set_ddp_runtime_logging_sample_rate = _nothing_to_do
    _set_static_graph = _delay_all_reduce = _check_reducer_finalized = _nothing_to_do

    def _set_uneven_input_join(self) -> None:
        refuse("join(), since every rank must take part in each step")

    def _reset_state(self) -> None:
        refuse("a change of the wrapper's process group")

    def _tell_heirs(self) -> None:
        for heir in self.live_heirs():
            heir.follow_wrapper()

    def _follow_heirs(self) -> Any:
        """Returns a real reducer if no heir is left. It waits until now, since buckets may never be needed again."""
        heirs, wrapper = self.live_heirs(), self._wrapper()
        if not heirs and wrapper is not None and wrapper.reducer is self:
            parameters, sparse, labels = self._arguments
            wrapper._ddp_init_helper(parameters, sparse, labels, wrapper.static_graph)
            wrapper._has_rebuilt_buckets = False
            if wrapper.static_graph:
                wrapper._static_graph_delay_allreduce_enqueued = False
                wrapper.reducer._set_static_graph()
                wrapper.logger._set_static_graph()  # type: ignore[union-attr]
            return wrapper.reducer
        if len(heirs) < len(self.heirs):
            self.heirs = [*map(weakref.ref, heirs)]
            for heir in heirs:
                heir.review()
        return None


def stand_in_of(wrapper: DistributedDataParallel) -> StandIn | None:
    reducer: object = vars(wrapper).get("reducer")
    return reducer if isinstance(reducer, StandIn) else None


def check(wrapper: DistributedDataParallel) -> None:
    """Refuse what only the wrapper's own reducer can do. It may still be under construction."""
    if wrapper._delay_all_reduce_params:
        refuse("delay_all_reduce_named_params")
    if wrapper._use_python_reducer:
        refuse('torch._dynamo.config.optimize_ddp="python_reducer"')
    if vars(wrapper).get("mixed_precision") is not None:  # the constructor sets it later than `module`
        refuse("the wrapper's mixed_precision")
    if wrapper.logger is not None and (name := wrapper._get_ddp_logging_data().get("comm_hook")):
        refuse(_hook_named(name))
    if vars(wrapper).get("_comm_hooks"):
        refuse(_hook_named("that it has"))
    if "module" not in wrapper._modules:
        return
    for name, module in wrapper.module.named_modules():
        is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        if is_sparse and module.weight.requires_grad and f"{name}.weight" not in wrapper.parameters_to_ignore:
            refuse(f"sparse=True in {name!r}")


def replace_reducer(wrapper: DistributedDataParallel) -> StandIn:
    """This frees the buckets, unless gradients are still views of them."""
    if (stand_in := stand_in_of(wrapper)) is not None:
        return stand_in
    reduced = set(map(id, torch_private.ddp_reduced_parameters(wrapper)))
    parameters = [param for param in wrapper._module_parameters if id(param) in reduced]
    names = {id(param): name for name, param in wrapper.module.named_parameters()}
    labels = {index: names.get(id(param), "") for index, param in enumerate(parameters)}
    wrapper.reducer._remove_autograd_hooks()
    return _install(wrapper, parameters, [False] * len(parameters), labels)


def instead_of_reducer(wrapper: DistributedDataParallel, then: Callable[[Callable[[], StandIn]], bool]) -> None:
    """When a wrapper under construction would allocate its buckets, call `then` with a way to install a stand-in.

    `then` returns whether it has.
    """

    def init_helper(parameters: list[Tensor], sparse: list[bool], labels: dict[int, str], static_graph: bool) -> None:
        del wrapper._ddp_init_helper
        if then(lambda: stand_in_of(wrapper) or _install(wrapper, parameters, sparse, labels)):
            wrapper._passing_sync_batchnorm_handle(wrapper.module)
        else:
            wrapper._ddp_init_helper(parameters, sparse, labels, static_graph)

    vars(wrapper)["_ddp_init_helper"] = init_helper


@functools.cache
def report_new_wrappers(callback: Callable[[DistributedDataParallel, nn.Module], None]) -> None:
    """From now on, call back as each wrapper is given its module, before it broadcasts. It costs a forward nothing."""

    def on_submodule(parent: nn.Module, name: str, child: nn.Module) -> None:
        if isinstance(parent, DistributedDataParallel) and name == "module" and "reducer" not in vars(parent):
            callback(parent, child)

    torch_private.on_new_submodule(on_submodule)


def _install(
    wrapper: DistributedDataParallel, parameters: list[Tensor], sparse: list[bool], labels: dict[int, str]
) -> StandIn:
    stand_in = StandIn(wrapper, (parameters, sparse, labels))
    vars(wrapper).update(reducer=stand_in, logger=stand_in)
    return stand_in


def _hook_named(name: str) -> str:
    return f"the communication hook {name} (grad_sync_dtype= compresses gradients here)"
