"""Continues a run that DeepSpeed's ZeRO began, at any stage and on any number of ranks.

DeepSpeed's own `ds_to_universal` joins the ranks' flat parts into a file for each parameter, which this module reads.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..checkpoint.foreign import CONVERT_DEEPSPEED
from ..checkpoint.schema import bare_name
from ..state.formats import MASTER

__all__ = ["read_state_dict"]

_FILES = {"exp_avg": "exp_avg.pt", "exp_avg_sq": "exp_avg_sq.pt", MASTER: "fp32.pt"}


def read_state_dict(folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """Return a dict for `optimizer.load_state_dict`, from the output folder of `ds_to_universal`.

    Parameters are matched by their names in `model`, whose weights the script loads itself. The tensors are mapped from
    their files, so a rank reads only its part. As under DeepSpeed, the files are unpickled in full: read only a
    checkpoint that you trust, with DeepSpeed installed.
    """
    folder = Path(folder)
    if not (folder / "zero" / "optimizer_state.pt").is_file():
        raise ValueError(f"{folder} is not a universal checkpoint of DeepSpeed. {CONVERT_DEEPSPEED}, and pass that")
    saved = _read(folder / "zero" / "optimizer_state.pt")
    # Shapes are listed by flat tensor, and stage 3 cuts a large group into several of those.
    flat_groups = [group for group in saved["param_groups"] for _ in group["params"]]
    group_of: dict[str | None, dict[str, Any]] = {}
    frozen: set[str] = set()
    for listed in map(_read, folder.glob("*model_states.pt")):
        group_of |= {name: flat_groups[index] for index, shapes in enumerate(listed["param_shapes"]) for name in shapes}
        frozen.update(listed.get("frozen_param_shapes") or ())
    their_name = {bare_name(name): name for name in (*frozen, *group_of)}  # either run may have wrapped some layers
    names = {
        id(param): name if name in group_of or name in frozen else their_name.get(bare_name(name), name)
        for name, param in model.named_parameters()
    }
    state: dict[int, dict[str, Any]] = {}
    groups, position = [], 0
    for index, group in enumerate(optimizer.param_groups):
        settings = []
        for key, param in enumerate(group["params"], position):
            name = names.get(id(param))
            if name in group_of:
                theirs = group_of[name]
                state[key] = _entry(folder / "zero" / str(name), param, _step_of(saved, theirs))
                settings.append({key: value for key, value in theirs.items() if key not in ("params", "step")})
            elif param.requires_grad and name not in frozen:
                raise ValueError(
                    f"the checkpoint has no parameter {name!r}, but {next(iter(group_of), None)!r} and others; pass "
                    "the module that deepspeed.initialize() got, without a wrapper"
                )
        if any(each != settings[0] for each in settings):
            raise ValueError(
                f"the parameters of group {index} had different settings under DeepSpeed; build the same groups"
            )
        keys = list(range(position, position := position + len(group["params"])))
        groups.append((settings[0] if settings else dict(group)) | {"params": keys})
    return {"state": state, "param_groups": groups}


def _entry(folder: Path, param: Tensor, step: Any) -> dict[str, Any]:
    entry = {"step": _read(folder / "step.pt") if (folder / "step.pt").is_file() else step}
    for key, file in _FILES.items():
        stored = _read(folder / file)
        tensor = stored["param"] if isinstance(stored, dict) else stored
        is_flat = tensor.shape == (param.numel(),)  # as stage 3 leaves it. Loading refuses any other wrong shape
        entry[key] = tensor.view(param.shape) if is_flat else tensor
    return entry


def _step_of(saved: dict[str, Any], group: dict[str, Any]) -> Any:
    """Stage 3 writes no count for each parameter. It updates all of them in every step, so one count serves."""
    entries = saved.get("optimizer_state_dict", {}).get("state", {}).values()
    return next((entry["step"] for entry in entries if "step" in entry), group.get("step"))


def _read(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=False, mmap=True)
