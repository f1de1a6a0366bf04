"""Kinds of backward pass that cannot be reduced, or lose something when they are."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from .._platform import torch_private
from .._platform.discovery import CompiledNodes
from ..errors import Warnings, warn_caller
from ..runtime.coordinator import Member, Watcher


class BackwardGuard(Watcher):
    def __init__(self, member: Member) -> None:
        self._member = weakref.proxy(member)
        self._domain = member.domain
        self._nodes = CompiledNodes()
        self._has_seen_one_graph = False
        self._warnings = Warnings()

    def before_backward(self) -> None:
        if torch_private.in_compiled_autograd():
            raise RuntimeError(
                "compiled autograd hides the end of backward, where gradients are reduced; turn off "
                "torch._dynamo.config.compiled_autograd"
            )
        if torch.is_grad_enabled():
            self._warnings.once(
                "backward(create_graph=True) leaves reduced gradients without a graph; to differentiate through "
                "gradients, take them from torch.autograd.grad"
            )
        if not self._has_seen_one_graph and self._member.expects_overlap:
            self._notice_one_graph()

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
