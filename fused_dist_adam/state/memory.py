"""The memory of the state's tensors: their parameters' device, or pinned memory on the host."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._platform import copies, pinned
from .._platform.cuda import is_asynchronous
from .._platform.storage_views import has_memory
from .param_info import ParamInfo
from .staging import Staging


class StateMemory:
    def __init__(self, on_host: bool) -> None:
        self.on_host = on_host
        with torch.inference_mode(False):
            self.moves = torch.zeros((), dtype=torch.int64, device="cpu")  # counts offloads and reloads
        self._stagings: dict[torch.device, Staging] = {}
        # Host tensors from the last offload, by row and key. They are kept for the next, since pinning memory is slow.
        self._spare: dict[tuple[int, str], Tensor] = {}

    @property
    def staging_bytes(self) -> int:
        return sum(staging.nbytes for staging in self._stagings.values())

    @property
    def spare_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._spare.values())

    def empty(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A new tensor of state, for a parameter on `device`."""
        return pinned.empty(numel, dtype, device) if self.on_host else torch.empty(numel, dtype=dtype, device=device)

    def can_keep(self, tensor: Tensor, device: torch.device) -> bool:
        """Whether `tensor` lies where `empty` would put it."""
        return pinned.is_pinned(tensor, device) if self.on_host else tensor.device == device

    def staging(self, device: torch.device) -> Staging:
        if device not in self._stagings:
            self._stagings[device] = Staging(device)
        return self._stagings[device]

    def finish_copies(self) -> None:
        """Call this before the host reads or writes the state. See Note [Staged state] in staging.py."""
        for staging in self._stagings.values():
            staging.finish()

    def release_staging(self) -> None:
        for staging in self._stagings.values():
            staging.release()

    def copy_across(self, infos: Sequence[ParamInfo]) -> list[dict[str, Tensor]]:
        """Return complete copies of each parameter's state in the other memory. The state itself stays as it is."""
        self.finish_copies()
        others = [{key: self._counterpart(info, key) for key in info.state} for info in infos]
        try:
            for info, other in zip(infos, others, strict=True):
                copies.start(list(other.values()), list(info.state.values()))
        finally:
            for device in {info.device for info in infos}:
                copies.runtime(device).current_stream(device).synchronize()
        return others

    def switch(self, infos: Sequence[ParamInfo], others: Sequence[dict[str, Tensor]]) -> None:
        """Make the result of `copy_across` the state."""
        self.moves += 1
        leaving = [info for info in infos if self.on_host and is_asynchronous(info.device)]
        self._spare = {(info.row, key): tensor.detach() for info in leaving for key, tensor in info.state.items()}
        self.on_host = not self.on_host
        for info, other in zip(infos, others, strict=True):
            info.state = other

    def _counterpart(self, info: ParamInfo, key: str) -> Tensor:
        tensor, spare = info.state[key], self._spare.get((info.row, key))
        if self.on_host:
            return torch.empty_like(tensor, device=info.device)
        if spare is not None and (spare.shape, spare.dtype) == (tensor.shape, tensor.dtype) and has_memory(spare):
            return spare
        return pinned.empty(tensor.numel(), tensor.dtype, info.device)
