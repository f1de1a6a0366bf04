"""The kernel that sums the peers' parts of a gradient message, against torch's additions and against a plain copy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fused_dist_adam.kernels import select_backend

from .common import Report, interleave, parse_arguments, require_agreement, timed
from .update import MOVER

TORCH = "torch's copy and additions"


def race(count: int, numel: int, backends: Sequence[str], device: str, rounds: int) -> list[dict[str, Any]]:
    # Successive calls take different messages, so that none finds its operands in a cache.
    messages = torch.randn(4, count, numel, dtype=torch.bfloat16, device=device)
    names = {**{f"Ours, {backend} backend": backend for backend in backends}, TORCH: "torch"}
    shards = {name: torch.empty(len(messages), numel, device=device) for name in names}
    calls: dict[str, list[Callable[[], object]]] = {}
    for name, backend_name in names.items():
        backend = select_backend(backend_name, messages.device, [])
        calls[name] = [backend.prepare_sum(parts, 1, out) for parts, out in zip(messages, shards[name], strict=True)]
    copies = messages.new_ones(len(messages), 2, (count + 2) * numel // 2)
    calls[MOVER] = [functools.partial(target.copy_, source) for source, target in copies]
    repeats = 10 if device == "cuda" else 1  # lets the host run ahead of the GPU, as it does in training

    def seconds(each: list[Callable[[], object]]) -> float:
        return timed(lambda: [call() for call in each], device) / len(each)

    timings = interleave({name: functools.partial(seconds, each * repeats) for name, each in calls.items()}, rounds)
    require_agreement("sums", shards, 0)
    work, nbytes = f"{count} bf16 parts of {numel:,}", messages[0].nbytes + shards[TORCH][0].nbytes
    return [
        {"Work": work, "Contestant": name, "ms": timing, "GB/s": nbytes / timing.median / 1e6}
        for name, timing in timings.items()
    ]


def run(device: str, tiny: bool, backends: Sequence[str] = ()) -> list[Report]:
    backends = backends or (["cpu"] if device == "cpu" else ["triton"] if torch.version.hip else ["triton", "cuda"])
    numel, rounds = (4096, 2) if tiny else (2**23, 11)
    rows = [row for count in (2, 8, 16) for row in race(count, numel, backends, device, rounds)]
    caption = f"One message summed into fp32, {rounds} rounds. GB/s counts each part and the result once."
    return [Report("message-sum", caption, rows).show()]


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
