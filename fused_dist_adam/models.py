"""The model around an optimizer's parameters: the one that the script has named, or else our best guess."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ._platform import discovery, torch_private


class Models:
    def wrappers(self, params: Sequence[Tensor]) -> list[DistributedDataParallel]:
        """The live wrappers that reduce any of these parameters."""
        ours = set(map(id, params))

        def search() -> list[DistributedDataParallel]:
            wrappers = discovery.ddp_wrappers(params)
            return [ddp for ddp in wrappers if not ours.isdisjoint(map(id, torch_private.ddp_parameters(ddp)))]

        return discovery.still_in_use(search)

    def communicates_in_backward(self, params: Sequence[Tensor]) -> bool:
        """Whether the model has collectives of its own in backward. Call it in the first one."""
        return discovery.holds_layer(params, nn.SyncBatchNorm) or discovery.backward_runs("SyncBatchNorm")

    def may_be_reentrant(self) -> bool:
        """Whether backward may run further backward passes inside itself. Call it in the first one."""
        return discovery.reentrant_checkpoint_exists()
