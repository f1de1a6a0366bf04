"""How the package speaks to the user: problems found in training, warnings, and the log."""

from __future__ import annotations

import enum
import inspect
import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import Protocol

import torch

logger = logging.getLogger("fused_dist_adam")

RESTART = "The ranks' collectives no longer pair up, so restart the job"
_LIBRARIES = ("fused_dist_adam", "torch", "contextlib")


class Problem(enum.Enum):
    """What one rank may find in the middle of training, and all ranks must raise. `{}` stands for a parameter."""

    BACKWARD_FAILED = (
        "backward raised on another rank, so the gradients are incomplete. Call zero_grad() on all ranks to go on"
    )
    SPOILED = "the gradient of {} is left over from a backward that raised. Call zero_grad() on all ranks to go on"
    UNTRAINABLE = (
        "{} got a gradient, but was accepted only because it was frozen: its dtype, layout or tensor subclass cannot "
        "be updated. Keep it frozen, or make it a plain float tensor and build a new optimizer"
    )
    OLD_DATA_HELD = (
        "{} was given new storage while the script holds a tensor on its old `.data`, which a step would overwrite. "
        "Hold a clone() of that instead, or upgrade torch"
    )
    SPARSE = (
        "{} got a sparse gradient, which Adam does not support. Build the embedding with sparse=False, or give it to "
        "torch.optim.SparseAdam"
    )
    GRAPH_CHANGED = (
        "{} was used differently than in the first backward, which static_graph=True and capturable=True rule out. "
        "Drop that option"
    )
    ASSIGNED = (
        "the .grad of {} is a local tensor that was never reduced over the ranks. Call optimizer.grad_sync() after "
        'assigning gradients and before clipping them, or pass grad_mode="external" if they are already reduced'
    )
    STALE = (
        "the .grad of {} is a sharded gradient that no longer exists: it belongs to an earlier backward, another "
        'parameter or another optimizer. Call zero_grad(); to keep gradients, use full_grad() or grad_mode="full"'
    )
    EDITED_AFTER_CLIP = (
        "the gradient of {} changed after optimizer.clip_grad_norm(), whose factor is applied only in step(). Clip "
        "last, or use torch.nn.utils.clip_grad_norm_"
    )
    CONVERTED = (
        "{} changed its dtype, device, shape or layout after its state was made. Convert the model before building "
        "the optimizer, or build a new one and load this one's state_dict()"
    )
    REGROUPED = (
        "the parameters in optimizer.param_groups were edited after their state was sharded. Use add_param_group(), "
        "or build a new optimizer. Under FSDP2, build it after fully_shard()"
    )
    BAD_STATE = (
        "optimizer.state of {} holds a tensor that is neither shaped like the parameter nor this rank's part of it. "
        "Edit the tensors in place, or use load_state_dict()"
    )
    BAD_CODES = (
        "8-bit state cannot hold the moments that {} was given: an exp_avg is over 100 times the root of its "
        "exp_avg_sq, which would round its neighbours' to zero. Where you zero exp_avg_sq, zero exp_avg too, and first"
    )
    STILL_SHARED = (
        "a tensor in optimizer.state of {} had to be copied, since it was more than this rank's part, or had another "
        "dtype or device. But another tensor or a NumPy array is on its memory, and would not follow the training. "
        "Put a clone() into optimizer.state, and from then on read and edit the tensors that you find there"
    )
    REPEATED_STATE = (
        "a tensor in optimizer.state of {} also stands for another value there, so one step would update it twice. "
        "Give each moment and each step count a clone() of its own"
    )
    EDITED_COPY = (
        "an entry of optimizer.state_dict() was edited, or filled by dcp.load. But it is a copy, so that has not "
        "reached the optimizer. Pass that dict to optimizer.load_state_dict(), or to torch's set_state_dict(). If the "
        "dict is from an earlier step, load a checkpoint and edit optimizer.state instead. If the edit is not meant "
        "for the optimizer, make it on a copy.deepcopy() of the dict"
    )
    UNREDUCED_BY_DDP = (
        "{} got a gradient that DistributedDataParallel does not reduce, so the ranks would drift apart. Wrap the "
        'model after adding or unfreezing parameters, or pass grad_mode="sharded", or drop the wrapper'
    )
    UNREDUCED = (
        "the gradient of {} is not reduced over the ranks yet, so its norm is unknown. Take it after a backward "
        "outside no_sync() has ended, or call optimizer.grad_sync() on all ranks first. For this rank's own gradient, "
        'as in SAM, pass grad_mode="full", or "auto" under a DDP wrapper'
    )
    UNEVEN_ZEROING = (
        "the gradient of {} was reset on some ranks and kept on others, but each rank holds a part of it. Call "
        "zero_grad() on all ranks"
    )
    DISAGREE = (
        "the ranks disagree on the hyperparameters of this step, or on which parameters have gradients, but each "
        "updates a part of every weight. Step the scheduler on all ranks with the same inputs, reset .grad on all, "
        "and step several optimizers in one order"
    )
    NOT_REDUCED = (
        "the gradients differ between the ranks, but each rank updates a part of every weight from its own. Run the "
        "last backward before a step through the DistributedDataParallel wrapper and outside its no_sync(), use no "
        "local-SGD hook, and edit, scale and clip gradients alike on all ranks. To clip them together with parameters "
        "that differ between the ranks, such as experts, or to share a GradScaler with those, give them to this "
        'optimizer, in a parameter group with a "process_group"'
    )
    STALE_WEIGHTS = (
        "{} was used before its all-gather had finished, by code that goes round torch's Python dispatch, such as "
        "an extension. Call optimizer.param_sync() before using it, or drop overlap_param_sync=True"
    )
    SUPERSEDED = (
        "a newer optimizer reduces the gradient of {}, and keeps it to itself. To step one parameter with two "
        'optimizers, pass grad_mode="full" to one and grad_mode="external" to the other; or, under a DDP wrapper, '
        '"auto" to both'
    )
    OVERWRITTEN = (
        "the gradient of {} was edited in place before it was reduced, by a later hook or autograd.Function whose own "
        "gradient shares its memory. Make that return a new tensor"
    )
    JOINING = (
        "DistributedDataParallel's join() lets ranks stop early, but every rank must take part in a sharded step. "
        "Give all ranks the same number of batches"
    )
    UNEVEN_SYNCING = (
        "the ranks disagree on which optimizers this backward is reduced for. Enter no_sync(), and run each wrapper's "
        "forward, on all ranks alike"
    )
    FREED = (
        "the storage of {}, of its gradient or of its state has been freed, as by untyped_storage().resize_(0). Resize "
        "and refill it before the optimizer uses it"
    )
    SPARSE_COMPANION = (
        "{} got a sparse gradient, which this optimizer cannot average. Build the embedding with sparse=False, or "
        'wrap the model in DistributedDataParallel, with grad_mode="auto"'
    )
    EDITED_LOCALLY = (
        "the gradient of {} was edited after a backward under no_sync(), so before it was averaged: a clip or a "
        "GradScaler has seen only this rank's values. Run the last backward outside no_sync(), or call "
        "optimizer.grad_sync() before the edit. If a local edit is meant, call it after"
    )
    UNEQUAL_ACROSS = (
        "the ranks that split the DTensors have different gradients for {}, so it would drift apart on them. If they "
        'hold different experts and have different data, name that axis of the mesh "ep". Under tensor parallelism, '
        "give them the same data and the same random seed"
    )
    REPLACED = (
        "the model has another parameter in the place of {}, and this optimizer does not train that one. It has "
        "been replaced, as by fully_shard(), load_state_dict(assign=True) or to_empty(); build the optimizer afterwards"
    )
    UNEVEN_BUFFERS = (
        "the model's buffers have different shapes on the ranks, so they cannot get the first rank's values. Pass "
        "broadcast_buffers=False"
    )
    UNSHARED_BUFFERS = (
        "the ranks may have run a forward on different values of the model's buffers, where DDP would have broadcast "
        "them. Where one rank changes a buffer or runs the model alone, call torch.distributed.barrier() before and "
        "after, change it without .data, and leave the model in the others' mode. If evaluating changes buffers, give "
        "all ranks equally many batches. If the script sums or edits buffers, do that before a rank runs it alone"
    )
    UNSEEN_FORWARD = (
        "the model's buffers differ between the ranks, and were not broadcast before this forward, since the optimizer "
        "did not see the model being called with gradients. Call model(x), not one of its methods. Compile the model "
        "itself, not a function that calls it. If the script calls only parts of the model, list those in model=, in "
        "place of the whole. To checkpoint a whole model, pass use_reentrant=False. Drop a DDP wrapper before building "
        "the optimizer. Or, to keep each rank's own buffers, pass broadcast_buffers=False"
    )
    UNEQUAL_WEIGHTS = (
        "the ranks' weights have come to differ since the optimizer gave them the first rank's. Load or initialize "
        "them before building the optimizer, or alike on all ranks. If some are meant to be each rank's own, put "
        'those on DDP\'s ignore list, or in a parameter group with a "process_group"'
    )
    MARKED_LATE = (
        "a tensor of the model was marked as its rank's own only after the optimizer had given it the first rank's "
        "values, and those may since have been run, copied or edited. Set DDP's ignore list, and such marks, "
        "before building the optimizer, and name the experts in the first one that you build"
    )
    WRAPPED_LATE = (
        "the optimizer gave the whole model the first rank's values, since there was no wrapper yet. But "
        "DistributedDataParallel has since wrapped only a part, and would have left each rank its own values of the "
        "rest. Build the wrapper before the optimizer, or pass the wrapped part as model="
    )
    FROZEN_EXPERT = (
        "a frozen weight differs between the ranks, in a module that trains only experts, so it may be an expert's "
        "own. Pass the frozen weights to the optimizer too: an expert's in the experts' group, shared ones in another"
    )

    def code(self, row: int = 0) -> int:
        """A positive integer that can travel in a tensor. Zero means no problem."""
        return row * len(Problem) + list(Problem).index(self) + 1

    @staticmethod
    def shifted(code: int, rows: int) -> int:
        """The same problem, in a table that has `rows` other rows in front."""
        return code and code + rows * len(Problem)

    def has(self, code: int) -> bool:
        """Whether `code` is this problem's, for any row."""
        return code > 0 and (code - self.code()) % len(Problem) == 0


