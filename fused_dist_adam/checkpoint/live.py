"""`full_state` and `state_norms`: the state of a running optimizer, in a form that does not depend on its layout."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from .._platform.torch_private import is_dtensor, outside_dynamo
from ..comm import collectives, mesh
from ..comm.topology import raising_together
from ..engine.step import Engine
from ..state.formats import runs
from ..state.param_info import ParamInfo
from . import loading, tensor_parallel, whole
from .calls import Checkpoints
from .meeting import Together, distinct
from .values import check_representable, check_sign, fingerprint, read, saved_dtype, write

_LEAVING = "full_state().__exit__"  # differs from the entry's, so that ranks in different blocks do not pair up


@contextmanager
def full_state(checkpoints: Checkpoints, param: Tensor) -> Iterator[dict[str, Any]]:
    block = _Block(checkpoints, param)
    try:
        yield block.state
    except Exception as error:
        block.leave(error)
        raise
    block.leave(None)


@torch.no_grad()
def state_norms(
    checkpoints: Checkpoints, parameters: Tensor | Iterable[Tensor] | None
) -> dict[Tensor, dict[str, Tensor]]:
    with checkpoints.together("state_norms") as ranks:
        engine, infos = ranks.engine, _asked_about(ranks, "state_norms", parameters)
        most = max(len(info.rule.moments) for info in engine.infos)
        squares = torch.zeros(len(infos), most, dtype=torch.float64, device=engine.domain.device)
        for index, info in enumerate(infos):
            for column, key in enumerate(() if info.home.topology.replica_rank else engine.domain.moments_of(info)):
                for part in _own_values(info, key):
                    squares[index, column] += torch.linalg.vector_norm(part, dtype=torch.float64).square().to(squares)
        for (
            group
        ) in engine.topology.groups:  # which also adds up the slices of a parameter, as its gradient's norm does
            _sum_over(group, squares, "the state's norms")
        for group in tensor_parallel.split_groups(infos):
            is_inside = set(dist.get_process_group_ranks(group)) <= set(engine.domain.ranks)
            split = [
                index
                for index, info in enumerate(infos)
                if info.is_dtensor and group in mesh.split_groups(info.param) and not (info.is_slice and is_inside)
            ]
            squares[split] = _sum_over(group, squares[split], "the state's norms")
        return {
            info.param: {
                key: norms[column].to(info.device, torch.promote_types(saved_dtype(info, key), torch.float32))
                for column, key in enumerate(engine.domain.moments_of(info))
            }
            for info, norms in zip(infos, squares.sqrt(), strict=True)
        }


class _Block:
    """One `with optimizer.full_state(param)`. It finds edits by their digests, so it holds no second copy."""

    @outside_dynamo
    def __init__(self, checkpoints: Checkpoints, param: Tensor) -> None:
        self._checkpoints = checkpoints
        with checkpoints.together("full_state") as ranks, torch.inference_mode(False), torch.no_grad():
            engine, (info,) = ranks.engine, _asked_about(ranks, "full_state", [param])
            self._engine, self._info = engine, info
            self.state: dict[str, Any] = {"step": engine.domain.state.steps[info.row].to("cpu", copy=True)}
            self.state |= {
                key: whole.own_value(info, key, {}).to(info.device) for key in engine.domain.moments_of(info)
            }
            self._given = {key: fingerprint(value) for key, value in self.state.items()}
            self._stored = self._stored_digests()

    @outside_dynamo
    def leave(self, error: Exception | None) -> None:
        """Write the edits back, if no rank has an `error` from its block and all made the same valid ones."""
        info = self._info
        with self._checkpoints.together(_LEAVING) as (engine, groups, device, _):
            failure = None if error is None or not groups else f"rank {dist.get_rank()} raised {error!r}"
            failures = list(filter(None, distinct(failure, groups, device)))
            if error is not None:
                return
            if failures:
                raise RuntimeError(f"{failures[0]} inside full_state() of {info.label}, so no rank's edits were kept")
            with torch.inference_mode(False), torch.no_grad(), raising_together(groups, device):
                edits, digests = self._edits(engine)
            verdicts = [(len(distinct(digests, _groups_with_copies(engine, info), device)) > 1, bool(edits))]
            if info.is_slice:  # each has edits of its own
                verdicts = distinct(verdicts[0], groups, device)
            if any(differ for differ, _ in verdicts):
                raise ValueError(
                    f"the ranks made different edits inside full_state() of {info.label}, so none was kept. Each rank "
                    "stores a part of the result: make the same edit on all, with the same seed if it is random"
                )
            if any(has_edits for _, has_edits in verdicts):
                engine.integrity.changing = "full_state()"  # see Note [Interruptions]
                with torch.inference_mode(False), torch.no_grad():
                    self._write(engine, edits)
                engine.integrity.changing = None

    def _edits(self, engine: Engine) -> tuple[dict[str, Tensor], dict[str, bytes]]:
        """The values that differ from those handed out, and their digests. It raises for a bad one."""
        info = self._info
        if self.state.keys() != self._given.keys():
            raise ValueError(
                f"full_state() of {info.label} must keep the keys {list(self._given)}, but has {list(self.state)}. "
                "To reset a value, zero it; keep values of your own in optimizer.state[param]"
            )
        edits, digests = {}, {}
        for key, given in self._given.items():
            label = f"full_state()'s {key!r} of {info.label}"
            value = _as_stored(info, key, label, self.state[key])
            if (digest := fingerprint(value)) != given:
                check_sign(info.rule, key, label, [value])
                edits[key], digests[key] = value, digest
        if edits.keys() - {"step"}:
            moments = {key: edits.get(key, self.state[key]) for key in engine.domain.moments_of(info)}
            check_representable(info, loading.own_parts(info, moments))
        if edits and not info.param.is_floating_point():
            raise ValueError(f"{info.label} holds integers and is never trained, so its state cannot be edited")
        if edits and (engine is not self._engine or self._stored_digests() != self._stored):
            raise RuntimeError(
                f"the optimizer's own state of {info.label} changed inside full_state(), and the edits would undo "
                "that. Step, load and edit optimizer.state outside the block"
            )
        return edits, digests

    def _write(self, engine: Engine, edits: dict[str, Tensor]) -> None:
        info, domain = self._info, engine.domain
        domain.place([info])  # a frozen parameter has had no state so far
        if "step" in edits:
            domain.state.steps[info.row] = edits.pop("step")
        write(info, {key: loading.fragments_of(info, value) for key, value in edits.items()})
        self._checkpoints.note_edit()

    def _stored_digests(self) -> list[bytes]:
        info = self._info
        moments = [tensor for key, tensor in info.state.items() if info.formats.holding(key) is info.formats.moments]
        return list(map(fingerprint, [self._engine.domain.state.steps[info.row], *moments]))


def _asked_about(ranks: Together, method: str, parameters: Tensor | Iterable[Tensor] | None) -> list[ParamInfo]:
    """Check that all ranks ask about the same parameters."""
    engine, holders, device, _ = ranks
    with raising_together(holders, device):
        infos = [engine.infos[row] for row in sorted(engine.rows_of(parameters))]
        if method == "full_state":
            tensor_parallel.origin(infos[0])  # raises for a DTensor whose parts cannot be put back
    rows = distinct([info.row for info in infos], engine.domain.peer_groups, device)
    shapes = [tuple(info.param.shape) for info in infos if info.is_dtensor]
    # Tensor-parallel ranks need to agree only on the DTensors.
    verdicts = distinct((len(rows), shapes), holders, device)
    if verdicts != [(1, shapes)]:
        raise ValueError(f"the ranks passed different parameters to {method}(); pass the same on all")
    return infos


def _groups_with_copies(engine: Engine, info: ParamInfo) -> list[ProcessGroup]:
    """The groups whose ranks see the same whole state of a parameter."""
    param: Any = info.param
    axes = param.device_mesh.get_all_groups() if info.is_dtensor else []
    others = engine.domain.mesh_groups or tensor_parallel.split_groups(engine.infos)
    return info.home.topology.groups + [group for group in others if group in axes]


def _own_values(info: ParamInfo, key: str) -> Iterator[Tensor]:
    """This rank's part of a moment, decoded, in runs that are short enough to convert to fp64."""
    for fragment, stored in zip(info.fragments, info.fragment_states(), strict=True):
        if info.formats.holding(key).is_plain:
            values = stored[key]
        else:
            values = next(iter(stored.values())).new_empty(fragment.numel, dtype=saved_dtype(info, key))
            read(info, key, fragment, stored, values, {})
        yield from (values[run] for run in runs(fragment.numel, info.device))


def _sum_over(group: ProcessGroup | None, tensor: Tensor, label: str) -> Tensor:
    if group is not None and tensor.numel():
        collectives.all_reduce(tensor, dist.ReduceOp.SUM, group, label).wait()
    return tensor


def _as_stored(info: ParamInfo, key: str, label: str, value: Any) -> Tensor:
    """What a script has left under `key`, in the type in which it was handed out."""
    if key == "step":
        return torch.tensor(loading.step_count(label, value), dtype=torch.float32, device="cpu")
    if not isinstance(value, Tensor) or is_dtensor(value) or value.is_meta or value.layout != torch.strided:
        raise ValueError(f"{label} must stay a plain, dense tensor, but is a {type(value).__name__}; edit it in place")
    if value.shape != info.param.shape or not value.is_floating_point():
        raise ValueError(
            f"{label} must hold floats of the parameter's shape {list(info.param.shape)}, but is {value.dtype} of "
            f"shape {list(value.shape)}"
        )
    return value.detach().to(saved_dtype(info, key))
