"""The memory and traffic of each `distributed_size`, and what to try if none fits."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from .options import Options, default_bucket_bytes
from .rules.launches import WINDOW_BYTES
from .rules.muon_waves import IN_FLIGHT, wave_capacity
from .state.memory import BUFFERS

PRECISIONS = {"fp32": (4, 0), "bf16": (2, 2), "fp16": (2, 4)}  # bytes of a weight, and of its master
STATES = ("fp32", "8bit")
# How many whole copies of the gradients a DDP wrapper holds. One that `grad_mode="sharded"` has taken over holds none.
WRAPPERS = {"none": 0, "default": 2, "bucket-view": 1, "sharded": 0}
BACKENDS = ("nccl", "gloo")
MOST_RANKS = 2**20
MOST_RANKS_PER_NODE = 1024
_GRADIENT = 4
_MOMENTS = 8
_MOMENTS_8BIT = 2 + 4 / 32  # with a header for each block
_PIPELINE = 2


@dataclass(frozen=True)
class Setup:
    """The choices, other than the size, that change a rank's memory."""

    state: str = "fp32"
    offload_state: bool = False
    accumulates: bool = False  # several backward passes a step, each of which is reduced
    wrapper: str = "none"
    holds_back: bool = False  # several backward passes a step, all but the last under no_sync()
    muon_share: float = 0  # of the parameters. They have one moment, where AdamW's have two
    largest_matrix: float = 0  # the elements of Muon's

    def __post_init__(self) -> None:
        if not 0 <= self.muon_share <= 1:
            raise ValueError(f"--muon-share {self.muon_share:g} must be a fraction from 0 to 1, such as 0.87")
        if self.muon_share and self.state != "fp32":
            raise ValueError("Muon has no 8-bit state; drop --state 8bit or --muon-share")
        if self.largest_matrix and not self.muon_share:
            raise ValueError("--largest-matrix sizes Muon's buffers; pass --muon-share too")

    def state_bytes(self, precision: str) -> float:
        """Of one parameter's moments and master weight."""
        master = PRECISIONS[precision][1]
        if self.state == "fp32":
            return _MOMENTS * (1 - self.muon_share / 2) + master
        return _MOMENTS_8BIT + (1 if precision == "bf16" else master)

    def gradient_bytes(self, precision: str) -> int:
        """Of one element of the shard. A second backward must not be added in bf16."""
        return 2 if (self.state, precision) == ("8bit", "bf16") and not self.accumulates else _GRADIENT

    def leaner(self) -> list[Setup]:
        """Those that add 8-bit state, offloading or both. Offloading is later, since it slows each step.

        Whole gradients are the first thing to give up, since that changes no result.
        """
        wrapper = "none" if self.wrapper == "none" else "sharded"
        sharded = replace(self, wrapper=wrapper, accumulates=self.accumulates or self.holds_back, holds_back=False)
        if sharded != self:  # the same job, with each backward reduced into shards
            return [sharded, *sharded.leaner()]
        states = STATES[:1] if self.muon_share else STATES
        others = (replace(self, state=state, offload_state=off) for off in (False, True) for state in states)
        return [
            other
            for other in others
            if other != self and other.offload_state >= self.offload_state and self.state in ("fp32", other.state)
        ]


_DEFAULTS = Setup()


@dataclass(frozen=True)
class Cost:
    """Bytes for one rank: what it holds, and what it sends in a step, on average over the ranks."""

    size: int
    weights: float
    gradients: float
    state: float
    buffers: float
    within_nodes: float
    between_nodes: float
    weights_between_nodes: float  # the part of `between_nodes` that cannot overlap backward
    host: float = 0  # offloaded state, which is no part of `memory`

    @property
    def memory(self) -> float:
        return self.weights + self.gradients + self.state + self.buffers


