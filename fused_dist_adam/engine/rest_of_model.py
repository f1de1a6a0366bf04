"""Without a wrapper, does DDP's job for the rest of the model: what is in it, but not in the optimizer.

Its weights and buffers start as the first rank's, its buffers stay so, and its parameters become companions (see
Note [Companions]). Of several optimizers on one model, the newest has those companions.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .._platform import discovery, subclasses, torch_private
from .._platform.cuda import is_capturing
from .._platform.swaps import TensorRef
from ..comm.broadcast import plain_parts
from ..domain import Domain
from ..errors import Problem, error_for
from ..guards.first_weights import FirstWeights
from ..models import tensors_of
from ..options import FLOAT_DTYPES
from ..runtime.buffer_slots import may_read_buffers
from ..runtime.buffers import Buffers
from ..runtime.coordinator import Member, Watcher, members
from . import equalize, holders, validate


class Survey(NamedTuple):
    roots: list[nn.Module]
    tensors: dict[str, Tensor]  # by name: those that are this optimizer's to keep equal
    companions: list[Tensor]


class RestOfModel(Watcher):
    communicates = True

    def __init__(self, member: Member, has_list: bool) -> None:
        """With `has_list`, the script has named the companions itself."""
        self.companions: list[Tensor] = []
        self.was_surveyed = False
        self._member: Member = weakref.proxy(member)
        self._reference = weakref.ref(member)
        self._domain = member.domain
        self._has_list = has_list
        self._left_alone = functools.partial(_left_alone, member.domain.ranks, member.domain.ranks_were_given)
        self._roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # that those had at the last survey
        self._was_held_with_all = False  # in the latest backward under `no_sync`
        self._buffers: list[Buffers] = []
        self._first_weights: FirstWeights | None = None  # until they have passed their check
        self._have_differed = False  # those, at a round

    def survey(self, params: Sequence[Tensor], together: bool) -> Survey:
        """`params` are all of the optimizer's. It changes nothing. `together` makes it collective, and compares."""
        roots, named, theirs = self._look(params)
        if not roots and any(map(discovery.may_have_hidden_owner, params[:1])):
            raise ValueError(
                "no module was found that holds the parameters, and gc.freeze() ran before this package was imported, "
                "which may hide it. Pass it as model=; an nn.ParameterList can hold loose parameters"
            )
        if named or theirs:  # perhaps of a module or an optimizer that the script has dropped
            del roots, named
            gc.collect()
            roots, named, theirs = self._look(params)
        topology = self._domain.topology
        if together:  # one rank alone may have an optimizer for a part of the model
            theirs = set().union(*validate.distinct(topology, sorted(theirs)))
        tensors = {name: tensor for name, tensor in named.items() if name not in theirs}
        weights = {id(param) for root in roots for param in root.parameters()}
        candidates = {name: tensor for name, tensor in tensors.items() if id(tensor) in weights}
        if self._has_list:
            tensors = {name: each for name, each in tensors.items() if name not in candidates or not each.requires_grad}
        companions = {} if self._has_list else {n: p for n, p in candidates.items() if self._may_be_trained(p)}
        if together:
            facts = [(name, [(list(p.shape), p.dtype) for p in plain_parts(each)]) for name, each in tensors.items()]
            validate.check_rest_agrees(topology, facts, companions)
            validate.check_same_roots(topology, [root for root in roots if _reads_any(root, tensors.values())])
        return Survey(roots, tensors, [*companions.values()])

    def start(self, survey: Survey, may_be_taken_back: bool | None) -> None:
        """Take on what a survey has found. Unless `may_be_taken_back` is None, it is broadcast, which is collective."""
        if may_be_taken_back is not None:
            # Adding a group sends nothing a second time: by now a rank's buffers and frozen weights may rightly differ.
            sent = (each for module in self._modules for each in (*module.parameters(False), *module.buffers(False)))
            known = set(map(id, sent)) - set(map(id, survey.companions)) | set(map(id, self.companions))
            new = [tensor for tensor in survey.tensors.values() if id(tensor) not in known]
            equalize.equalize(self._domain.topology, new, may_be_taken_back)
        if not self.was_surveyed:
            others = (each for each in survey.tensors.values() if isinstance(each, nn.Parameter))
            self._first_weights = FirstWeights([*(info.param for info in self._domain.infos), *others])
        self.companions, self._roots, self.was_surveyed = survey.companions, weakref.WeakSet(survey.roots), True
        self._modules = weakref.WeakSet(module for root in survey.roots for module in root.modules())
        if self._domain.options.broadcast_buffers and (member := self._reference()) is not None:
            candidates, together = [*map(self._buffers_of, survey.roots)], may_be_taken_back is not None
            self._buffers = [each for each in candidates if each.serve(member, self._left_alone, together)]

    def stop(self) -> None:
        """A wrapper does the job."""
        self._first_weights, self._have_differed, self._modules = None, False, weakref.WeakSet()
        self.companions, self._roots, self._buffers, self.was_surveyed = [], weakref.WeakSet(), [], False

    def review_buffers(self) -> None:
        """Call this when the script may have marked more of the model as its rank's own."""
        for buffers in self._buffers:
            buffers.outdate()

    def before_backward(self) -> None:
        for buffers in self._buffers if self._member.syncing else ():
            buffers.before_backward()
        if not self._member.syncing:
            self._was_held_with_all = not any(rest._member.syncing for rest in self._on_this_model())

    def partners(self) -> Iterable[Domain]:
        """To enter the `no_sync` of all optimizers of a model stands for entering that of its one wrapper."""
        return [rest._domain for rest in self._on_this_model() if rest._was_held_with_all]

    def after_round(self, reached: Callable[[], Iterable[Tensor]]) -> None:
        self._compare_first_weights()
        for buffers in self._buffers:
            buffers.note_weights()
        for buffers in self._buffers:
            buffers.after_round(self._member, reached, self._buffers)

    def check_first_weights(self) -> None:
        """Before a step. Weights that differed in backward may have been perturbed only for that pass, as by SAM."""
        if self._have_differed:
            self._compare_first_weights()
        if self._have_differed:
            raise error_for(Problem.UNEQUAL_WEIGHTS.code(), ())

    def begin_training(self) -> None:
        """From now on, the model relies on an optimizer of ours to stay equal on the ranks."""
        params = [info.param for info in self._domain.infos]
        roots = self._domain.models.roots(params)
        owners = [*params, *(self._member.companion_params if self._has_list else roots)]
        _trained[:] = [each for each in _trained if any(owner() is not None for owner in each.owners)]
        job = weakref.ref(dist.group.WORLD)
        _trained.append(_Trained([*map(TensorRef, owners)], self._domain.ranks, self._domain.ranks_were_given, job))
        _checked.clear()

    def _compare_first_weights(self) -> None:
        """A newer optimizer checks those that it has taken, and may be in the middle of gathering them."""
        if self._first_weights is None or is_capturing(self._domain.device):
            return
        domain, roots = self._domain, [*self._roots]
        left_out = (self._left_alone(roots) | self._member.given_up.keys()) - domain.row_of.keys()
        left_out.update(id(info.param) for info in domain.infos if info.home is not domain.home)
        self._have_differed = self._first_weights.differ(domain.hosts, roots, left_out)
        if not self._have_differed:
            self._first_weights = None

    def _look(self, params: Sequence[Tensor]) -> tuple[list[nn.Module], dict[str, Tensor], set[str]]:
        """The model; its other tensors by name; and the names of those that are another party's to keep equal."""
        roots, own = self._domain.models.roots(params), set(map(id, params))
        named: dict[int, tuple[str, Tensor]] = {}
        for index, root in enumerate(roots):
            prefix = type(root).__name__ + (f" {index + 1}" if index else "")
            buffers = root.named_buffers(prefix) if self._domain.options.broadcast_buffers else ()
            for name, tensor in (*root.named_parameters(prefix), *buffers):
                if id(tensor) not in own:
                    named.setdefault(id(tensor), (name, tensor))
        if not named:
            return roots, {}, set()
        taken = self._left_alone(roots)
        for other in members():
            if other.domain is not self._domain and own.isdisjoint(other.domain.row_of):  # or it is being replaced
                is_wider = not set(other.domain.ranks) <= set(self._domain.ranks)
                taken.update(map(id, other.reduced_parameters() if is_wider else other.insisted_parameters()))
        kept = {name: tensor for key, (name, tensor) in named.items() if key not in taken}
        return roots, kept, {name for key, (name, _) in named.items() if key in taken}

    def _may_be_trained(self, param: Tensor) -> bool:
        """A frozen parameter is a companion too, if it could be unfrozen and averaged. It costs no traffic."""
        if param.requires_grad:
            return True
        data = torch_private.local_tensor(param)
        if subclasses.is_wrapper(data) and (name := subclasses.name_of_values(data)):
            data = getattr(data, name)
        is_plain = type(data) in (Tensor, nn.Parameter) and data.layout == torch.strided and not data.is_inference()
        return is_plain and data.dtype in FLOAT_DTYPES and data.device == self._domain.device and 0 not in data.stride()

    def _on_this_model(self) -> Iterator[RestOfModel]:
        return (rest for rest in _all_rests() if not rest._roots.isdisjoint(self._roots))

    def _buffers_of(self, root: nn.Module) -> Buffers:
        rests, ranks = _all_rests(), self._domain.ranks
        known = (each for rest in rests for each in rest._buffers if each.root() is root and each.ranks == ranks)
        return next(known, None) or Buffers(root, ranks)


