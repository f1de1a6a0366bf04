"""Finds out which ranks hold the same values of each parameter, before anything is broadcast or moved.

The first rule that applies decides:

1. Its group's "process_group", or its DTensor placement.
2. DDP is told to ignore it. It stays local, with an ordinary gradient.
3. It looks model-parallel, and the constructor got no group or mesh; or an earlier optimizer has trained it on fewer
   ranks, and the constructor got no group. That raises.
4. It is data-parallel over all of the optimizer's ranks.

See Note [Slices] in state/home.py for what follows from the first two.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from .._platform import discovery, fsdp, process_groups, torch_private
from .._platform.swaps import weight_table
from ..comm import mesh
from ..comm.groups import GroupArguments
from ..comm.topology import Topology
from ..domain import Domain
from ..models import Models
from ..options import read_numbers, require_count
from ..state.param_info import ParamInfo

GROUP_KEYS = ("process_group", "distributed_size")


class Holders(NamedTuple):
    """What the script has said of a parameter that is not simply data-parallel."""

    topology: Topology
    distributed_size: int | None = None
    is_reduced: bool = True


IGNORED = Holders(Topology(), is_reduced=False)


class _Mark(NamedTuple):
    """It outlasts the optimizer that was told, so that no later one overwrites the parameter."""

    ranks: frozenset[int]
    group: weakref.ref[ProcessGroup] | None = None  # None if they were those of a whole optimizer
    distributed_size: int | None = None
    overrules_ignore_list: bool = True


_marks = weight_table()  # by parameter


def check_keys(groups: Iterable[Mapping[str, Any]], ranks: Collection[int] | None) -> None:
    """`ranks` are the optimizer's, if they are known yet."""
    for index, group in enumerate(groups):
        if ignored := (group.keys() & GroupArguments.__dataclass_fields__.keys()) - set(GROUP_KEYS):
            raise ValueError(
                f"group {index} has the key {min(ignored)!r}, which only the constructor takes. Name the ranks that "
                'hold the same values of its parameters as its "process_group", such as mesh.get_group("dp")'
            )
        named, size = _keys_of(group)
        if size is not None:
            require_count(f'the "distributed_size" of group {index}', size)
        if named is None and size is not None:
            raise ValueError(f'group {index} has a "distributed_size" but no "process_group"; give it both or neither')
        if named is not None:
            _check_group(named, ranks, f'the "process_group" of group {index}')


def decide(
    infos: Sequence[ParamInfo],
    groups: Sequence[Mapping[str, Any]],
    arguments: GroupArguments,
    models: Models,
    ranks: Collection[int],
) -> list[Holders | None]:
    """For each parameter, with None for one that all `ranks` hold. It does not communicate."""
    params = [info.param for info in infos]
    roots = models.roots(params)
    ignored, found = left_local(roots, groups, bool(arguments.given)), list[Holders | None]()
    for info in infos:
        if (holders := _named(info, groups[info.group], ranks)) is not None:
            if info.is_dtensor:
                mesh.check_placements(info.param, info.label, set(holders.topology.global_ranks()))
            found.append(holders)
        elif id(info.param) in ignored:
            found.append(IGNORED)
        elif info.is_dtensor and (axes := mesh.expert_groups(info.param, info.label, arguments.device_mesh, ranks)):
            found.append(Holders(Topology(*axes)))
        else:
            if info.is_dtensor:
                mesh.check_placements(info.param, info.label, set(ranks))
            found.append(None)
    shared = [info for info, each in zip(infos, found, strict=True) if each is None]
    if not arguments.given:
        check_data_parallel(shared, models)
    if not arguments.given or arguments.device_mesh is not None:
        _check_none_was_narrower(shared, models, set(ranks))
    slices = [info for info, each in zip(infos, found, strict=True) if each and each.topology.size < len(ranks)]
    for wrapper in models.wrappers(info.param for info in slices):
        check_left_alone(wrapper, slices)
    return found


def check_no_experts(infos: Sequence[ParamInfo], wanted: Sequence[Holders | None], ranks: Collection[int]) -> None:
    for info, each in zip(infos, wanted, strict=True):
        if each and each.is_reduced and each.topology.size < len(ranks):
            raise ValueError(
                f'{info.label} differs between the ranks, so with grad_mode="full" each would find another norm or '
                "overflow in its plain .grad. Drop that option, and read elements with optimizer.full_grad(param)"
            )


def check_data_parallel(infos: Sequence[ParamInfo], models: Models) -> None:
    """Rule 3."""
    if found := next(_model_parallel(infos, models), None):
        _refuse_to_guess(*found)


