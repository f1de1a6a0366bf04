"""The private torch calls that FSDP2 and its DTensors need."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor

_LOCAL = itertools.repeat("_local_tensor")
_placements = attrgetter("_spec.placements")


def sharded_ids() -> set[int]:
    """The ids of all parameters that `fully_shard` has sharded in this process."""
    return {id(_sharded_param(group, record)) for group in _groups() for record in group.fsdp_params}


def gathered_ids() -> set[int]:
    """The ids of the whole copies that stand in for those parameters from a forward until the next reshard."""
    records = (record for group in _groups() for record in group.fsdp_params)
    return {id(record._unsharded_param) for record in records if hasattr(record, "_unsharded_param")}


def ignored_ids() -> set[int]:
    """The ids of the parameters inside its modules that it has been told to leave to each rank."""
    held = {id(param) for module in _modules() for param in module.parameters()}
    return held and held - sharded_ids() - gathered_ids()


def unreduced_ids() -> set[int]:
    """The ids of the sharded parameters whose gradients FSDP2 has been told to hold back, and still does."""
    return {
        id(_sharded_param(group, record))
        for group in _groups()
        for record in group.fsdp_params
        if group._partial_reduce_output is not None
        or record.unsharded_accumulated_grad is not None
        or getattr(vars(record).get("_unsharded_param"), "grad", None) is not None
    }


def local_tensors(tensors: Sequence[Any]) -> list[Any]:
    """This rank's part of each DTensor, and anything else as it is. No Python code runs for each."""
    return list(map(getattr, tensors, _LOCAL, tensors))


def placements(tensors: Iterator[Any]) -> list[Any] | None:
    """Those of each DTensor, or None if one is not a DTensor. No Python code runs for each."""
    try:
        return list(map(_placements, tensors))
    except AttributeError:
        return None


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """Counts that rise with each edit in place."""
    return list(map(attrgetter("_version"), tensors))


def split_factor(placement: Any) -> int:
    """1 for `Shard`. FSDP2 cuts what tensor parallelism has already cut into this many parts, and records that here."""
    from torch.distributed.tensor import Shard

    return 1 if type(placement) is Shard else int(placement.split_factor)


def spread_like(param: Any, local: Tensor) -> Tensor:
    """A DTensor on the memory of `local`, cut as `param` is. `from_local` would move it to the mesh's device."""
    spec = dataclasses.replace(param._spec, tensor_meta=param._spec.tensor_meta._replace(dtype=local.dtype))
    from torch.distributed.tensor import DTensor

    return DTensor(local, spec, requires_grad=False)


def _sharded_param(group: Any, record: Any) -> Any:
    """At its first forward, FSDP2 takes whichever parameter the module has then. `from_pretrained` puts in new ones."""
    if group._reset_sharded_params:
        return record.sharded_param
    return getattr(record._module_info.module, record._module_info.param_name, None)


def _modules() -> list[Any]:
    """Torch lists them, so nothing is searched for."""
    from torch.distributed import _composable_state, fsdp

    return [module for module in list(_composable_state._module_state_mapping) if isinstance(module, fsdp.FSDPModule)]


def _groups() -> Iterator[Any]:
    """FSDP2 keeps groups with a record of each parameter."""
    for module in _modules():
        state = module._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        yield from filter(None, groups)
