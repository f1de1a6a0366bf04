"""One optimizer's working parts, for one set of ranks, devices and dtypes, and the step that runs over them."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .._platform.cuda import is_asynchronous, is_capturing
from ..comm.agreement import Agreement
from ..domain import Domain
from ..errors import RESTART, SharedError, Warnings, warn_caller
from ..gradients.base import Gradients, Ready
from ..guards.changes import Changes
from ..guards.model_checks import ModelChecks
from ..rules.adam import Coefficients, Settings
from ..rules.launches import Launches
from ..runtime.gather import Gathers
from ..runtime.overlap import GatherOverlap
from ..state.param_info import ParamInfo
from . import also_reduce
from .integrity import Integrity
from .resizing import Resizing
from .router import Router


class Engine:
    def __init__(self, domain: Domain, router: Router, gathers: Gathers, model_checks: ModelChecks) -> None:
        self.domain = domain
        self.infos = domain.infos
        self.topology = domain.topology
        self.router = router
        self.gathers = gathers
        self.model_checks = model_checks
        self.overlap = GatherOverlap(gathers, self.infos)
        self.changes = Changes(domain, gathers)
        self.agreement = Agreement(self.topology, domain.device, self.infos)
        self.warnings = Warnings()
        self.integrity = Integrity()
        self.name = self.topology.broadcast_object(secrets.token_hex(8))  # the same on all ranks, and new in each job
        if self.topology.is_distributed:
            also_reduce.check(domain, router.also_reduce)
        self.resizing = Resizing(domain, self.name)
        router.before_choosing = self.resizing.follow_at_first_gradient
        self.steps_taken = 0  # calls, whether or not they changed anything
        self._coefficients = Coefficients(domain.device)
        self._bound_to: object = None
        self._group_of: tuple[int, ...] = ()
        self._unplaced: list[ParamInfo] = []  # frozen parameters that have never had a gradient

    def extend(self, infos: Sequence[ParamInfo], place: bool = True) -> None:
        """Take on validated parameters, of the groups that have been added since the last call. It is collective."""
        self.overlap.finish()
        if self.router.also_reduce and not self.infos:
            also_reduce.broadcast(self.domain, self.router.also_reduce)
        self.domain.extend(infos)
        if place:
            self.domain.place([info for info in infos if info.param.requires_grad])
        self._group_of += tuple(info.group for info in infos)
        self.changes.extend()
        self.router.watch(infos)

    def rows_of(self, parameters: Tensor | Iterable[Tensor] | None) -> Sequence[int]:
        if parameters is None:
            return range(len(self.infos))
        wanted = dict.fromkeys(map(id, [parameters] if isinstance(parameters, Tensor) else parameters))
        if not wanted.keys() <= self.domain.row_of.keys():
            raise ValueError(
                "a tensor was passed that is not among this optimizer's parameters; leave it out. To clip the "
                "parameters of several optimizers together, use torch.nn.utils.clip_grad_norm_"
            )
        return [self.domain.row_of[key] for key in wanted]

    def step(self, problem: int, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        """`problem` is the code of one that this rank has already found. The other two come from a `GradScaler`."""
        self._check_last_call_ended()
        earlier = self.agreement.poll()
        self.overlap.finish()
        gradients = self.router.decide()
        gradients.sync(assigned=self.router.may_inherit_gradients)
        ready = gradients.collect()
        settings = Settings(self.domain.groups)
        skip = self._agree(problem or self.router.take_problem() or ready.problem, gradients, ready, settings)
        if found_inf is not None:
            overflow = found_inf.to(self.domain.device).reshape(()) != 0
            skip = overflow if skip is None else skip | overflow
        if any(ready.has_grad):
            self._update(gradients, ready, settings, grad_scale, skip)
            self._finish_gathers()
            self.changes.update_mirrors()
        elif is_asynchronous(self.domain.device):  # the host does not know yet whether other ranks have gradients
            self._gather_unchanged()
        gradients.after_step()
        self._mark(None)
        self._warn_of_idle_options(any(ready.has_grad))
        self.domain.steady.end_step(self.steps_taken)
        self.agreement.raise_late(earlier)  # only now, since the other ranks may not raise in this step

    def _mark(self, call: str | None) -> None:
        """See Note [Interruptions]."""
        self.integrity.changing = call
        self.integrity.is_exchanging = call is not None and self.topology.is_distributed

    def _check_last_call_ended(self) -> None:
        integrity = self.integrity
        if self.topology.is_distributed and (integrity.is_exchanging or integrity.changing):
            fix = RESTART if integrity.is_exchanging else "Load a checkpoint again"
            raise RuntimeError(f"{integrity.changing or 'a checkpoint call'} was interrupted on this rank. {fix}")
        if integrity.changing:  # torch would go on too
            warn_caller(f"{integrity.changing} was interrupted, so the state may be part old and part new")

    def _agree(self, problem: int, gradients: Gradients, ready: Ready, settings: Settings) -> Tensor | None:
        """Raise if this rank knows of a problem. On a GPU, returns whether another has one, which skips the update."""
        if not self.topology.is_distributed:
            self.agreement.raise_own(problem)
            self.steps_taken += 1
            return None
        digests = settings.digest(ready.has_grad), settings.device_digest(self.domain.device)
        sample = gradients.sample(ready, self.steps_taken)
        if gradients.mode != "external" and not self.router.has_taken_over:
            self.model_checks.warn_without_ddp()
        self._mark("step()")  # from here on, other ranks may complete this step
        try:
            skip = self.agreement.share(problem, *digests, sample)
        except SharedError:
            self._mark(None)
            raise
        self.steps_taken += 1
        if problem:  # on a GPU the other ranks go on to a skipped update, and its gathers
            self._gather_unchanged()
            self._mark(None)
            self.agreement.raise_own(problem)
        return skip

    def _update(
        self, gradients: Gradients, ready: Ready, settings: Settings, grad_scale: Tensor | None, skip: Tensor | None
    ) -> None:
        launches, steps = self._bound_launches(gradients, ready), self.domain.state.steps
        self.domain.keep_for_graph(launches, steps)
        weights = self.changes.weights()
        # The kernels write behind autograd's back.
        torch.autograd.graph.increment_version(
            weights if all(ready.has_grad) else list(itertools.compress(weights, ready.has_grad))
        )
        scale = ready.scale
        if grad_scale is not None:
            scale = (1 if scale is None else scale) / grad_scale.to(self.domain.device).double().reshape(())
        if not is_capturing(self.domain.device):  # a capture that is refused has changed nothing
            self._mark("step()")
        coefficients = launches.narrow(
            self._coefficients.advance(steps, settings, self._group_of, ready.has_grad, scale, skip)
        )
        for batch in launches.batches:
            batch.update(ready.tensors, coefficients)
            self.gathers.start(batch.messages, coefficients)
        if launches.is_staged:
            self.domain.state.finish_copies_if_held()

    def _bound_launches(self, gradients: Gradients, ready: Ready) -> Launches:
        domain = self.domain
        domain.place([info for info in self._unplaced if ready.has_grad[info.row]])
        launches = domain.state.launches
        if not isinstance(launches, Launches) or self._bound_to != self._launch_key(gradients, ready):
            domain.steady.left_for("the update's tables")
            launches = domain.state.launches = None  # their staging buffers go before new ones are allocated
            domain.place([info for info in self.infos if ready.has_grad[info.row]])
            self._unplaced = [info for info in self.infos if not info.is_placed]
            launches = domain.state.launches = Launches(domain, ready.dtypes, gradients.offset)
            self._bound_to = self._launch_key(gradients, ready)
        return launches

    def _launch_key(self, gradients: Gradients, ready: Ready) -> object:
        return self.domain.version, self.domain.placement.reorderings, gradients.mode, ready.dtypes

    def _finish_gathers(self) -> None:
        if self.gathers.may_outlast_step and self.gathers.pending:
            self.overlap.defer()
        else:
            self.gathers.finish()

    def _warn_of_idle_options(self, had_gradients: bool) -> None:
        options = self.domain.options
        if not had_gradients:
            self.warnings.once(
                "step() found no gradients, and changed nothing. If the model's parameters were replaced after the "
                "optimizer was built, as by fully_shard(), load_state_dict(assign=True) or to_empty(), build the "
                "optimizer afterwards"
            )
            return
        if self.router.was_handed_back:
            self.warnings.once(
                'grad_mode="sharded" has ended, since another optimizer has stepped the same parameters and needs '
                "whole gradients. DistributedDataParallel reduces them again; build a new optimizer to shard them"
            )
        elif options.shard_accumulation and self.topology.is_distributed and not self.router.has_taken_over:
            self.warnings.once(
                "shard_accumulation=True has no effect without a DistributedDataParallel wrapper; to reduce each "
                "microbatch, leave out optimizer.no_sync()"
            )
        if self.domain.state.memory.on_host:
            self._warn_of_needless_copies()
        if options.overlap_param_sync and self.topology.is_distributed:
            if options.capturable:
                self.warnings.once(
                    "overlap_param_sync=True has no effect with capturable=True: a gather cannot outlast a graph"
                )
            elif not self.overlap.models:
                self.warnings.once("overlap_param_sync=True has no effect until you pass model= or call attach(model)")

    def _warn_of_needless_copies(self) -> None:
        if not self.domain.options.offload_state:
            self.warnings.once(
                "step() was called after offload(), so it copies the state to the device and back, which is right but "
                "slow. Call reload() first, or pass offload_state=True if the state is meant to stay on the host"
            )
        elif not is_asynchronous(self.domain.device):
            self.warnings.once(
                f"offload_state=True saves no memory for parameters on {self.domain.device}, and costs two copies of "
                "the state in each step. It is for parameters on a GPU"
            )

    def _gather_unchanged(self) -> None:
        """Take part in the gathers of a step that changes nothing."""
        idle = self._coefficients.idle(len(self.infos))
        for batch in self.domain.placement.batches(()):
            self.gathers.start(batch.messages, idle)
        self.gathers.finish()
