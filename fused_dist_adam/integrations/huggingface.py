"""Hugging Face's `Trainer`, which on its own would ask one rank alone for the optimizer's state."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from ..optim.base import ShardedOptimizer
from ..optim.muon import MuonAdamW
from ..optim.muon_groups import divide
from ..optim.torch_like import AdamW, AdamW8bit
from . import deepspeed

__all__ = ["ShardedTrainer"]


class ShardedTrainer(Trainer):
    """A `Trainer` whose AdamW is sharded. `optimizer_options` are keywords of `fused_dist_adam.AdamW`.

    With `low_bit=True` it builds an `AdamW8bit`. With `muon=True` it builds a `MuonAdamW`, and they are that one's.

    To extend another trainer, list this class first: `class MyTrainer(ShardedTrainer, Seq2SeqTrainer)`.
    """

    def __init__(
        self,
        *args: Any,
        optimizer_options: Mapping[str, Any] | None = None,
        low_bit: bool = False,
        muon: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._optimizer_options = dict(optimizer_options or {})
        self._optimizer_class = MuonAdamW if muon else AdamW8bit if low_bit else AdamW
        for name, value in (("low_bit", low_bit), ("muon", muon)):
            if type(value) is not bool:
                raise ValueError(f"{name}={value!r} must be True or False")
        if low_bit and muon:
            raise ValueError("Muon has no 8-bit state; drop low_bit=True or muon=True")
        if self.is_deepspeed_enabled:
            raise ValueError("DeepSpeed shards the optimizer itself; drop it, or use the plain Trainer")
        if self.is_fsdp_xla_enabled or (self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.fsdp_version != 2):
            raise ValueError('of the kinds of FSDP, only FSDP2 works here; pass fsdp_config={"version": 2}')
        has_own_optimizer = self.optimizer is not None or self.optimizer_cls_and_kwargs is not None
        if (low_bit or muon) and has_own_optimizer:
            flag, instead = ("muon", "a MuonAdamW") if muon else ("low_bit", "an AdamW8bit")
            raise ValueError(f"{flag}=True is for the optimizer that the trainer builds; drop it, and pass {instead}")
        if self._optimizer_options and has_own_optimizer:
            raise ValueError(
                "optimizer_options are for the optimizer that the trainer builds, but it was given another; pass the "
                "options to that one"
            )
        if "model" in self._optimizer_options:
            raise ValueError("the trainer passes its own model to the optimizer; drop it from optimizer_options")
        if taken := self._optimizer_options.keys() & {"lr", "betas", "eps", "weight_decay"}:
            raise ValueError(
                f"the trainer sets {min(taken)}; pass it to TrainingArguments instead of optimizer_options"
            )

    @contextmanager
    def offloaded(self) -> Iterator[None]:
        """Inside it, the optimizer's state and buffers are off the device, such as while a policy generates."""
        ours = self._sharded()
        if ours is None:  # an evaluation before training
            yield
            return
        ours.offload()
        yield
        ours.reload()  # not after an error, which may be that the device is full. A step works without it

    def get_optimizer_cls_and_kwargs(self, args: Any, model: Any = None) -> tuple[Any, Any]:  # type: ignore[override]
        kind, keywords = super().get_optimizer_cls_and_kwargs(args, model)
        if kind is not torch.optim.AdamW:
            raise ValueError(
                f'optim="{args.optim.value}" is not the AdamW that is sharded here; pass "adamw_torch", and for 8-bit '
                "state give the trainer low_bit=True"
            )
        if getattr(self, "is_distributed_loading_by_transformers", False):
            keywords["grad_mode"] = "external"  # `Trainer` averages what FSDP2 does not, such as an adapter's gradients
        ours = self._optimizer_class
        trained: Any = self.model if model is None else model

        class WithModel(torch.optim.Optimizer):
            """`Trainer` wants an optimizer's class, and would take a keyword "model" for the parameters."""

            def __new__(cls, params: Any, **options: Any) -> Any:
                if ours is MuonAdamW:  # the trainer's own groups still say what decays
                    options.pop("fused", None)
                    params = divide(params, trained, options.pop("head", None), options.get("extra_dims"))
                return ours(params, model=trained, **options)

        return WithModel, keywords | self._optimizer_options

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        """`Trainer` calls it once FSDP2 has sharded the model, so the whole weights can go before the first forward."""
        if (ours := self._sharded()) is not None:
            ours._lifecycle.follow_fully_shard()
        return super().create_scheduler(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        ours = None if self.is_fsdp_enabled else self._sharded()  # under FSDP, `Trainer` asks all ranks
        with nullcontext() if ours is None else ours._checkpoints.consolidated_on(keep=self.args.should_save):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """`Trainer` would put the whole state on every GPU. From a mapped file, a rank reads only its part."""
        ours = self._sharded()
        saved = None if ours is None or checkpoint is None else self._read_state(Path(checkpoint), ours)
        if ours is None or checkpoint is None or saved is None or self.lr_scheduler is None:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        # DeepSpeed may have had a scheduler of its own, which leaves no such file, or other groups than the trainer's.
        file, groups = Path(checkpoint, SCHEDULER_NAME), ours.param_groups
        schedule = torch.load(file, weights_only=True) if file.is_file() else None
        if schedule is None or len(schedule.get("base_lrs", groups)) != len(groups):
            ours.load_state_dict(_catch_up(self.lr_scheduler, groups, saved))
        else:
            ours.load_state_dict(saved)
            self.lr_scheduler.load_state_dict(schedule)
        # Another trainer in the bases may have files of its own to load, as TRL's do. It gets all but those two.
        with TemporaryDirectory() as rest:
            for path in Path(checkpoint).resolve().iterdir():
                if path.name not in (OPTIMIZER_NAME, SCHEDULER_NAME):
                    Path(rest, path.name).symlink_to(path)
            super()._load_optimizer_and_scheduler(rest)

    def _read_state(self, checkpoint: Path, ours: ShardedOptimizer) -> dict[str, Any] | None:
        if (checkpoint / OPTIMIZER_NAME).is_file():
            return torch.load(checkpoint / OPTIMIZER_NAME, map_location="cpu", weights_only=True, mmap=True)
        # DeepSpeed's, which `Trainer` would pass over in silence. One that is not converted yet raises.
        converted = [path.parents[1] for path in checkpoint.glob("*/zero/optimizer_state.pt")]
        for folder in sorted(converted) or checkpoint.glob("global_step*"):
            return deepspeed.read_state_dict(folder, self.accelerator.unwrap_model(self.model), ours)
        return None

    def _sharded(self) -> ShardedOptimizer | None:
        optimizer: Any = self.optimizer
        while not isinstance(optimizer, ShardedOptimizer) and optimizer is not None:
            optimizer = getattr(optimizer, "optimizer", None)  # Accelerate wraps it
        return optimizer


def _catch_up(scheduler: Any, groups: list[dict[str, Any]], saved: dict[str, Any]) -> dict[str, Any]:
    """Bring a new scheduler to the checkpoint's step, and return the checkpoint with that scheduler's rates."""
    steps = int(max((entry.get("step", 0) for entry in saved["state"].values()), default=0))
    before = [group["lr"] for group in groups]
    with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
        for _ in range(steps):
            before = [group["lr"] for group in groups]
            scheduler.step()
    for theirs, group, previous in zip(saved["param_groups"], groups, before, strict=False):
        slack = abs(group["lr"] - previous) + 0.01 * group["initial_lr"]  # DeepSpeed's schedulers are one step behind
        if saved["state"].keys() & theirs["params"] and abs(theirs["lr"] - group["lr"]) > slack:
            raise ValueError(
                f"the checkpoint has no {SCHEDULER_NAME} for these groups, and its learning rate after step {steps} is "
                f"{theirs['lr']:.3g}, where this trainer's is {group['lr']:.3g}. Give TrainingArguments the "
                "learning_rate, lr_scheduler_type and warmup_steps of the run that saved it"
            )
        theirs.update(lr=group["lr"], initial_lr=group["initial_lr"])
    return saved
