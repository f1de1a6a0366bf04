"""Habits of a training loop that cannot work, or that give other results or less speed than its author expects."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._platform import torch_private
from .._platform.cuda import is_asynchronous, is_capturing
from .._platform.discovery import CompiledNodes
from .._platform.swaps import TensorRef
from ..domain import Domain
from ..errors import Problem, Warnings, warn_caller
from ..gradients.aliases import is_slice
from ..runtime.coordinator import Member, Watcher
from ..runtime.hooks import Waiter, at_end_of_backward
from ..runtime.whole import WholeGradients
from ..state.param_info import ParamInfo


class BackwardGuard(Watcher):
    """Notices kinds of backward pass that cannot be reduced, or lose something when they are."""

    def __init__(self, member: Member) -> None:
        self._member = weakref.proxy(member)
        self._domain = member.domain
        self._nodes = CompiledNodes()
        self._has_seen_one_graph = False

    def before_backward(self) -> None:
        if torch_private.in_compiled_autograd():
            raise RuntimeError(
                "compiled autograd hides the end of backward, where gradients are reduced; turn off "
                "torch._dynamo.config.compiled_autograd"
            )
        if torch.is_grad_enabled() and self._has_plain_gradients():  # a handle refuses to be differentiated
            raise RuntimeError(
                "backward(create_graph=True) cannot work, since averaging leaves gradients without their graph. To "
                "differentiate through gradients, take them from torch.autograd.grad; otherwise drop create_graph"
            )
        if not self._has_seen_one_graph and self._member.expects_overlap:
            self._notice_one_graph()

    def _has_plain_gradients(self) -> bool:
        plain = (param for param in self._member.reduced_parameters() if id(param) not in self._domain.row_of)
        return self._domain.options.grad_mode == "full" or any(param.requires_grad for param in plain)

    def _notice_one_graph(self) -> None:
        """DDP has Dynamo split a graph at its buckets. That works only inside DDP's forward, so we can only tell."""
        if any(map(self._delivers_most_gradients, self._nodes.of_new_graphs())):
            self._has_seen_one_graph = True
            warn_caller(
                "torch.compile has made one graph of most of the model, so its gradients all arrive at the end of "
                "backward: reducing them overlaps no compute, and each rank holds a full copy of them. Compile each "
                "block instead, as in `for block in model.layers: block.compile()`, and the head together with its "
                "loss. To keep one graph without this notice, pass overlap_grad_sync=False"
            )

    def _delivers_most_gradients(self, node: Any) -> bool:
        domain = self._domain
        bucket_of = domain.placement.bucket_of
        leaves = {id(target.variable) for target, _ in node.next_functions if hasattr(target, "variable")}
        trained = [info for info in domain.infos if info.param.requires_grad and info.row in bucket_of]
        fed = [info for info in trained if id(info.param) in leaves]
        # A few buckets would have been in flight together anyway, so little is lost.
        is_many = len({bucket_of[info.row] for info in fed}) > 2 * domain.options.pipeline_size
        return is_many and 2 * sum(info.data.nbytes for info in fed) > sum(info.data.nbytes for info in trained)


class _Left(NamedTuple):
    """What backward left in `.grad`."""

    grad: TensorRef
    version: int
    domain: Domain


