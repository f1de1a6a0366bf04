"""The report that ends a run: short enough to paste into a bug report."""

from __future__ import annotations

import platform
import subprocess
from collections import Counter
from collections.abc import Sequence
from importlib import metadata

import torch

from .build import ROOT
from .stage import Machine, Result, Verdict

_MISSED_STATUS = 3  # 2 is argparse's


def conclude(results: Sequence[Result], machine: Machine, left_out: int = 0) -> tuple[str, int]:
    """The last line of the report, and the command's exit status. `left_out` counts stages that were not asked for."""
    names = {verdict: [result.stage for result in results if result.verdict == verdict] for verdict in Verdict}
    if names[Verdict.FAILED] or names[Verdict.TIMED_OUT]:
        word, status = "FAILED", 1
    elif names[Verdict.MISSED]:
        word, status = "MISSED A TARGET", _MISSED_STATUS
    elif not set(names[Verdict.PASSED]) - {"build"} and names[Verdict.NOT_RUN]:
        word, status = "NOTHING CHECKED", 1
    else:
        word, status = "INCOMPLETE" if names[Verdict.NOT_RUN] else "PASSED", 0
    parts = [f"{len(names.pop(Verdict.PASSED))} of {len(results)} stages passed"]
    parts += [f"{verdict.lower()}: {', '.join(stages)}" for verdict, stages in names.items() if stages]
    if left_out:
        parts.append(f"{left_out} more were not asked for")
    if machine.rehearsal:
        parts.append("a rehearsal on the CPU, which says nothing about a GPU")
    elif machine.tiny:
        parts.append("tiny sizes, which say nothing about speed")
    return f"{word}: {'; '.join(parts)}", status


def render(results: Sequence[Result], machine: Machine, setting: str, conclusion: str) -> str:
    lines = ["## fused_dist_adam on a GPU", "", setting, "", "| Stage | Verdict | Seconds | |", "|---|---|---|---|"]
    for result in results:
        summary = result.findings.summary.replace("|", "/")
        lines.append(f"| {result.stage} | {result.verdict} | {result.seconds:.0f} | {summary} |")
    for result in results:
        if result.findings.tables:
            lines += ["", f"### {result.stage}", "", "\n\n".join(result.findings.tables)]
        if result.findings.targets:
            lines.append("")
        for target in result.findings.targets:
            lines.append(f"- {'Not judged' if machine.tiny else 'Met' if target.met else 'MISSED'}: {target.claim}")
    return "\n".join([*lines, "", conclusion, ""])


def describe(machine: Machine) -> str:
    """The versions and the cards."""
    versions = {
        "commit": _first_word("git", "describe", "--always", "--dirty"),
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "Triton": next((package.version for package in metadata.distributions(name="triton")), "unknown"),
    }
    cards = "No card"
    if not machine.rehearsal:
        versions["ROCm" if torch.version.hip else "CUDA"] = torch.version.hip or torch.version.cuda
        if torch.distributed.is_nccl_available():
            versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
        versions["driver"] = _first_word("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        names = Counter(torch.cuda.get_device_name(index) for index in range(machine.cards))
        cards = f"{', '.join(f'{count} x {name}' for name, count in names.items())}, {machine.free_gb:.0f} GB free"
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    return f"{cards}; backends: {', '.join(machine.backends)}; {listed}."


def _first_word(*command: str) -> str:
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL, timeout=20).split()[0]
    except (OSError, IndexError, subprocess.SubprocessError):
        return "unknown"
