"""Muon's work and traffic on each rank at Llama-3-8B's layout. It counts the real plan, and times nothing."""

from __future__ import annotations

import math
from collections import Counter

import torch

from fused_dist_adam.options import Options
from fused_dist_adam.plan.layout import Item, plan_buckets
from fused_dist_adam.plan.waves import InBucket, Matrix, plan_waves
from fused_dist_adam.rules.muon_waves import wave_capacity

from .common import Report, parse_arguments
from .device_work import MATRICES

_GPU = torch.device("cuda")
_OTHERS = 2 * 128256 * 4096 + 65 * 4096  # AdamW's elements


def count(shards: int, replicas: int, layers: int = 32) -> dict[str, float]:
    shapes, ranks = MATRICES * layers, shards * replicas
    numel = sum(map(math.prod, shapes))
    capacity = Options().bucket_bytes(_GPU, shards, 4 * (numel + _OTHERS)) // 4
    buckets = plan_buckets([Item(row, math.prod(shape), None, capacity) for row, shape in enumerate(shapes)], shards)
    holdings = {member.row: InBucket(bucket, member.row) for bucket in buckets for member in bucket.members}
    matrices = [Matrix(*shape, 5, holdings[row].parts(0, math.prod(shape))) for row, shape in enumerate(shapes)]
    waves = plan_waves(matrices, shards, replicas, wave_capacity(Options(), _GPU, shards, numel))

    flops: Counter[object] = Counter()
    longest = away = 0
    for wave in waves:
        of_wave = {owner: sum(matrices[index].flops for index in indices) for owner, indices in wave.items()}
        flops.update(of_wave)
        longest += max(of_wave.values())
        for owner, indices in wave.items():
            away += sum(part.numel for at in indices for part in matrices[at].parts if part.holder != owner.shard)
    # Bytes that all ranks send. Gradients and weights travel in bf16, and the sums between replicas in fp32.
    adamw = numel * (4 * replicas * (shards - 1) + 8 * (replicas - 1))
    added = 4 * away + 2 * numel * (replicas - 1)
    return {
        "Waves": len(waves),
        "Busiest rank, times N": ranks * max(flops.values()) / flops.total(),
        "Busiest of each wave, times N": ranks * longest / flops.total(),
        "Sent, over AdamW": 1 + added / adamw,
    }


def run(device: str, tiny: bool) -> list[Report]:
    rows = []
    for shards, replicas in (8, 1), (64, 1), (8, 8):
        figures = count(shards, replicas, 2 if tiny else 32)
        rounded = {name: value if name == "Waves" else f"{value:.3f}" for name, value in figures.items()}
        rows.append({"Ranks, N": shards * replicas, "distributed_size": shards, **rounded})
    caption = "Llama-3-8B's matrices in bf16, with a GPU's default buckets. Work is a share of all Newton-Schulz FLOPs."
    return [Report("muon-work", caption, rows).show()]


if __name__ == "__main__":
    run(**vars(parse_arguments(__doc__)))