@dataclass(frozen=True)
class Cluster:
    """Ranks are numbered node by node, and `model_parallel` consecutive ones split the model evenly."""

    world_size: int
    ranks_per_node: int
    model_parallel: int = 1
    backend: str = "nccl"

    def __post_init__(self) -> None:
        for flag, value, most in (
            ("--world-size", self.world_size, MOST_RANKS),
            ("--ranks-per-node", self.ranks_per_node, MOST_RANKS_PER_NODE),
        ):
            if value > most:
                raise ValueError(f"{flag} {value} is above the limit of {most}; it counts processes, one for each GPU")
        if self.world_size % self.model_parallel:
            raise ValueError(f"--model-parallel {self.model_parallel} does not divide --world-size {self.world_size}")
        if max(self.model_parallel, self.ranks_per_node) % min(self.model_parallel, self.ranks_per_node):
            raise ValueError(
                f"one of --model-parallel {self.model_parallel} and --ranks-per-node {self.ranks_per_node} must divide "
                "the other"
            )

    @property
    def data_parallel(self) -> int:
        return self.world_size // self.model_parallel

    def costs(self, parameters: float, precision: str, setup: Setup = _DEFAULTS) -> list[Cost]:
        ranks = self.data_parallel
        small = [size for size in range(1, math.isqrt(ranks) + 1) if ranks % size == 0]
        sizes = sorted({*small, *(ranks // size for size in small)})
        return [self._cost(parameters / self.model_parallel, precision, size, setup) for size in sizes]

    def _cost(self, parameters: float, precision: str, size: int, setup: Setup) -> Cost:
        weight = PRECISIONS[precision][0]
        ranks, owned = self.data_parallel, parameters / size
        replicas = ranks // size
        per_node = max(1, self.ranks_per_node // self.model_parallel)  # data-parallel ranks
        in_rings = self.backend == "nccl"
        device = torch.device("cuda" if in_rings else "cpu")
        shards_cross = _crossing_in_shard_groups(ranks, per_node, size, in_rings)

        # bf16 gradients travel as they are over gloo, and within a node on NCCL.
        is_narrow = precision == "bf16" and not setup.holds_back and not (in_rings and shards_cross)
        scattered, gathered = (size - 1) * owned * (weight if is_narrow else _GRADIENT), (size - 1) * owned * weight
        all_reduced = 2 * (replicas - 1) / replicas * owned * _GRADIENT
        between = (scattered + gathered) * shards_cross + all_reduced * _crossing_in_replicas(ranks, per_node, size)

        bucket = default_bucket_bytes(device, size, parameters * _GRADIENT)
        in_flight = min(_PIPELINE * bucket, parameters * _GRADIENT) if size > 1 else 0
        state = owned * setup.state_bytes(precision)
        staging = min(BUFFERS * WINDOW_BYTES, state) if setup.offload_state else 0
        # One rank alone has no shards, and keeps autograd's own gradients.
        gradient = setup.gradient_bytes(precision) if ranks > 1 or precision != "bf16" else weight
        gradients = owned * gradient + (parameters * _GRADIENT if setup.holds_back and ranks > 1 else 0)
        if copies := WRAPPERS[setup.wrapper]:  # it all-reduces whole gradients, in the weights' type
            gradients, scattered, in_flight = copies * parameters * weight, 0, 0
            all_reduced = 2 * (ranks - 1) / ranks * parameters * weight
            between = gathered * shards_cross + all_reduced * _crossing_in_replicas(ranks, per_node, 1)
        # Muon's directions go to their owners and back in bf16, and the replicas gather each other's results.
        matrices = parameters * setup.muon_share
        exchanged, shared = 4 * matrices / ranks * (size - 1) / size, 2 * matrices / size * (replicas - 1) / replicas
        between += exchanged * _crossing_in_shard_groups(ranks, per_node, size, False)
        between += shared * _crossing_in_replicas(ranks, per_node, size)
        waves = _wave_bytes(matrices, setup.largest_matrix, device, size, replicas)
        return Cost(
            size,
            weights=parameters * weight,
            gradients=gradients,
            state=0 if setup.offload_state else state,
            buffers=staging + waves + (in_flight if in_rings else 2 * in_flight * (size - 1) / size),
            within_nodes=max(0.0, scattered + gathered + all_reduced + exchanged + shared - between),
            between_nodes=between,
            weights_between_nodes=gathered * shards_cross,
            host=state if setup.offload_state else 0,
        )


def _wave_bytes(numel: float, largest: float, device: torch.device, size: int, replicas: int) -> float:
    """Roughly, Muon's buffers for matrices of `numel` elements in all. See rules/muon_waves.py."""
    own = max(largest, numel / (size * replicas))
    wave = min(own, max(largest, wave_capacity(Options(), device, size, numel)))
    in_flight = 1 if size * replicas == 1 else IN_FLIGHT + (replicas > 1)
    held, owned = min(in_flight * wave * replicas, numel / size), min(IN_FLIGHT * wave, own) * (size > 1)
    return 2 * (held + owned + 4 * wave)  # in bf16; the products need room for four matrices


@functools.cache
def _crossing_in_shard_groups(ranks: int, per_node: int, size: int, in_rings: bool) -> float:
    """The share of messages that leave their node, when ranks send to the next in a ring, or straight to all."""
    groups, period = ranks // size, per_node // math.gcd(per_node, size)  # the groups' places in their nodes repeat
    crossing = 0
    for index in range(min(groups, period)):
        on_first = min(size, per_node - index * size % per_node)
        full_nodes, on_last = divmod(size - on_first, per_node)
        if in_rings:
            links = 1 + full_nodes + bool(on_last) if on_first < size else 0
        else:
            links = size**2 - on_first**2 - full_nodes * per_node**2 - on_last**2
        crossing += links * len(range(index, groups, period))
    return crossing and crossing / (ranks * (1 if in_rings else size - 1))


@functools.cache
def _crossing_in_replicas(ranks: int, per_node: int, size: int) -> float:
    """The same for the rings of every `size`th rank."""
    if size >= per_node:  # no two members share a node
        return float(size < ranks)
    nodes = (last // per_node + 1 for last in range(ranks - size, ranks))  # each ring visits all up to its last rank's
    return sum(count for count in nodes if count > 1) / ranks


def recommend(costs: list[Cost], budget: float) -> Cost | None:
    """Of the sizes that fit, prefer those that gather within nodes; then less traffic between nodes; then memory."""
    fitting = (cost for cost in costs if cost.memory <= budget)
    return min(fitting, key=lambda c: (c.weights_between_nodes > 0, round(c.between_nodes), c.memory), default=None)


def tabulate(costs: list[Cost], budget: float, leaner: Mapping[Setup, list[Cost]]) -> str:
    """A Markdown table in gigabytes, and the recommendation. `leaner` has the costs of what to try if nothing fits."""
    titles = ["distributed_size", "Memory", "Fits", "Sent within nodes", "Sent between nodes", "Of which weights"]
    rows = [titles, ["-" * (len(title) - 1) + ":" for title in titles]]
    for cost in costs:
        sent = map(_gigabytes, (cost.within_nodes, cost.between_nodes, cost.weights_between_nodes))
        rows.append([str(cost.size), _gigabytes(cost.memory), "yes" if cost.memory <= budget else "no", *sent])
    lines = ["| " + " | ".join(map(str.rjust, row, map(len, titles))) + " |" for row in rows]
    legend = "Calculated gigabytes for one rank; traffic is for one step. Memory leaves out the activations."
    return "\n".join([legend, "", *lines, "", _advice(costs, budget, leaner)])


def _advice(costs: list[Cost], budget: float, leaner: Mapping[Setup, list[Cost]]) -> str:
    best = recommend(costs, budget)
    if best is None:
        return _ways_to_fit(costs, budget, leaner)
    if best.weights_between_nodes:
        reason = "no size that keeps a shard group within a node fits, and this one sends least between nodes"
    elif best.between_nodes and best.size == 1:
        reason = "it fits unsharded, so only gradients cross between nodes, and they overlap backward"
    elif best.between_nodes:
        reason = "weights stay within nodes, and the gradients that cross them overlap backward"
    else:
        reason = "nothing leaves the node, and it needs the least memory"
    pinning = f" Each rank pins {_gigabytes(best.host)} GB on the host." if best.host else ""
    return f"Use distributed_size={best.size}: {reason}.{pinning}"


def _ways_to_fit(costs: list[Cost], budget: float, leaner: Mapping[Setup, list[Cost]]) -> str:
    ways = []
    for setup, others in leaner.items():
        if (best := recommend(others, budget)) is not None:
            name = "MuonAdamW" if setup.muon_share else "AdamW8bit" if setup.state == "8bit" else "AdamW"
            options = f"distributed_size={best.size}" + ", offload_state=True" * setup.offload_state
            if setup.wrapper == "sharded":
                options += ', grad_mode="sharded"' + ", shard_accumulation=True" * setup.accumulates
            pinned = f", and {_gigabytes(best.host)} GB pinned on the host" if best.host else ""
            habit = ", accumulating without no_sync()" if setup.accumulates and setup.wrapper == "none" else ""
            ways.append(f"- {name}({options}): {_gigabytes(best.memory)} GB{pinned}{habit}")
    if ways:
        return "\n".join(
            [f"No size fits in {budget / 1e9:g} GB as it is. Use the first of these that suits you:", *ways]
        )
    least = min((cost for each in (costs, *leaner.values()) for cost in each), key=lambda cost: cost.memory)
    tried = "offloading" if any(setup.muon_share for setup in leaner) else "8-bit state and offloading"
    return (
        f"No size fits in {budget / 1e9:g} GB, even with {tried}. The least is "
        f"{_gigabytes(least.memory)} GB, of which {_gigabytes(least.weights)} GB are weights, which only "
        "--model-parallel splits."
    )


def _gigabytes(nbytes: float) -> str:
    return f"{nbytes / 1e9:,.{1 if nbytes >= 1e10 else 2 if nbytes >= 1e8 or not nbytes else 4}f}"