class Labelled(Protocol):
    @property
    def label(self) -> str: ...


class SharedError(RuntimeError):
    """A `Problem`. Raising it leaves the ranks in step."""


def error_for(code: int, params: Sequence[Labelled]) -> SharedError:
    row, kind = divmod(code - 1, len(Problem))
    label = params[row].label if row < len(params) else "another optimizer's parameter"  # see Note [Companions]
    return SharedError(list(Problem)[kind].value.format(label))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def warn_caller(message: str) -> None:
    """Warn, and point at the user's own line."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


class Warnings:
    """The warnings of one optimizer, each of which is given once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def once(self, message: str, key: str | None = None) -> None:
        """Messages with one `key` count as the same."""
        if (key or message) not in self._given:
            self._given.add(key or message)
            warn_caller(message)


def call_at_exit(function: Callable[..., object], *arguments: object) -> Finalize:
    """After nearly all other clean-up. Unlike `atexit`, this also runs in a rank that was forked."""
    return Finalize(None, function, arguments, exitpriority=-1000)


def exit_with(error: object) -> None:
    """Python ignores an exception at exit, so this ends the process itself, unless the script has failed anyway."""
    if not hasattr(sys, "last_value"):
        with suppress(OSError, ValueError):  # the script may have closed them
            print(f"RuntimeError: fused_dist_adam: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
        os._exit(1)
