"""Draws each workload's share of the machine's matrix peak."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from verify.benchmark.report import Standings


def draw(path: Path, ours: Standings, peaks: dict[str, float], model_name: str) -> None:
    workloads = list(next(iter(ours.values())))
    figure = Figure(figsize=(7.5, 1.5 + 0.4 * len(workloads)), layout="constrained")
    axes, places, thickness = figure.subplots(), np.arange(len(workloads)), 0.8 / len(ours)
    for index, (name, rows) in enumerate(ours.items()):
        shares = [row.share_of_peak or np.nan for row in rows.values()]
        bars = axes.barh(places + (index - (len(ours) - 1) / 2) * thickness, shares, thickness, label=name)
        axes.bar_label(bars, fmt="{:.0%}", padding=3, fontsize=8)
    axes.set_yticks(places, workloads)
    axes.set_ylim(len(workloads) - 0.5, -0.5)
    axes.set_xlim(0, max(1.0, axes.get_xlim()[1]))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    rates = ", ".join(f"{name} {peak / 1e9:,.0f} GOP/s" for name, peak in peaks.items())
    axes.set_xlabel(f"Time that the arithmetic takes at peak ({rates}) / time taken", fontsize=9)
    axes.set_title(f"Share of the machine's matrix peak: {model_name}", loc="left")
    figure.legend(loc="outside lower center", ncols=len(ours), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # text stays text, which keeps the file small
        figure.savefig(path, dpi=130)