def _check_none_was_narrower(infos: Sequence[ParamInfo], models: Models, ranks: set[int]) -> None:
    """Under a wrapper, the script has already had them broadcast."""
    for info in infos:
        mark = _marks.get(info.param)
        if mark is not None and not ranks <= mark.ranks and not models.wrappers([info.param]):
            _refuse_to_guess(info, f"has had an optimizer on only the ranks {sorted(mark.ranks)}")


def _refuse_to_guess(info: ParamInfo, reason: str) -> NoReturn:
    raise ValueError(
        f"{info.label} {reason}, so the ranks may hold different values of it. Pass the ranks that hold the same as "
        "process_group to an optimizer of its own: a group of this rank alone keeps it local, and "
        "torch.distributed.group.WORLD averages it over all. For an expert, whose gradient is divided by the number "
        'of all ranks, pass them as the "process_group" of its parameter group'
    )


def is_unmarked(info: ParamInfo, domain: Domain) -> bool:
    """Whether it is taken for data-parallel only by rule 4."""
    return info.home is domain.home and ((mark := _marks.get(info.param)) is None or mark.group is None)


def check_left_alone(wrapper: DistributedDataParallel, slices: Iterable[ParamInfo]) -> None:
    theirs = set(map(id, torch_private.ddp_parameters(wrapper)))
    for info in (info for info in slices if id(info.param) in theirs):
        raise ValueError(
            f"{info.label} differs between the ranks, but DistributedDataParallel gives it the first rank's values. "
            "Drop the wrapper, or before building it pass the names of such parameters to "
            "DistributedDataParallel._set_params_and_buffers_to_ignore_for_model"
        )


def describe(holders: Holders, known: Sequence[object]) -> str:
    """The same on all ranks, if they agree. `known` lists the optimizer's different holders."""
    if not holders.is_reduced:
        return "each rank alone, since DDP ignores it"
    size = f" with distributed_size={holders.distributed_size}" if holders.distributed_size else ""
    return f"further process group {known.index(holders)}, of {holders.topology.size} ranks{size}"


def take_keys(domain: Domain, infos: Sequence[ParamInfo], arguments: GroupArguments) -> None:
    """Move the groups' keys, which must not be saved, into marks. So too the ranks that the constructor was given."""
    groups, is_mesh = domain.groups, arguments.device_mesh is not None
    # A mesh of all ranks does not say that they hold the same: its axes may be those of experts.
    names_holders = domain.ranks_were_given and not (is_mesh and len(domain.ranks) == dist.get_world_size())
    may_overrule = names_holders and domain.topology.is_distributed  # a rank alone is spared the search for its model
    ignored = _ignored_by_ddp(domain.models.roots(info.param for info in infos)) if may_overrule else set()
    for info in infos:
        named, size = _keys_of(groups[info.group])
        if named is not None:
            _marks[info.param] = _Mark(frozenset(dist.get_process_group_ranks(named)), weakref.ref(named), size)
        elif (mark := _marks.get(info.param)) is None or mark.group is None:
            _marks.pop(info.param, None)
            if names_holders:
                overrules = id(info.param) in ignored and info.home.is_reduced  # see `left_local`
                _marks[info.param] = _Mark(frozenset(domain.ranks), overrules_ignore_list=overrules)
    for group in groups:
        for key in GROUP_KEYS:
            group.pop(key, None)


def left_local(roots: Sequence[nn.Module], groups: Sequence[Mapping[str, Any]], were_given: bool) -> set[int]:
    """Rule 2. An optimizer that was given ranks, and no parameters but ignored ones, is there to reduce those."""
    ignored = _ignored_by_ddp(roots)
    return set() if were_given and all(id(p) in ignored for group in groups for p in group["params"]) else ignored


def _ignored_by_ddp(roots: Sequence[nn.Module]) -> set[int]:
    """The ids of the parameters and buffers that a wrapper ignores, or would."""
    ignored = set()
    for module in (module for root in roots for module in root.modules()):
        if names := {_bare_name(name) for name in torch_private.ddp_ignore_list(module)}:
            named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
            ignored |= {id(tensor) for name, tensor in named if _bare_name(name) in names}
    return ignored


def not_shared(
    roots: Sequence[nn.Module], loose: Sequence[Tensor], ranks: Collection[int], were_given: bool
) -> set[int]:
    """The ids of the model's tensors that are marked as differing between `ranks`, or are FSDP2's or Megatron's."""
    peers, by_fsdp = set(ranks), fsdp.sharded_ids() | fsdp.gathered_ids()
    ignored_by_fsdp = fsdp.ignored_ids()

    def is_marked(param: Tensor) -> bool:
        if id(param) in by_fsdp or (torch_private.is_dtensor(param) and mesh.is_split_among(param, peers)):
            return True
        if (mark := _marks.get(param)) is not None:
            return not peers <= mark.ranks
        if id(param) in ignored_by_fsdp or hasattr(param, "main_grad"):  # Megatron's wrapper reduces the latter
            return True
        return not getattr(param, "allreduce", True) or (not were_given and _is_tensor_parallel(param))

    params = [*loose, *(param for root in roots for param in root.parameters())]
    marked = {id(param) for param in params if is_marked(param)}
    for module in (module for root in roots for module in root.modules()) if marked else ():
        if (held := set(map(id, module.parameters()))) and held <= marked:  # an expert's buffers are its own too
            marked.update(id(each) for _, each in module.named_buffers())  # Megatron's wrapper hides `buffers()`
    return marked | (_ignored_by_ddp(roots) - _named_for(params, peers))


