"""The step, and the parts of one optimizer that it uses. They are built for one set of ranks, devices and dtypes.

Note [Interruptions]
--------------------
A signal or an exception can land between any two lines, on each rank at another point. So every call that changes the
state sets a mark before its first change and clears it after its last, and a checkpoint is refused while it is set.
Backward changes no state, so a checkpoint after an interrupted one is good. But the ranks are then at different points
in their collectives, and the checkpoint's own would pair up with the wrong ones. It therefore compares the ranks'
positions through the store, and if they differ it uses new connections (checkpoint/meeting.py).

Signals need not cost a checkpoint, since their handlers wait for the end of `step()` (_platform/signals.py). But a rank
that got its signal just before the step is in its handler already, and may be waiting there for the others to save.
Those then get no further than the agreement, which changes nothing. They run their handlers from that wait, and all
ranks save the step before.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from .._platform.cuda import is_capturing
from ..comm.agreement import Agreement
from ..domain import Domain
from ..errors import RESTART, SharedError, Warnings
from ..gradients.base import Gradients, Ready
from ..guards import model_checks
from ..guards.changes import Changes
from ..guards.training_loop import warn_of_idle_options
from ..rules.settings import Settings
from ..runtime.gather import Gathers
from ..runtime.overlap import GatherOverlap
from ..runtime.update import Updater
from ..state.param_info import ParamInfo
from . import validate
from .rest_of_model import Survey
from .router import Router

_CHECKED_STEPS = 3  # a `GradScaler` often skips the first ones


class Engine:
    def __init__(self, domain: Domain, router: Router, gathers: Gathers) -> None:
        self.domain = domain
        self.infos = domain.infos
        self.topology = domain.topology
        self.router = router
        self.gathers = gathers
        self.overlap = GatherOverlap(gathers, self.infos)
        self.changes = Changes(domain, gathers)
        self.agreement = Agreement(self.topology, domain.hosts, domain.device, self.infos)
        self.warnings = Warnings()
        self.integrity = integrity = Integrity()
        router.was_interrupted = lambda: integrity.is_exchanging
        if self.topology.is_distributed:
            validate.check_companions(self.topology, domain.ranks, router.also_reduce)
        self.steps_taken = 0  # calls, whether or not they changed anything
        self._updater = Updater(domain, gathers)

    def __del__(self) -> None:
        self.router.drop()

    def extend(self, infos: Sequence[ParamInfo], survey: Survey | None, place: bool) -> None:
        """Take on validated parameters, of the groups that have been added since the last call. It is collective."""
        self.domain.extend(infos)
        if place:
            self.domain.place([info for info in infos if info.param.requires_grad])
        self.changes.extend()
        self.router.admit(infos, survey)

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

    def step(self, problem: int, loss_scale: Tensor | None, found_inf: Tensor | None) -> None:
        """`problem` is the code of one that this rank has already found. The other two come from a `GradScaler`."""
        self._check_last_call_ended()
        earlier = self.agreement.poll()
        self.overlap.finish()
        gradients, ready = self._finish_reduction()
        settings = Settings(self.domain.groups)
        skip = self._agree(problem, gradients, ready, settings, found_inf)
        if any(ready.has_grad) or self.domain.rows_of_slices:  # other ranks' slices may have gradients
            launches = self._updater.prepare(gradients, ready, self.changes.weights())
            self._mark_as_changing()
            self._updater.run(launches, ready, settings, loss_scale, skip)
            self.overlap.end_step()
            self.changes.update_mirrors()
        gradients.after_step()
        self.router.after_step()
        self._mark_as_whole()
        self._report(any(ready.has_grad))
        self.agreement.raise_late(earlier)  # only now, since the other ranks may not raise in this step

    def _finish_reduction(self) -> tuple[Gradients, Ready]:
        if self.router.has_lost_its_ranks:
            raise RuntimeError(
                "this optimizer's process group has been destroyed, and this rank holds only a part of its state. To "
                "train on, save state_dict() before destroy_process_group(), and load it into a new optimizer"
            )
        gradients = self.router.decide()
        self.router.sync_for_step(gradients)
        return gradients, gradients.collect()

    def _agree(
        self, problem: int, gradients: Gradients, ready: Ready, settings: Settings, found_inf: Tensor | None
    ) -> Tensor | None:
        """Raise if a rank has a problem. Returns whether to skip the update, if only the device can know that."""
        problem, skip = problem or self.router.take_problem() or ready.problem, None
        if self.steps_taken < _CHECKED_STEPS and not problem:
            problem = model_checks.compare_across_tensor_parallel(self.domain, gradients)
        if self.steps_taken < _CHECKED_STEPS or not any(ready.has_grad):
            problem = problem or model_checks.look_for_replaced(self.domain, ready)
        if self.topology.is_distributed:
            has_grad = ready.has_grad
            if self.domain.rows_of_slices:
                has_grad = tuple(map(has_grad.__getitem__, self.domain.shared_rows))
            digests = settings.digest(has_grad), settings.device_digest(self.domain.device)
            fingerprint = gradients.fingerprint(ready, self.steps_taken)
            counts = gradients.count_launches() if any(has_grad) else (0, 0)
            self.integrity.is_agreeing = self.integrity.is_exchanging = True
            try:
                skip = self.agreement.share(problem, self.domain.device_problem, *digests, fingerprint, counts)
            except SharedError:
                self._mark_as_whole()
                raise
            self._mark_as_changing()
        self.agreement.raise_own(problem)
        self.steps_taken += 1
        if found_inf is None:
            return skip
        overflow = found_inf.to(self.domain.device).reshape(()) != 0
        return overflow if skip is None else skip | overflow

    def _mark_as_changing(self) -> None:
        """See Note [Interruptions]. In one process, a capture that is refused midway has changed nothing."""
        if self.topology.is_distributed or not is_capturing(self.domain.device):
            self.integrity.changing, self.integrity.is_exchanging = "step()", self.topology.is_distributed

    def _mark_as_whole(self) -> None:
        self.integrity.changing, self.integrity.is_agreeing, self.integrity.is_exchanging = None, False, False

    def _check_last_call_ended(self) -> None:
        integrity = self.integrity
        call = integrity.changing or ("step()" if integrity.is_agreeing else "a checkpoint call")
        if self.topology.is_distributed and integrity.is_exchanging:
            raise RuntimeError(f"{call} was interrupted on this rank. {RESTART}")
        if integrity.changing:
            raise RuntimeError(
                f"{call} was interrupted, so the optimizer's state may be part old and part new. Load a checkpoint of "
                "the model and the optimizer. For a sharded checkpoint, build a new optimizer to load into"
            )

    def _report(self, had_gradients: bool) -> None:
        if had_gradients:
            router, is_attached = self.router, bool(self.overlap.models)
            warn_of_idle_options(self.domain, self.warnings, router.has_taken_over, router.was_handed_back, is_attached)
        self.domain.steady.end_step(self.steps_taken)


class Integrity:
    """Whether the state is that of a whole step, and whether the ranks can still talk. See Note [Interruptions]."""

    def __init__(self) -> None:
        self.changing: str | None = None  # the call that is changing the state, or that was interrupted while it did
        self.is_exchanging = False  # the same for a call's collectives
        self.is_agreeing = False  # this rank has joined a step, which the others may complete without hearing from it

    def patience(self) -> float:
        """The seconds for which a wait in `step()` may hold back a handler. Half a step is worth waiting for."""
        return 10.0 if self.changing else 1.0

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        """For collectives outside training. The errors that all ranks raise together leave them in step."""
        was_broken, self.is_exchanging = self.is_exchanging, True
        try:
            yield
        except Exception as error:
            if type(error) in (RuntimeError, SharedError, ValueError, TypeError):
                self.is_exchanging = was_broken
            raise
        self.is_exchanging = was_broken