class LocalEdits(Watcher):
    """Notices a script that edits ordinary `.grad` tensors while `no_sync` still holds them back.

    A step reduces what is held back. A clip or an overflow check just before it has then seen one rank's values, and
    not their average. A script that means that says so, by calling `grad_sync()` after its edit.
    """

    def __init__(self, member: Member) -> None:
        self._member = weakref.proxy(member)
        self._left: dict[ParamInfo, _Left] = {}
        self._norms: dict[ParamInfo, Tensor] = {}  # an edit through `.data`, or a `GradScaler`'s, changes no version

    def before_backward(self) -> None:
        self._left, self._norms = {}, {}
        if not self._member.syncing:
            at_end_of_backward(Waiter(self._note_gradients, position=0))

    def forget_own(self) -> None:
        """The optimizer zeroes its own gradients, and not those of its companions."""
        own = self._member.domain.row_of
        self._left = {info: left for info, left in self._left.items() if id(info.param) not in own}

    def before_implied_sync(self) -> None:
        """It waits for a GPU."""
        kept = []
        for info, left in self._left.items():
            if (grad := info.param.grad) is None:
                continue
            if grad._version != left.version or grad is not left.grad():
                left.domain.report(Problem.EDITED_LOCALLY, info.row)
            elif info in self._norms:
                kept.append(info)
        if now := self._measure(kept):
            pairs = torch.stack([each[info] for info in now for each in (now, self._norms)]).nan_to_num().view(-1, 2)
            for info in itertools.compress(now, (pairs[:, 0] != pairs[:, 1]).tolist()):
                self._left[info].domain.report(Problem.EDITED_LOCALLY, info.row)

    def _note_gradients(self, waiter: Waiter) -> None:
        for reducer in (each for each in self._member.reducers() if isinstance(each, WholeGradients)):
            for info in (info for info in reducer.domain.infos if reducer.has_local(info.row)):
                if (grad := info.param.grad) is not None and not grad.is_inference() and not is_slice(grad):
                    self._left[info] = _Left(TensorRef(grad), grad._version, reducer.domain)
        self._norms = self._measure(self._left)

    def _measure(self, infos: Iterable[ParamInfo]) -> dict[ParamInfo, Tensor]:
        """The norms of their gradients, in a few launches."""
        device = self._member.domain.device
        norms: dict[ParamInfo, Tensor] = {}
        by_dtype: dict[torch.dtype, dict[ParamInfo, Tensor]] = {}
        for info in () if is_capturing(device) else infos:
            grad = torch_private.local_tensor(cast(Tensor, info.param.grad))
            if type(grad) is Tensor and grad.layout == torch.strided and grad.device == device:
                by_dtype.setdefault(grad.dtype, {})[info] = grad
        for dtype, grads in by_dtype.items():
            with torch.no_grad():
                found = torch._foreach_norm([*grads.values()], 2, torch.promote_types(dtype, torch.float32))
            norms.update(zip(grads, found, strict=True))
        return norms


def warn_of_idle_options(
    domain: Domain, warnings: Warnings, has_taken_over: bool, was_handed_back: bool, is_attached: bool
) -> None:
    """Warn of options that had no effect on a step. The constructor cannot tell: a wrapper or `attach()` may follow.

    The first two flags are about a DDP wrapper's reduction; see Note [Taking over].
    """
    options, is_distributed = domain.options, domain.topology.is_distributed
    if was_handed_back:
        warnings.once(
            'grad_mode="sharded" has ended, since another optimizer has stepped the same parameters and needs '
            "whole gradients. DistributedDataParallel reduces them again; build a new optimizer to shard them"
        )
    elif options.shard_accumulation and is_distributed and not has_taken_over:
        warnings.once(
            "shard_accumulation=True has no effect without a DistributedDataParallel wrapper; to reduce each "
            "microbatch, leave out optimizer.no_sync()"
        )
    if domain.state.memory.on_host and not options.offload_state:
        warnings.once(
            "step() was called after offload(), so it copies the state to the device and back, which is right but "
            "slow. Call reload() first, or pass offload_state=True if the state is meant to stay on the host"
        )
    elif domain.state.memory.on_host and not is_asynchronous(domain.device):
        warnings.once(
            f"offload_state=True saves no memory for parameters on {domain.device}, and costs two copies of "
            "the state in each step. It is for parameters on a GPU"
        )
    if options.overlap_param_sync and is_distributed:
        if options.capturable:
            warnings.once("overlap_param_sync=True has no effect with capturable=True: a gather cannot outlast a graph")
        elif not is_attached:
            warnings.once("overlap_param_sync=True has no effect until you pass model= or call attach(model)")
