"""Write reports between their markers in docs/, and draw the charts."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from .common import Report
from .step import FLOOR, OURS

_OURS, _PEER, _TEXT = "#1f6feb", "#adb5bd", "#24292f"


def publish(reports: Sequence[Report], docs: Path) -> None:
    for report in reports:
        start, end = f"<!-- {report.name} -->", f"<!-- /{report.name} -->"
        (page,) = (page for page in docs.glob("*.md") if start in page.read_text())
        before, _, after = re.split(f"(?s){start}(.*?){end}", page.read_text())
        page.write_text(f"{before}{start}\n{report.markdown()}\n\nMeasured on {report.hardware}.\n{end}{after}")
        if report.name == "step":
            draw(report, docs / "step.svg")
        if report.curves:
            draw_curves(report, docs / f"{report.name}.svg")


def draw(report: Report, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = sorted((row for row in report.rows if row["Contestant"] != FLOOR), key=lambda row: -row["ms"].median)
    names = [row["Contestant"].replace(OURS, "fused_dist_adam") for row in rows]
    colors = [_OURS if row["Contestant"].startswith(OURS) else _PEER for row in rows]
    panels = {
        "Training step, ms": [row["ms"].median for row in rows],
        "Peak memory a rank, MB": [row["Peak MB a rank"] for row in rows],
    }
    with matplotlib.rc_context({"svg.hashsalt": "step", "svg.fonttype": "none", "text.color": _TEXT}):
        figure = Figure(figsize=(9, 3), layout="constrained")
        for axes, (title, values) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
            axes.bar_label(axes.barh(names, values, color=colors), fmt="{:,.0f}", padding=3)
            axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
            axes.set(xticks=[], xlim=(0, 1.15 * max(values)))
            axes.tick_params(length=0)
            axes.spines[:].set_visible(False)
        figure.supxlabel(f"{report.caption}\n{report.hardware}. Lower is better.", fontsize=8)
        figure.savefig(path, metadata={"Date": None})


def draw_curves(report: Report, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"svg.hashsalt": report.name, "svg.fonttype": "none", "text.color": _TEXT}):
        figure = Figure(figsize=(9, 3.2), layout="constrained")
        panels = figure.subplots(1, len(report.curves), squeeze=False)[0]
        for axes, (title, curves) in zip(panels, report.curves.items(), strict=True):
            lines, names = {}, list(dict.fromkeys(name for name, _, _ in curves))
            for name, steps, losses in curves:
                color, width = [(_PEER, 3), (_OURS, 1), (_TEXT, 1)][names.index(name)]
                (lines[name],) = axes.plot(steps, losses, color=color, linewidth=width)
            axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
            axes.set(xlabel="Step", ylabel="Held-out loss")
            axes.legend(lines.values(), [f"{name}, each seed" for name in lines], frameon=False)
            axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None})
