"""What every sharded optimizer does, whatever its update rules. Each method hands its call to the part that does it."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim.optimizer import Optimizer

from .._platform import fsdp
from .._platform.cuda import is_capturing
from .._platform.signals import HeldSignals
from .._platform.torch_private import as_plain_tensors, in_backward, is_profiling, outside_dynamo, profiled
from ..checkpoint import live, schema
from ..checkpoint.calls import Checkpoints
from ..comm.groups import GroupArguments
from ..ddp.takeover import check_takeover_of
from ..engine import build, holders, memory, validate
from ..engine.lifecycle import Lifecycle
from ..engine.step import Engine
from ..errors import Problem
from ..gradients.base import Gradients
from ..gradients.norms import total_norm
from ..migrations import pickles
from ..options import Options, read_group, require_flag
from ..rules import rule_of

_GROUP_KEYWORDS = tuple(GroupArguments.__dataclass_fields__)
_OPTION_KEYWORDS = tuple(name for name in Options.__dataclass_fields__ if name != "low_bit")
KEYWORDS = ("model", "also_reduce", *_GROUP_KEYWORDS, *_OPTION_KEYWORDS)  # of all classes; see `DistributedFusedAdam`


class ShardedOptimizer(Optimizer):
    """A subclass's constructor calls `_construct`. Each parameter group names its update rule; see rules/."""

    _standalone = False  # ignore torch.distributed, for a subclass that does its own communication
    _always_shard = False  # use buckets and collectives even in a group of one, to test them on one GPU
    _low_bit = False  # 8-bit moments and 24-bit master weights
    _clips_all = False  # `clip_grad_norm` scales every gradient, whichever ones it takes the norm of
    _fixed_settings: Mapping[str, Any] = {}  # of each group, whatever a checkpoint says
    _also_reduce: Sequence[Tensor] | None = ()  # each engine's `Router` reads it. It is not pickled

    @property
    def backend(self) -> str:
        """The kernels in use: "triton", "cuda", "cpu" or "torch"."""
        return self._engine.domain.backends.name

    @property
    def distributed_size(self) -> int:
        """The number of ranks that share one copy of the state."""
        return self._engine.topology.shards

    def parameters(self) -> Iterator[Tensor]:
        """The parameters of all groups."""
        return (param for group in self.param_groups for param in group["params"])

    # Training

    @outside_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights. All ranks call it. Gradients stay as they are."""
        loss = self._call(closure)
        self._step(vars(self).get("found_inf"))
        return loss

    @outside_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, as in torch. `model.zero_grad()` works too."""
        router = self._engine.router
        router.reclaim()
        gradients = router.so_far()
        gradients.before_zeroing()
        router.note_zeroing()  # also on a rank that has never had a gradient
        if set_to_none and not is_profiling():  # torch's loop also reads each gradient, and opens a profiler range
            with as_plain_tensors():  # see Note [Early uses] in runtime/gather.py
                for group in self.param_groups:
                    for param in group["params"]:
                        param.grad = None
        else:
            super().zero_grad(set_to_none)
        gradients.after_zeroing()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, as in torch. All ranks call it, and get the first rank's weights."""
        if isinstance(param_group, dict) and param_group.keys() & holders.GROUP_KEYS:
            param_group = dict(param_group)  # those keys are about to be taken out
        if hasattr(self, "_lifecycle"):  # Lightning Fabric's wrapper is a subclass that forwards attributes
            engine, recipe = self._lifecycle.checked(), self._lifecycle.recipe
            build.add_group(engine, recipe, lambda: self._append_group(param_group))
            self._checkpoints.mark_groups()
        else:  # torch's constructor is calling
            self._append_group(param_group)

    @contextmanager
    def no_sync(self, greedy_grad_copy: bool = False) -> Iterator[None]:
        """Backward passes inside this context accumulate on each rank, and do not communicate.

        Sharded gradients accumulate in fp32, which is what Apex's `greedy_grad_copy` asks for. Plain ones accumulate
        in `.grad`, in its own type.
        """
        router = self._engine.router
        with router.not_syncing():
            yield
        if self._engine.domain.is_presharded:
            self._engine.warnings.once(
                "optimizer.no_sync() has no effect, since FSDP2 reduces these gradients; use the model's "
                "set_requires_gradient_sync(False) for all but the last backward of a step"
            )
        if self._engine.topology.is_distributed and router.chosen is not None and router.chosen.mode == "external":
            self._engine.warnings.once(
                "optimizer.no_sync() has no effect, since the optimizer does not reduce these gradients; use the "
                "no_sync() of the wrapper that does"
            )

    @outside_dynamo
    def grad_sync(self) -> None:
        """Reduce the gradients that `no_sync` held back or that were assigned to `.grad`. All ranks call it."""
        self._flush_gradients()
        engine = self._lifecycle.current()
        if engine.domain.is_presharded and not fsdp.unreduced_ids().isdisjoint(engine.domain.row_of):
            raise RuntimeError(
                "grad_sync() cannot reduce the gradients that FSDP2 holds back. Before the last backward of a step, "
                "call the model's set_requires_gradient_sync(True), and let that backward reach every module"
            )
        engine.router.choose().sync(assigned=True)

    def attach(self, model: nn.Module) -> None:
        """Make `model` wait for each weight when it needs it, so that `overlap_param_sync` can take effect."""
        self._lifecycle.current().overlap.add(model)

    def param_sync(self) -> None:
        """Wait for the all-gathers that `overlap_param_sync` left running."""
        self._engine.overlap.finish()

    # Gradients and memory

    @outside_dynamo
    def grad_norm(
        self,
        parameters: Tensor | Iterable[Tensor] | None = None,
        norm_type: float = 2.0,
        force: bool = False,
        *,
        across: ProcessGroup | None = None,
    ) -> Tensor:
        """Return the norm of the reduced gradients, as a 0-dim fp32 tensor.

        Args:
            parameters: Default: all.
            norm_type: 2 or inf.
            force: For Apex's scripts. The norm is never out of date.
            across: Ranks that hold other parameters of the model, such as pipeline stages.
        """
        return self._norm(self._lifecycle.current().rows_of(parameters), norm_type, across).float()

    @outside_dynamo
    def clip_grad_norm(
        self,
        max_norm: float,
        parameters: Tensor | Iterable[Tensor] | None = None,
        norm_type: float = 2.0,
        *,
        across: ProcessGroup | None = None,
    ) -> Tensor:
        """Make the next step scale the gradients down to `max_norm`, and return their `grad_norm` before that.

        With `parameters`, the norm is theirs. `DistributedFusedAdam` then scales all gradients, as Apex does. The
        classes with torch's names scale only those, as torch does.
        """
        if not isinstance(max_norm, Tensor) and not float(max_norm) >= 0:
            raise ValueError(f"max_norm={max_norm} must not be negative")
        rows = self._lifecycle.current().rows_of(parameters)
        norm = self._norm(rows, norm_type, across)
        if self._clips_all:
            rows = self._engine.rows_of(None)
        self._engine.router.decide().clip(rows, (max_norm / (norm + 1e-6)).clamp(max=1))
        return norm.float()

    @outside_dynamo
    def full_grad(self, param: Tensor) -> Tensor | None:
        """Return a copy of the whole reduced gradient of `param`, or None if it has none. All ranks call it."""
        (row,) = self._lifecycle.current().rows_of([param])
        gradients, info = self._synced_gradients(), self._engine.infos[row]
        with torch.no_grad():
            whole = gradients.whole(row)
        return None if whole is None else info.as_gradient(info.flatten(whole))

    def memory_report(self) -> dict[str, int]:
        """Return the bytes that this rank holds on its device, by use, with their `total`; and those on the `host`."""
        return memory.memory_report(self._engine, self._other_gradient_bytes())

    @outside_dynamo
    def offload(self) -> None:
        """Move the state to the host, and free the buffers. Gradients stay; after `zero_grad()` their shards go too.

        It does not communicate. It raises, and changes nothing, if a CUDA graph has captured the step.
        """
        memory.offload(self._lifecycle)

    @outside_dynamo
    def reload(self) -> None:
        """Bring the state back after `offload()`, unless `offload_state=True` keeps it on the host."""
        memory.reload(self._lifecycle)

    # Reading and editing the state

    def full_state(self, param: Tensor) -> AbstractContextManager[dict[str, Any]]:
        """A context that gives `step` and the whole moments of `param`, in its shape. All ranks enter it.

        Edits, in place or by assignment, must be the same on all ranks. They are written back at the end of the block,
        unless it raised.
        """
        return live.full_state(self._checkpoints, param)

    @outside_dynamo
    def state_norms(self, parameters: Tensor | Iterable[Tensor] | None = None) -> dict[Tensor, dict[str, Tensor]]:
        """Return the 2-norm of each whole moment, as `norms[param]["exp_avg"]`, without gathering. All ranks call it.

        Args:
            parameters: Default: all.
        """
        return live.state_norms(self._checkpoints, parameters)

    # Checkpoints

    @outside_dynamo
    def state_dict(self, sharded: bool | None = None) -> dict[str, Any]:
        """Return the state in torch's layout, as whole tensors on the CPU. All ranks call it.

        With `sharded=True` nothing is gathered, and the result is for `torch.distributed.checkpoint`.
        """
        return self._checkpoints.save(sharded)

    @outside_dynamo
    def consolidate_state_dict(self, to: int = 0) -> None:
        """Gather the state on data-parallel rank `to`, where `state_dict()` is then local. All ranks call it."""
        self._checkpoints.consolidate(to)

    @outside_dynamo
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load our own state dict, or that of the Adam of torch, Apex, bitsandbytes or torchao. All ranks call it."""
        self._checkpoints.load(state_dict, self._fixed_settings)

    def __getstate__(self) -> dict[str, Any]:
        if self._engine.topology.is_distributed:
            raise RuntimeError(
                "a sharded optimizer cannot be pickled or copied, since each rank holds a part of it; save "
                "optimizer.state_dict() instead"
            )
        recipe = self._lifecycle.recipe
        stored = {
            "version": pickles.VERSION,
            "options": dataclasses.asdict(recipe.options),
            "options_by_parameter": {row: dataclasses.asdict(options) for row, options in recipe.overrides.items()},
            "is_presharded": recipe.is_presharded,
        }
        return super().__getstate__() | {pickles.KEY: stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = pickles.upgrade(state)
        super().__setstate__(state)
        if (stored := vars(self).pop(pickles.KEY, None)) is not None:
            recipe = build.Recipe(Options(**stored["options"]), GroupArguments(), standalone=True, always_shard=False)
            recipe.overrides = {row: Options(**options) for row, options in stored["options_by_parameter"].items()}
            recipe.is_presharded = stored["is_presharded"]
            own = schema.extras_of(self.state)
            self.state = defaultdict(dict, {key: entry for key, entry in self.state.items() if key not in own})
            self._start(recipe, lambda: self.param_groups)
            schema.replace_extras(self.state, own)

    # For subclasses to override

    def _check_arguments(self) -> None:
        """Validate the subclass's own arguments. It runs where an error reaches all ranks."""

    def _flush_gradients(self) -> None:
        """Hand over any gradients that the subclass holds. It runs before gradients are read."""

    def _other_gradient_bytes(self) -> int:
        return 0

    # Internals

    @property
    def _engine(self) -> Engine:
        return self._lifecycle.engine

    def _construct(self, set_up: Callable[[], None], /, **keywords: Any) -> None:
        """`set_up` calls torch's constructor, and may raise. `keywords` are any of `KEYWORDS`."""
        if unknown := [name for name in keywords if name not in KEYWORDS]:
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {unknown[0]!r}")
        model, also_reduce = keywords.pop("model", None), keywords.pop("also_reduce", None)
        groups = GroupArguments(**{name: keywords.pop(name, None) for name in _GROUP_KEYWORDS})
        options = Options(**keywords, low_bit=self._low_bit)
        recipe = build.Recipe(options, groups, self._standalone, self._always_shard)
        grad_mode, averages = options.grad_mode, options.average_grad_sync

        def make_param_groups() -> build.Groups:
            set_up()
            recipe.models.name(model)
            self._also_reduce = validate.listed_companions(also_reduce, self.parameters(), grad_mode, averages)
            if grad_mode == "sharded" and recipe.participants().is_distributed:
                check_takeover_of(recipe.models, [*self.parameters()], averages)
            return self.param_groups

        self._start(recipe, make_param_groups)
        is_local = not self._engine.topology.is_distributed
        if self._also_reduce and is_local and any(info.is_dtensor for info in self._engine.infos):
            validate.check_is_alone(groups)  # other local engines may yet be replaced, so `step` checks those

    def _start(self, recipe: build.Recipe, get_groups: Callable[[], build.Groups]) -> None:
        self._lifecycle = Lifecycle(self, recipe, get_groups)
        self._checkpoints = Checkpoints(self._lifecycle)
        self._checkpoints.mark_groups()
        self.register_state_dict_post_hook(schema.save_extras, prepend=True)  # before the script's hooks
        if recipe.options.capturable:  # GradScaler then leaves the skip to the device; Lightning then refuses to clip
            self._step_supports_amp_scaling = True

    def _append_group(self, group: dict[str, Any]) -> None:
        Optimizer.add_param_group(self, group)
        rule = rule_of(group)
        for settings in (self.defaults, group):
            read_group(settings, rule.hyperparameters)
        for name in rule.flags:
            require_flag(name, group.get(name), self.defaults.get(name))

    @staticmethod
    def _call(closure: Callable[[], Any] | None) -> Any:
        if closure is None:
            return None
        with torch.enable_grad():
            return closure()

    def _step(self, found_inf: Tensor | None) -> None:
        """`GradScaler` passes `found_inf` and `grad_scale` by setting them as attributes."""
        self._flush_gradients()
        self._check_step_is_allowed()
        problem = self._checkpoints.before_step()
        with HeldSignals(self._engine.integrity.patience), torch.no_grad():
            self._check_flags()
            problem = self._lifecycle.follow_changes() or problem
            if self._also_reduce and not self._engine.topology.is_distributed:
                validate.check_is_alone(self._lifecycle.recipe.arguments)
            self._engine.step(problem, vars(self).get("grad_scale"), found_inf)
            self._checkpoints.after_step()

    def _check_step_is_allowed(self) -> None:
        if is_capturing(self._engine.domain.device):
            if self._engine.domain.state.memory.on_host:
                raise RuntimeError(
                    "step() cannot be captured in a CUDA graph while the state is on the host; call reload() after "
                    "offload(), and drop offload_state=True"
                )
            if not self._lifecycle.recipe.options.capturable:
                raise RuntimeError("step() is being captured in a CUDA graph; build the optimizer with capturable=True")
        if self._engine.topology.is_distributed and in_backward():
            raise RuntimeError("step() was called inside backward, where gradients are not reduced yet; call it after")

    def _check_flags(self) -> None:
        """A script may have set one in `param_groups` since the last step."""
        options = self._lifecycle.recipe.options
        try:
            for group in self.param_groups:
                rule_of(group).validate_flags(group, options)
            self._engine.changes.check_edited_groups(self.param_groups)
        except ValueError:
            with suppress(RuntimeError):  # ranks with valid flags are in this step, and must raise too
                self._engine.step(Problem.DISAGREE.code(), None, None)
            raise

    def _synced_gradients(self) -> Gradients:
        self._flush_gradients()
        gradients = self._engine.router.decide()
        gradients.sync()
        return gradients

    def _norm(self, rows: Sequence[int], norm_type: float, across: ProcessGroup | None) -> Tensor:
        if float(norm_type) not in (2, math.inf):
            raise ValueError(
                f'norm_type={norm_type} is not supported; use 2 or inf, or grad_mode="full" with '
                "torch.nn.utils.clip_grad_norm_"
            )
        gradients = self._synced_gradients()
        with torch.no_grad(), profiled("norm"):
            return total_norm(gradients.statistics(rows), float(norm_type), across)
