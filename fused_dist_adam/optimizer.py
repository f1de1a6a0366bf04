"""The optimizer's methods: orchestration only."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim.optimizer import Optimizer, ParamsT

from ._platform import torch_private
from ._platform.cuda import is_capturing
from .comm.agreement import error_for
from .comm.groups import GroupArguments
from .engine import build, validate
from .engine.memory import memory_report
from .engine.step import Engine
from .gradients.base import Gradients, without_nan
from .gradients.ddp import find_wrappers
from .options import Options
from .storage.param_info import ParamInfo

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class ShardedAdam(Optimizer):
    """The base of `DistributedFusedAdam`, without the parts that exist only for Apex's scripts."""

    _standalone = False  # ignore torch.distributed, for a subclass that does its own communication
    _always_shard = False  # use buckets and collectives even in a group of one, to test them on one GPU

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        adam_w_mode: bool = True,
        bias_correction: bool = True,
        maximize: bool = False,
        distributed_size: int | None = None,
        process_group: ProcessGroup | None = None,
        distributed_process_group: ProcessGroup | None = None,
        redundant_process_group: ProcessGroup | None = None,
        device_mesh: DeviceMesh | None = None,
        grad_mode: str = "auto",
        average_grad_sync: bool = True,
        overlap_grad_sync: bool = True,
        overlap_param_sync: bool = False,
        bucket_cap_mb: float | None = None,
        pipeline_size: int = 2,
        dtype: torch.dtype = torch.float32,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
        store_params: bool | None = None,
        store_param_remainders: bool | None = None,
        with_scaled_states: bool = False,
        backend: str = "auto",
        static_graph: bool = False,
        capturable: bool = False,
        sharded_checkpoints: bool = False,
        checkpoint_timeout: timedelta = timedelta(minutes=10),
    ) -> None:
        given = locals()
        options = Options(**{name: given[name] for name in Options.__dataclass_fields__})
        arguments = GroupArguments(process_group, distributed_process_group, redundant_process_group, device_mesh)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        defaults |= {"maximize": maximize, "decoupled_weight_decay": adam_w_mode, "bias_correction": bias_correction}

        def make_groups() -> list[dict[str, Any]]:
            Optimizer.__init__(self, params, defaults)
            self._check_arguments()
            return self.param_groups

        self._recipe = build.Recipe(options, arguments, self._standalone, self._always_shard)
        self._install(build.build(self._recipe, self, make_groups))
        if capturable:  # GradScaler then leaves the skip to the device. Lightning refuses to clip when this is set.
            self._step_supports_amp_scaling = True

    @property
    def backend(self) -> str:
        """The kernels in use: "triton", "cuda", "cpu" or "torch"."""
        return self._engine.sharding.backends.name

    @property
    def distributed_size(self) -> int:
        """The number of ranks that share one copy of the state."""
        return self._engine.topology.shards

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, as in torch. All ranks call it, and get the first rank's weights."""

        def append() -> None:
            if isinstance(param_group, dict) and "adam_w_mode" in param_group:
                param_group["decoupled_weight_decay"] = param_group.pop("adam_w_mode")
            Optimizer.add_param_group(self, param_group)

        if "_engine" in vars(self):
            build.add_group(self._checked_engine(), append)
            self.state = self._engine.sharding.state.table  # type: ignore[assignment]
        else:
            append()

    @torch_private.outside_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights. All ranks call it. Gradients stay as they are."""
        loss = self._evaluate(closure)
        self._update(vars(self).get("grad_scale"), vars(self).get("found_inf"))  # GradScaler sets these
        return loss

    @torch_private.outside_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        self._engine.router.reclaim()
        gradients = self._engine.router.decide()
        gradients.before_zeroing()
        super().zero_grad(set_to_none)
        gradients.after_zeroing()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside this context accumulate on each rank, and do not communicate."""
        router = self._engine.router
        previous = router.set_syncing(False)
        try:
            yield
        finally:
            router.set_syncing(previous)
        if self._engine.topology.is_distributed and router.chosen is not None and router.chosen.mode == "external":
            self._engine.warn_once(
                "optimizer.no_sync() has no effect, since the optimizer does not reduce these gradients; use the "
                "no_sync() of the wrapper that does"
            )

    @torch_private.outside_dynamo
    def grad_sync(self) -> None:
        """Reduce the gradients that `no_sync` held back or that were assigned to `.grad`. All ranks call it."""
        self._flush()
        self._current_engine().router.settle().sync(assigned=True)

    def param_sync(self) -> None:
        """Wait for the all-gathers that `overlap_param_sync` left running."""
        self._engine.attachment.finish()

    def attach(self, model: nn.Module) -> None:
        """Make `model` wait for each weight when it needs it, so that `overlap_param_sync` can take effect."""
        self._current_engine().attachment.add(model)

    @torch_private.outside_dynamo
    def grad_norm(
        self,
        parameters: Tensor | Iterable[Tensor] | None = None,
        norm_type: float = 2.0,
        *,
        across: ProcessGroup | None = None,
    ) -> Tensor:
        """Return the 2-norm or inf-norm of the reduced gradients, as a 0-dim fp32 tensor.

        `across` joins ranks that hold other parameters of the model, such as pipeline stages.
        """
        return self._norm(self._infos_of(parameters), norm_type, across).float()

    @torch_private.outside_dynamo
    def clip_grad_norm(
        self,
        max_norm: float,
        parameters: Tensor | Iterable[Tensor] | None = None,
        norm_type: float = 2.0,
        *,
        across: ProcessGroup | None = None,
    ) -> Tensor:
        """Make the next step scale the gradients down to `max_norm`, and return their norm before that."""
        if not isinstance(max_norm, Tensor) and not float(max_norm) >= 0:
            raise ValueError(f"max_norm={max_norm} must not be negative")
        infos = self._infos_of(parameters)
        norm = self._norm(infos, norm_type, across)
        self._engine.router.decide().clip(infos, (max_norm / (norm + 1e-6)).clamp(max=1))
        return norm.float()

    @torch_private.outside_dynamo
    def full_grad(self, param: Tensor) -> Tensor | None:
        """Return a copy of the whole reduced gradient of `param`, or None if it has none. All ranks call it."""
        (info,) = self._infos_of([param])
        gradients = self._synced_gradients()
        with torch.no_grad():
            whole = gradients.whole(info)
        return None if whole is None else info.as_gradient(info.flatten(whole))

    def memory_report(self) -> dict[str, int]:
        """Return the bytes that this rank holds, by use."""
        return memory_report(self._engine)

    def __getstate__(self) -> dict[str, Any]:
        if self._engine.topology.is_distributed:
            raise RuntimeError(
                "a sharded optimizer cannot be pickled or copied, since each rank holds a part of it; save "
                "optimizer.state_dict() instead"
            )
        recipe = dataclasses.replace(self._recipe, arguments=GroupArguments(), standalone=True)
        return super().__getstate__() | {"_recipe": recipe}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_recipe" in state:
            self._rebuild()

    def _check_arguments(self) -> None:
        """Subclasses validate their own arguments here, where an error reaches all ranks."""

    def _flush(self) -> None:
        """Subclasses hand in gradients that they keep elsewhere here, before any are read."""

    def _evaluate(self, closure: Callable[[], Any] | None) -> Any:
        with torch.enable_grad():
            return None if closure is None else closure()

    def _update(self, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        if is_capturing(self._engine.sharding.device) and not self._recipe.options.capturable:
            raise RuntimeError("step() is being captured in a CUDA graph; build the optimizer with capturable=True")
        if self._engine.topology.is_distributed and torch_private.backward_id() is not None:
            raise RuntimeError("step() was called inside backward, where gradients are not reduced yet; call it after")
        with torch.no_grad():
            problem = self._follow_changes()
            self._engine.step(problem, grad_scale, found_inf)

    def _synced_gradients(self) -> Gradients:
        self._flush()
        gradients = self._engine.router.decide()
        gradients.sync()
        return gradients

    def _install(self, engine: Engine) -> None:
        self._engine = engine
        self.state = engine.sharding.state.table  # type: ignore[assignment]

    def _follow_changes(self) -> int:
        """Follow what the script has done to the parameters and the state. Returns the code of a problem."""
        self._engine.sharding.groups = self.param_groups
        problem = self._engine.find_change()
        if not self._engine.topology.is_distributed and (problem or self._recipe.participants().is_distributed):
            self._rebuild()
            return 0
        problem = problem or self._engine.follow_state(self.state)
        if not problem:
            self.state = self._engine.sharding.state.table  # type: ignore[assignment]
        return problem

    def _current_engine(self) -> Engine:
        """The engine, rebuilt first if it is a local one and the model or the job has changed."""
        if not self._engine.topology.is_distributed:
            self._engine.alarm.raise_own(self._follow_changes())
        return self._engine

    def _checked_engine(self) -> Engine:
        """The engine, after following all changes. It is collective."""
        with self._engine.topology.raising_together():
            self._engine.alarm.raise_own(self._follow_changes())
        return self._engine

    def _rebuild(self) -> None:
        previous: Engine | None = vars(self).get("_engine")
        if previous is not None and self._recipe.participants().is_distributed:
            self._check_late_start(previous)
        if previous is not None:
            previous.router.apply_clip()
        entries = {param: dict(entry) for param, entry in self.state.items() if float(entry.get("step", 0))}
        engine = build.build(self._recipe, self, lambda: self.param_groups)
        with torch.no_grad():
            engine.sharding.place([info for info in engine.infos if info.param in entries])
            if problem := engine.sharding.state.adopt(entries):
                raise error_for(problem, engine.infos)
        if previous is not None:
            engine.steps_taken = previous.steps_taken
            for model in previous.attachment.models:
                engine.attachment.add(model)
        self._install(engine)

    def _check_late_start(self, previous: Engine) -> None:
        """This optimizer has had no hooks, so gradients that exist are right only if another party reduced them."""
        device = self.param_groups[0]["params"][0].device
        if not validate.can_carry(self._recipe.participants(), device):
            raise RuntimeError(
                f"the parameters are on {device}, which the process group's backend cannot send; move the model to its "
                "GPU before building the optimizer"
            )
        has_gradients = any(info.param.grad is not None for info in previous.infos)
        if has_gradients and self._recipe.options.grad_mode != "external" and not find_wrappers(previous.infos):
            raise RuntimeError(
                "these gradients were not reduced over the ranks, because the optimizer was built before "
                "init_process_group() or before the model was on its device. Build it afterwards. To train on one rank "
                "alone, pass a process_group of that rank"
            )

    def _infos_of(self, parameters: Tensor | Iterable[Tensor] | None) -> list[ParamInfo]:
        infos = self._current_engine().infos
        if parameters is None:
            return infos
        info_of = {id(info.param): info for info in infos}
        wanted = dict.fromkeys(map(id, [parameters] if isinstance(parameters, Tensor) else parameters))
        if not wanted.keys() <= info_of.keys():
            raise ValueError("a tensor was passed that is not among this optimizer's parameters; leave it out")
        return [info_of[key] for key in wanted]

    def _norm(self, infos: list[ParamInfo], norm_type: float, across: ProcessGroup | None) -> Tensor:
        if float(norm_type) not in (2, math.inf):
            raise ValueError(
                f'norm_type={norm_type} is not supported; use 2 or inf, or grad_mode="full" with '
                "torch.nn.utils.clip_grad_norm_"
            )
        gradients = self._synced_gradients()
        with torch.no_grad(), torch_private.profiled("norm"):
            squares, largest = torch.nn.functional.pad(gradients.statistics(infos), (0, 1))
            total, peak = squares.sum(), without_nan(largest).amax()
            if across is not None:
                dist.all_reduce(total, dist.ReduceOp.SUM, across)
                dist.all_reduce(peak, dist.ReduceOp.MAX, across)
            return total.sqrt() if float(norm_type) == 2 else torch.where(total.isnan(), total, peak)