def frozen_in_experts(roots: Sequence[nn.Module], ranks: Collection[int]) -> set[int]:
    """The ids of the frozen weights in modules that train nothing but experts. They may be the experts' own too."""
    experts, found = not_shared(roots, (), ranks, were_given=True) - _ignored_by_ddp(roots), set[int]()
    for module in (module for root in roots for module in root.modules()) if experts else ():
        if (trained := {id(param) for param in module.parameters() if param.requires_grad}) and trained <= experts:
            found.update(id(param) for param in module.parameters() if not param.requires_grad)
    return found


def find_experts(roots: Sequence[nn.Module], ranks: Collection[int]) -> dict[int, int]:
    """By id, how many of `ranks` hold each parameter that has been named as an expert, by a group or a mesh axis."""
    found = {}
    for param in (param for root in roots for param in root.parameters()):
        if (mark := _marks.get(param)) is not None and mark.group is not None:
            found[id(param)] = len(mark.ranks.intersection(ranks))
        elif torch_private.is_dtensor(param):
            found[id(param)] = len(ranks) // mesh.count_experts(param, set(ranks))
    return {key: count for key, count in found.items() if count < len(ranks)}


def replicated_experts(roots: Sequence[nn.Module], ranks: Collection[int]) -> set[int]:
    """The ids of those that would drift apart without an optimizer of ours."""
    found = {key for key, count in find_experts(roots, ranks).items() if count > 1}
    return found and found - fsdp.sharded_ids() - _ignored_by_ddp(roots)


def _keys_of(group: Mapping[str, Any]) -> tuple[Any, Any]:
    named, size = map(group.get, GROUP_KEYS)
    return named, read_numbers(size)


def _named_for(params: Iterable[Tensor], ranks: set[int]) -> set[int]:
    marks = ((param, _marks.get(param)) for param in params)
    return {id(param) for param, mark in marks if mark and mark.overrules_ignore_list and ranks == mark.ranks}


def _named(info: ParamInfo, group: Mapping[str, Any], ranks: Collection[int]) -> Holders | None:
    named, size = _keys_of(group)
    if named is None:
        if (mark := _marks.get(info.param)) is None or mark.group is None:
            return None
        named, size = mark.group(), mark.distributed_size
        _check_group(named, ranks, f'the "process_group" that an earlier optimizer was given for {info.label}')
    return Holders(GroupArguments(named).participants(), size)


def _check_group(group: Any, ranks: Collection[int] | None, label: str) -> None:
    if not isinstance(group, ProcessGroup) or group not in process_groups.live_groups():
        raise ValueError(f"{label} is {group!r}, which is no process group of this rank; each rank passes its own")
    if ranks is not None and not set(theirs := dist.get_process_group_ranks(group)) <= set(ranks):
        raise ValueError(
            f"{label} has ranks {theirs}, but the optimizer's are {sorted(ranks)}. Name a group among those, or give "
            "the constructor all ranks whose losses reach these parameters"
        )


def _model_parallel(infos: Sequence[ParamInfo], models: Models) -> Iterator[tuple[ParamInfo, str]]:
    infos = [info for info in infos if (mark := _marks.get(info.param)) is None or mark.group is None]
    for info in infos:
        if _is_tensor_parallel(info.param) or not getattr(info.param, "allreduce", True):
            yield info, "is marked as model-parallel"
    ignored = fsdp.ignored_ids()
    yield from ((info, "is ignored by fully_shard") for info in infos if id(info.param) in ignored)
    staged = {id(param) for module in discovery.pipeline_stage_modules() for param in module.parameters()}
    yield from ((info, "is in a PipelineStage") for info in infos if id(info.param) in staged)
    roots = models.roots(info.param for info in infos)
    held = {id(param) for root in roots for param in root.parameters()}
    if (loose := [info for info in infos if id(info.param) not in held]) and models.script_uses_ddp(roots):
        yield loose[0], "belongs to no module, in a script that leaves its model to DistributedDataParallel"


def _is_tensor_parallel(param: Tensor) -> bool:
    return bool(getattr(param, "tensor_model_parallel", False))


def _bare_name(name: str) -> str:
    return name.replace("_orig_mod.", "").removeprefix(".")
