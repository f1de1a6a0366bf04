"""The stages that measure speed and memory, and their targets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .. import low_bit, message_sum, muon, sharded_step, step, update
from .stage import Findings, Machine, Stage, Target

SHARE_OF_A_COPY = 0.9


def update_targets(rows: Sequence[Mapping[str, Any]], peer: str = update.TORCH) -> list[Target]:
    """Judge each of our rows in the table of `benchmarks.update` or `benchmarks.message_sum`."""
    ms = {(row["Work"], row["Contestant"]): row["ms"].median for row in rows}
    targets = []
    for (work, name), ours in ms.items():
        if not name.startswith("Ours"):
            continue
        if (work, update.MOVER) in ms:
            share = ms[work, update.MOVER] / ours
            claim = f"{name}, {work}: {share:.1%} of a device copy's bandwidth (target: {SHARE_OF_A_COPY:.0%})"
            targets.append(Target(claim, share >= SHARE_OF_A_COPY))
        lead = ms[work, peer] / ours
        targets.append(Target(f"{name}, {work}: {lead:.2f}x as fast as {peer} (target: ahead)", lead > 1))
    return targets


def bandwidth(machine: Machine) -> Findings:
    (report,) = update.run(machine.device, machine.tiny, machine.backends)
    (sums,) = message_sum.run(machine.device, machine.tiny, machine.backends)
    targets = update_targets(report.rows) + update_targets(sums.rows, message_sum.TORCH)
    return Findings(", ".join(machine.backends), [report.markdown(), sums.markdown()], targets)


def low_bit_targets(rows: Sequence[Mapping[str, Any]]) -> list[Target]:
    """Judge the table of `benchmarks.low_bit`."""
    leads = {row["Work"]: row["Time over 8-bit"] for row in rows if row["Contestant"] == low_bit.WIDE}
    return [
        Target(f"8-bit state, {work}: {lead:.2f}x as fast as fp32 moments (target: ahead)", lead > 1)
        for work, lead in leads.items()
    ]


def low_bit_update(machine: Machine) -> Findings:
    (report,) = low_bit.run(machine.device, machine.tiny, machine.backends)
    return Findings(", ".join(machine.backends), [report.markdown()], low_bit_targets(report.rows))


def step_on_one_card(machine: Machine) -> Findings:
    (report,) = sharded_step.run(machine.device, machine.tiny)
    return Findings("no traffic, and no target", [report.markdown()])


def step_against_peers(machine: Machine) -> Findings:
    reports = step.run(machine.device, machine.tiny)
    return Findings("the losses agree with DDP's; no target", [report.markdown() for report in reports])


def step_on_all_cards(machine: Machine) -> Findings:
    (report,) = sharded_step.run(machine.device, machine.tiny, machine.ranks)
    return Findings("no target", [report.markdown()])


def muon_step(machine: Machine) -> Findings:
    (report,) = muon.run(machine.device, machine.tiny)
    leads = {row["Contestant"]: row["Time over ours"] for row in report.rows}
    peers = (muon.DDP, muon.ZERO) if machine.ranks > 1 else ()  # on one card there is no work to divide
    targets = [Target(f"Muon: {leads[peer]:.2f}x as fast as {peer} (target: ahead)", leads[peer] > 1) for peer in peers]
    return Findings("the losses agree with torch's Muon", [report.markdown()], targets)


BANDWIDTH = Stage("update", bandwidth, seconds=180, gigabytes=14)
LOW_BIT = Stage("low-bit-update", low_bit_update, seconds=120, gigabytes=6)
SHARDED_STEP = Stage("sharded-step", step_on_one_card, seconds=180, gigabytes=30)
PEERS = Stage("step", step_against_peers, seconds=240, cards=2, gigabytes=20)
SHARDED_STEP_ON_NCCL = Stage("sharded-step-nccl", step_on_all_cards, seconds=180, cards=2, gigabytes=38)
MUON = Stage("muon-step", muon_step, seconds=180, gigabytes=16)
STAGES = [BANDWIDTH, LOW_BIT, SHARDED_STEP, MUON, PEERS, SHARDED_STEP_ON_NCCL]
