"""`python -m fused_dist_adam` prints versions and the status of each kernel backend."""

from __future__ import annotations

import argparse
import platform
from collections import Counter
from collections.abc import Sequence
from importlib import metadata

import torch

from .kernels import backend_status


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m fused_dist_adam", description="Print versions, and the status of each kernel backend."
    )
    parser.set_defaults(run=_print_status)
    options = parser.parse_args(arguments)
    options.run(options)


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
