"""The chart in docs/performance.md. It is drawn in the scratch folder, from which it can be copied."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def draw(path: Path, ratios: Mapping[str, float], errors: Mapping[str, str], hardware: str) -> None:
    names = sorted(ratios, key=ratios.__getitem__)
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    colours = ["#1f6feb" if name.startswith("gpucache") else "#9aa4af" for name in names]
    bars = axes.barh(names, [ratios[name] for name in names], color=colours)
    labels = [f"{ratios[name]:.1f}   (pixel error {errors[name].split(',')[0]})" for name in names]
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.set(xlim=(0, 1.4 * max(ratios.values())), xlabel="images a second, against the lazy DataLoader")
    axes.set_title(f"Photographs to 224 x 224 batches\n{hardware}", loc="left", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gpucache"}):
        figure.savefig(path, metadata={"Date": None})
