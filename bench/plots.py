"""Draws the time of each collective against its size."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import collectives
import compare
import matplotlib.pyplot as plt


def draw(sweeps: Mapping[str, list[dict[str, Any]]], file: Path) -> None:
    """One row for each sweep, which is what `compare.py --json` writes."""
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "paceline", "font.size": 9})
    shape = len(sweeps), len(collectives.NAMES)
    figure, grid = plt.subplots(
        *shape, figsize=(12, 5), sharex=True, sharey=True, layout="constrained", squeeze=False
    )
    for (title, results), panels in zip(sweeps.items(), grid, strict=True):
        panels[0].set_ylabel(f"{title}: ms a call")
        for name, panel in zip(collectives.NAMES, panels, strict=True):
            rows = [row for row in results if row["collective"] == name]
            sizes = [row["bytes"] for row in rows]
            for library, marker in zip(rows[0]["seconds"], "os^", strict=False):
                times = [row["seconds"][library] * 1e3 for row in rows]
                panel.loglog(sizes, times, marker=marker, markersize=3, label=library)
            panel.set_xticks(sizes, map(compare.name_size, sizes), rotation=45, ha="right")
            panel.minorticks_off()
            panel.set_title(name)
            panel.grid(alpha=0.3)
    grid[0][0].legend(title="Lower is faster")
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def draw_losses(curves: Mapping[str, list[tuple[int, float]]], file: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "paceline", "font.size": 9})
    figure, panel = plt.subplots(figsize=(6.5, 3.5), layout="constrained")
    for (name, curve), style in zip(curves.items(), ["-", "-", "--", ":"], strict=False):
        panel.plot(*zip(*curve, strict=True), style, label=name)
    panel.set(xlabel="steps", ylabel="held-out loss of rank 0's model")
    panel.grid(alpha=0.3)
    panel.legend()
    figure.savefig(file, metadata={"Date": None, "Creator": None})