def _all_rests() -> Iterator[RestOfModel]:
    return (each for member in members() for each in member.watchers if isinstance(each, RestOfModel))


def _left_alone(ranks: Sequence[int], were_given: bool, roots: Sequence[nn.Module]) -> set[int]:
    return holders.not_shared(roots, (), ranks, were_given) | _wrapped_tensors()


def unshared_tensors(roots: Sequence[nn.Module]) -> Iterator[Tensor]:
    """Those that neither a wrapper nor an optimizer of ours keeps equal on the ranks."""
    served = [root for rest in _all_rests() for root in rest._roots]
    shared = _wrapped_tensors() | set(map(id, tensors_of(served)))
    for member in members():
        shared.update(member.domain.row_of, map(id, member.companion_params))
    return (each for each in tensors_of(roots) if id(each) not in shared)


def _reads_any(root: nn.Module, buffers: Iterable[Tensor]) -> bool:
    tables = map(torch_private.buffer_table, filter(may_read_buffers, root.modules()))
    return not set(map(id, buffers)).isdisjoint(id(buffer) for table in tables for buffer in table.values())


def _wrapped_tensors() -> set[int]:
    return set(map(id, tensors_of(discovery.ddp_wrappers())))


# Another optimizer must not step a parameter of such a model whose gradient nobody averages any more.


