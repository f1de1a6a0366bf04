"""Notices a model that was compiled as one graph, whose gradients then all arrive at the end of backward.

DDP has Dynamo split the graph at its buckets. Dynamo does that only inside DDP's forward, so we can only tell the user.
"""

from __future__ import annotations

from typing import Any

from .._platform.discovery import CompiledNodes
from .._platform.torch_private import backward_id
from ..domain import Domain
from ..errors import warn_caller


class WholeGraphNotice:
    def __init__(self, domain: Domain) -> None:
        self._domain = domain
        self._nodes = CompiledNodes()
        self._backward: int | None = None  # the last one that was checked
        self._given = False

    def check(self) -> None:
        """Call this in a backward whose gradients this optimizer reduces."""
        if self._given or not self._domain.options.overlap_grad_sync or self._backward == backward_id():
            return
        self._backward = backward_id()
        if any(map(self._delivers_most_gradients, self._nodes.of_new_graphs())):
            self._given = True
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
