"""Success against the number of demonstrations."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure

from tensor2robot.research import experiment

_LABELS = {"success": "Meta-learned kernel", "success_fine_tuned": "Pre-trained, then fine-tuned"}


def draw_curves(curves: Mapping[str, Mapping[int, Mapping[str, Any]]]) -> Figure:
    """Draws, for each method, the `mean` and `ci95` of each number of demonstrations."""
    figure = experiment.new_figure(6, 3.6)
    axes = figure.subplots()
    for name, curve in curves.items():
        counts = sorted(curve)
        means, errors = ([100 * curve[n][key] for n in counts] for key in ("mean", "ci95"))
        axes.errorbar(counts, means, errors, marker="o", capsize=3, label=_LABELS.get(name, name))
    counts = sorted({count for curve in curves.values() for count in curve})
    axes.set(xscale="log", ylim=(0, 100), xlabel="Demonstrations", ylabel="Success (%)")
    axes.set_xticks(counts, map(str, counts))
    axes.minorticks_off()
    axes.set_title("New kinds of Meta-World task")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    return figure