class _Trained(NamedTuple):
    owners: list[TensorRef]  # to tensors and modules
    ranks: list[int]
    ranks_were_given: bool
    job: weakref.ref[dist.ProcessGroup | None]

    def parameters(self) -> Iterator[Tensor]:
        owners = [owner() for owner in self.owners] if dist.is_initialized() and self.job() is dist.group.WORLD else []
        loose = [owner for owner in owners if isinstance(owner, Tensor)]
        roots = [owner for owner in owners if isinstance(owner, nn.Module)]
        own = holders.not_shared(roots, loose, self.ranks, self.ranks_were_given)
        own -= holders.replicated_experts(roots, self.ranks)
        return (param for param in (*loose, *(p for root in roots for p in root.parameters())) if id(param) not in own)


_trained: list[_Trained] = []
_checked: weakref.WeakKeyDictionary[Optimizer, set[int]] = weakref.WeakKeyDictionary()  # ids that are none of ours


def check_is_averaged(optimizer: Optimizer, params: Iterable[Tensor]) -> None:
    """Call this before an optimizer that is not ours steps `params`."""
    suspects = {id(param) for param in params if param.grad is not None} if _trained else set()
    suspects.difference_update(_checked.get(optimizer, ()))
    for member in members() if suspects else ():
        suspects.difference_update(map(id, member.reduced_parameters()))
    if not suspects:
        return
    if relying := [param for each in _trained for param in each.parameters() if id(param) in suspects]:
        gc.collect()
    wrapped = _wrapped_tensors() if relying else set()
    for param in (param for param in relying if id(param) not in wrapped):
        raise RuntimeError(
            f"{type(optimizer).__name__} is about to step a parameter of shape {list(param.shape)} whose gradient "
            "nothing averages, so the ranks would drift apart. A fused_dist_adam optimizer did that for this model, "
            "but it is gone, or the parameter is newer. Wrap the model in DistributedDataParallel, or build a new "
            "optimizer of ours for a part of it. To train on each rank apart, train a copy.deepcopy() of the model. An "
            "expert must be in an optimizer of ours, unless you average it yourself and say so with also_reduce"
        )
    _checked.setdefault(optimizer, set()).update(suspects)
