"""`python -m fused_dist_adam` prints versions and each kernel backend's status; `plan` chooses `distributed_size`."""

from __future__ import annotations

import argparse
import functools
import platform
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from importlib import metadata

import torch

from . import planning
from ._platform import spellings
from .kernels import backend_status


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m fused_dist_adam", description="Print versions, and the status of each kernel backend."
    )
    parser.set_defaults(run=_print_status)
    _add_plan(parser.add_subparsers(title="commands").add_parser("plan", help="choose a distributed_size"))
    options = parser.parse_args(spellings.join_units(sys.argv[1:] if arguments is None else arguments))
    options.run(options)


def _add_plan(parser: argparse.ArgumentParser) -> None:
    parser.description = "Calculate memory and traffic for each distributed_size, and recommend one."
    add = parser.add_argument

    def add_choice(flag: str, choices: Collection[str], default: str, text: str) -> None:
        read = spellings.precision if flag == "--precision" else spellings.name
        add(flag, type=read, choices=choices, default=default, help=f"{text} (default: {default})")

    add("--parameters", type=spellings.parameters, required=True, help="in the whole model, such as 8B, 125M or 1.5e9")
    add_choice("--precision", planning.PRECISIONS, "bf16", "of the weights")
    add("--world-size", type=spellings.count, required=True, help=f"ranks in the job, up to {planning.MOST_RANKS}")
    add("--ranks-per-node", type=spellings.count, default=8, help=f"up to {planning.MOST_RANKS_PER_NODE} (default: 8)")
    add(
        "--memory-gb",
        type=spellings.gigabytes,
        required=True,
        help="what a rank can spare for weights, gradients and state, such as 40, 40GB or 40GiB",
    )
    add("--model-parallel", type=spellings.count, default=1, help="consecutive ranks that split the model (default: 1)")
    add_choice("--backend", planning.BACKENDS, "nccl", "of torch.distributed")
    add_choice("--state", planning.STATES, "fp32", "fp32 for AdamW, 8bit for AdamW8bit")
    add("--muon-share", type=float, default=0, help="the fraction of the parameters that Muon updates, such as 0.87")
    add("--largest-matrix", type=spellings.parameters, default=0, help="Muon's, in elements, such as 59M")
    add("--offload-state", action="store_true", help="keep the state on the host, as offload_state=True does")
    add_choice(
        "--wrapper",
        planning.WRAPPERS,
        "none",
        "a kept DistributedDataParallel wrapper, as under trainers: with its defaults, with "
        'gradient_as_bucket_view=True, or taken over by grad_mode="sharded"',
    )
    passes = parser.add_mutually_exclusive_group().add_argument
    passes("--accumulate", action="store_true", help="several backward passes a step, each of which is reduced")
    passes(
        "--no-sync", action="store_true", help="several backward passes a step under no_sync(), as trainers run them"
    )
    parser.set_defaults(run=functools.partial(_print_plan, parser))


def _print_plan(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    try:
        cluster = planning.Cluster(options.world_size, options.ranks_per_node, options.model_parallel, options.backend)
        habits = options.accumulate, options.wrapper, options.no_sync
        setup = planning.Setup(
            options.state, options.offload_state, *habits, options.muon_share, options.largest_matrix
        )
    except ValueError as error:
        parser.error(str(error))
    budget = options.memory_gb * 1e9
    costs = cluster.costs(options.parameters, options.precision, setup)
    leaner = {other: cluster.costs(options.parameters, options.precision, other) for other in setup.leaner()}
    print(planning.tabulate(costs, budget, leaner))
    if planning.recommend(costs, budget) is None:
        parser.exit(1)


def _print_status(options: argparse.Namespace) -> None:
    rows = {
        "fused_dist_adam": _version("fused_dist_adam"),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": _version("triton"),
        "GPUs": _gpus(),
        **{f"{name} backend": status for name, status in backend_status().items()},
    }
    for label, value in rows.items():
        print(f"{label:<16} {value}")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _gpus() -> str:
    names = Counter(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))
    return ", ".join(f"{count} x {name}" for name, count in names.items()) or "none"


if __name__ == "__main__":
    main()
