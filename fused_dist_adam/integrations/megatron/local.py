"""A plain fused Adam over this rank's fragments, which reads their gradients in Megatron's buffers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._platform.copies import Downloads
from ...checkpoint import values
from ...kernels import Master
from ...kernels.precision import REMAINDER_DTYPES, narrow_remainder, read_master, split_master
from ...optim.distributed import DistributedFusedAdam
from ...state.formats import MASTER, MOMENTS, REMAINDER, runs
from .shards import Owned

STATE_KEYS = ("param", "exp_avg", "exp_avg_sq")  # Megatron's names


class LocalAdam(DistributedFusedAdam):
    _standalone = True

    def __init__(
        self,
        groups: Sequence[Mapping[str, Any]],
        owned: Sequence[Owned],
        device: torch.device,
        low_bit: bool,
        **options: Any,
    ) -> None:
        self._low_bit = low_bit
        self.device = device
        self._views = {part: part.weight.detach().requires_grad_() for part in owned}
        views_of: dict[Tensor, list[Tensor]] = {}
        for part, view in self._views.items():
            view.grad_dtype = None  # Megatron may keep fp32 gradients of 16-bit weights
            views_of.setdefault(part.param, []).append(view)
        local = [{**group, "params": [v for p in group["params"] for v in views_of.get(p, ())]} for group in groups]
        if not owned:  # an optimizer must have a parameter
            local[0]["params"] = [torch.empty(0, device=device)]
        super().__init__(local, **options)
        infos = {info.param: info for info in self._engine.infos}
        self._infos = {part: infos[view] for part, view in self._views.items()}
        for part, info in self._infos.items():
            info.first_index = part.start
        self._sources: list[Tensor] = []
        self._gradients: list[Tensor] = []

    def gradients(self) -> list[Tensor]:
        """Each fragment's part of its parameter's `main_grad`."""
        sources = [part.param.main_grad for part in self._views]
        if list(map(id, sources)) != list(map(id, self._sources)):
            self._sources = sources
            self._gradients = [part.param.main_grad.view(-1)[part.start : part.stop] for part in self._views]
        return self._gradients

    def squared_norms(self) -> Tensor:
        """One fp64 number for each fragment."""
        if not self._views:
            return torch.zeros(0, dtype=torch.float64, device=self.device)
        self._offer([True] * len(self._views))
        return self._engine.router.decide().statistics([info.row for info in self._infos.values()])[0]

    def update(self, chosen: Sequence[bool], scale: Tensor) -> None:
        """Step the chosen fragments, with their gradients multiplied by `scale`."""
        if any(chosen):
            self._offer(chosen)
            self.grad_scale = scale.double().reciprocal()  # GradScaler's way to have the kernel divide
            self.step()
            del self.grad_scale

    def read(self, part: Owned) -> dict[str, Tensor]:
        """A fragment's state under `STATE_KEYS`. Only what has to be decoded is a copy."""
        precision, state = self._infos[part].precision, self._state_of(part)
        if precision.is_coded:
            return self._decode_to_host(part)
        master = part.weight
        if precision.master != Master.NONE:
            master = read_master(
                part.weight, state[REMAINDER if precision.master == Master.REMAINDER else MASTER], precision
            )
        return {"param": master, "exp_avg": state["exp_avg"], "exp_avg_sq": state["exp_avg_sq"]}

    def steps_of(self, part: Owned) -> int:
        return int(self._state_of(part)["step"])

    def write(self, part: Owned, saved: Mapping[str, Tensor], steps: int) -> None:
        state = self._state_of(part)
        self._infos[part].formats.moments.write({key: saved[key] for key in MOMENTS[:2]}, state)
        state["step"].fill_(steps)
        self.write_master(part, saved["param"])

    def write_master(self, part: Owned, master: Tensor) -> None:
        """Set a fragment's master weight, and its weight in the model to match."""
        kind, state = self._infos[part].precision.master, self._state_of(part)
        for run in runs(len(master), self.device):
            floats = master[run].detach().to(self.device, torch.float32)
            if kind in REMAINDER_DTYPES:
                _split_into(floats, part.weight[run], state[REMAINDER][run])
                continue
            if kind == Master.COPY:
                state[MASTER][run] = floats
            part.weight[run] = floats

    def _decode_to_host(self, part: Owned) -> dict[str, Tensor]:
        """In fp32 the state is four times as large, and might not fit on the device."""
        info, downloads = self._infos[part], Downloads()
        decoded = {key: torch.empty(info.numel, dtype=torch.float32, device="cpu") for key in STATE_KEYS}
        for key, flat in decoded.items():
            values.read_owned(info, MASTER if key == "param" else key, flat, {}, downloads)
        downloads.finish()
        return decoded

    def _state_of(self, part: Owned) -> Mapping[str, Tensor]:
        if self._engine.domain.state.was_edited(self.state):  # a script that clears the state resets it, as in torch
            self._lifecycle.current()
        info, state = self._infos[part], self._engine.domain.state
        state.expect_moves()
        return {"step": state.steps[info.row], **info.state}

    def _offer(self, chosen: Sequence[bool]) -> None:
        for view, grad, is_chosen in zip(self._views.values(), self.gradients(), chosen, strict=True):
            view.grad = grad if is_chosen else None


def _split_into(master: Tensor, weights: Tensor, remainders: Tensor) -> None:
    weight, remainder = split_master(master)
    # Megatron rounds ties to even. Where the model has such a weight, keep it, and lose the master's last bit.
    tie = (weights != weight) & (weights == master.bfloat16())
    remainders.copy_(narrow_remainder(remainder.masked_fill(tie, torch.iinfo(torch.int16).max), remainders.dtype))
    weights.copy_(torch.where(tie, weights, weight))
