"""One optimizer's working parts, for one set of ranks, devices and dtypes, and the step that runs over them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._platform import torch_private
from .._platform.cuda import is_asynchronous
from ..comm.agreement import Alarm, Problem
from ..errors import warn_caller
from ..gradients.base import Ready
from ..gradients.router import Router
from ..storage.buckets import adopt, has_moved
from ..storage.layout import Fragment
from ..storage.param_info import ParamInfo
from ..storage.sharding import Sharding
from ..update.coefficients import Coefficients, device_digest, digest
from ..update.launches import Plan
from ..weights.gather import ParamSync
from ..weights.overlap import Attachment
from .model_checks import Surroundings


def _same_objects(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Engine:
    def __init__(self, sharding: Sharding, router: Router, gathers: ParamSync, surroundings: Surroundings) -> None:
        self.surroundings = surroundings
        self.sharding = sharding
        self.infos = sharding.infos
        self.topology = sharding.topology
        self.router = router
        self.gathers = gathers
        self.attachment = Attachment(gathers, self.infos)
        self.alarm = Alarm(self.topology, sharding.device, self.infos)
        self.steps_taken = 0  # calls, whether or not they changed anything
        self._coefficients = Coefficients(sharding.device)
        self._plan: tuple[object, Plan] | None = None
        self._members: list[list[Tensor]] = []
        self._params: list[Tensor] = []
        self._addresses: list[int] = []
        self._group_of: tuple[int, ...] = ()
        self._staged: list[ParamInfo] = []
        self._unplaced: list[ParamInfo] = []
        self._amsgrad: list[bool] = []
        self._version = -1
        self._warned: set[str] = set()

    def extend(self, infos: Sequence[ParamInfo], place: bool = True) -> None:
        """Take on validated infos, for the groups that have been added since the last call. It is collective."""
        sharding = self.sharding
        self.attachment.finish()
        sharding.extend(infos)
        if place:
            sharding.place([info for info in infos if info.param.requires_grad])
        self._members = [list(group["params"]) for group in sharding.groups]
        self._amsgrad += [bool(group["amsgrad"]) for group in sharding.groups[len(self._amsgrad) :]]
        self.router.watch(infos)

    def find_change(self) -> int:
        """Return the code of a change to the parameters that these parts cannot follow, if there is one.

        A parameter that merely has new storage is followed there, or if sharded, moved back into its bucket.
        """
        groups = [group["params"] for group in self.sharding.groups]
        if len(groups) != len(self._members) or not all(map(_same_objects, groups, self._members)):
            return Problem.REGROUPED.code()
        self._refresh()
        if not self.topology.is_distributed and list(map(Tensor.data_ptr, self._params)) == self._addresses:
            return 0
        for info in self.infos:
            if info.was_converted():
                return Problem.CONVERTED.code(info.row)
            if not self.topology.is_distributed:
                if not self._follow_storage(info):
                    return Problem.CONVERTED.code(info.row)
            elif has_moved(info):
                self.gathers.wait_for([info.row])
                with torch.no_grad():
                    adopt(info)
        return 0

    def follow_state(self, table: Mapping[Tensor, Any]) -> int:
        """Follow edits of `amsgrad` and of `optimizer.state`, which is `table`. Returns a problem's code."""
        amsgrad = [bool(group["amsgrad"]) for group in self.sharding.groups]
        state = self.sharding.state
        with torch.no_grad():
            problem = state.adopt(table) if state.was_edited(table) else 0
        if amsgrad != self._amsgrad and not problem:
            self._amsgrad = amsgrad
            self.sharding.allocate_state(self.infos)
        return problem

    def step(self, problem: int, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        """`problem` is the code of one that this rank has already found."""
        sharding = self.sharding
        earlier = self.alarm.poll()
        self.attachment.finish()
        gradients = self.router.decide()
        gradients.sync()
        ready = gradients.collect()
        problem = problem or self.router.take_problem() or ready.problem
        skip = None
        if self.topology.is_distributed:
            sample = gradients.sample(ready, self.steps_taken)
            digests = digest(sharding.groups, ready.has_grad), device_digest(sharding.groups, sharding.device)
            skip = self.alarm.share(problem, *digests, sample)
            if gradients.mode != "external":
                self.surroundings.warn_without_ddp()
        else:
            self.alarm.raise_own(problem)
        self.steps_taken += 1
        if problem:  # on a GPU the other ranks go on to a skipped update, and its gathers
            self._gather_unchanged()
            self.alarm.raise_own(problem)
        if found_inf is not None:
            overflow = found_inf.to(sharding.device).reshape(()) != 0
            skip = overflow if skip is None else skip | overflow
        if not any(ready.has_grad):
            if is_asynchronous(sharding.device):  # the host does not know yet whether other ranks have gradients
                self._gather_unchanged()
            self.warn_once(
                "step() found no gradients, and changed nothing. If the model's parameters were replaced after the "
                "optimizer was built, as by load_state_dict(assign=True) or to_empty(), build the optimizer afterwards"
            )
        else:
            self._update(ready, grad_scale, skip)
        gradients.after_step()
        self.alarm.raise_late(earlier)  # only now, since the other ranks may not raise in this step

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn_caller(message)

    def _follow_storage(self, info: ParamInfo) -> bool:
        data = info.data
        if data.data_ptr() == self._addresses[info.row]:
            return True
        if not info.is_dense or data.stride() != info.strides:  # the state is in the old memory order
            return False
        self._addresses[info.row] = data.data_ptr()
        if info.is_placed:
            info.weight = info.flatten(data.detach())
            self.sharding.version += 1
        return True

    def _gather_unchanged(self) -> None:
        for block in reversed(self.sharding.blocks):
            for bucket in range(block.layout.buckets):
                self.gathers.start(block, bucket, self._coefficients.idle(len(self.infos)))
        self.gathers.finish()

    def _update(self, ready: Ready, grad_scale: Tensor | None, skip: Tensor | None) -> None:
        sharding = self.sharding
        if waking := [info for info in self._unplaced if ready.has_grad[info.row]]:
            sharding.place(waking)
        self._refresh()
        plan = self._plan_for(ready)
        sharding.keep_for_graph(plan, sharding.state.steps)
        # The kernels write behind autograd's back.
        torch.autograd.graph.increment_version(list(itertools.compress(self._params, ready.has_grad)))
        scale = ready.scale
        if grad_scale is not None:
            scale = (1 if scale is None else scale) / grad_scale.to(sharding.device).double().reshape(())
        coefficients = plan.narrow(
            self._coefficients.advance(
                sharding.state.steps, sharding.groups, self._group_of, ready.has_grad, scale, skip
            )
        )
        if self.topology.is_distributed:
            self._update_buckets(plan, ready, coefficients)
        else:
            self._update_in_place(plan, ready, coefficients)
        self.gathers.note_versions()

    def _update_buckets(self, plan: Plan, ready: Ready, coefficients: Tensor) -> None:
        for block in reversed(self.sharding.blocks):
            with torch_private.profiled(f"update {block.name}"):
                for bucket in range(block.layout.buckets):
                    plan.run((block, bucket), ready.tensors, coefficients)
                    self.gathers.start(block, bucket, coefficients)
        options = self.sharding.options
        if options.overlap_param_sync and options.capturable:
            self.warn_once(
                "overlap_param_sync=True has no effect with capturable=True: a gather cannot outlast a graph"
            )
        if not options.overlap_param_sync or options.capturable:
            self.gathers.finish()
            return
        if not self.attachment.models:
            self.warn_once("overlap_param_sync=True has no effect until optimizer.attach(model) is called")
        self.attachment.defer()

    def _update_in_place(self, plan: Plan, ready: Ready, coefficients: Tensor) -> None:
        staged = [(info.data, info.unflatten(info.weight)) for info in self._staged if info.weight is not None]
        for data, copy in staged:
            copy.copy_(data)
        with torch_private.profiled("update"):
            plan.run(None, ready.tensors, coefficients)
        for data, copy in staged:
            data.copy_(copy)

    def _plan_for(self, ready: Ready) -> Plan:
        gradients = self.router.decide()
        key = self.sharding.version, gradients.mode, ready.dtypes
        if self._plan is None or self._plan[0] != key:
            self._plan = key, Plan(self.infos, ready.dtypes, self.sharding.backends, self._unit_of, gradients.offset)
        return self._plan[1]

    def _unit_of(self, info: ParamInfo, fragment: Fragment) -> Hashable:
        return (self.sharding.block_of[info.row], fragment.bucket) if self.topology.is_distributed else None

    def _refresh(self) -> None:
        if self._version == self.sharding.version:
            return
        self._version = self.sharding.version
        self._params += [info.data for info in self.infos[len(self._params) :]]
        self._addresses += [info.address for info in self.infos[len(self._addresses) :]]
        self._group_of = tuple(info.group for info in self.infos)
        self._staged = [info for info in self.infos if not info.is_dense]
        self._unplaced = [info for info in self.infos if not info.is_placed]
