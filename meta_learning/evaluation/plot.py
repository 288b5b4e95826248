"""The report of `evaluate_recorded_tasks`, as a picture."""

import io
import math
import warnings

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tensor2robot.meta_learning.evaluation.tables import Report, all_metrics, by_condition, counted

_PANELS_ACROSS = 2


def plot_report(report: Report) -> bytes:
    """Returns a PNG of each condition's error, the model's gains, and each label's own error."""
    counts = report["num_demos"]
    panels = {report["error"].capitalize(): all_metrics(report)}
    panels["That minus the model's (above 0: the model is better)"] = report["gains"]
    panels |= {f"Of {label} alone": cells for label, cells in report["by_label"].items()}
    panels = {title: by_condition(cells, counts) for title, cells in panels.items() if cells}
    conditions = list(next(iter(panels.values())))
    across = min(len(panels), _PANELS_ACROSS)
    down = math.ceil(len(panels) / across)
    size = 2.2 + 4.2 * across, 0.7 + down * (0.8 + 0.36 * len(conditions))
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(size, dpi=110, layout="constrained")
        first = None
        for number, (title, rows) in enumerate(panels.items()):
            axes = figure.add_subplot(down, across, number + 1, sharey=first)
            _draw(axes, {conditions.index(name): row for name, row in rows.items()}, counts)
            axes.set_title(title, fontsize=10)
            axes.set_yticks(range(len(conditions)), conditions, fontsize=9)
            axes.set_ylim(len(conditions) - 0.5, -0.5)
            axes.tick_params(labelleft=number % across == 0)
            first = first or axes
        if first and counts:
            legend = first.get_legend_handles_labels()
            figure.legend(*legend, loc="outside upper center", ncols=6, frameon=False)
        tasks = counted(len(report["tasks"]), "task")
        figure.supxlabel(f"Mean and 95% interval over {tasks}.", size=9)
        figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()


def _draw(axes: Axes, rows: dict[int, list[Report]], counts: list[int]) -> None:
    for column, count in enumerate(counts or [0]):
        shift = 0.7 * ((column + 0.5) / (len(counts) or 1) - 0.5)
        cells = [row[column] for row in rows.values()]
        means, widths = [c["mean"] for c in cells], [c["ci95"] or 0 for c in cells]
        places = np.add(list(rows), shift)
        axes.errorbar(means, places, xerr=widths, fmt="o", ms=4, label=counted(count, "demo"))
    axes.axvline(0, color="0.3", linewidth=0.8)
    axes.grid(axis="x", alpha=0.3)
    axes.locator_params(axis="x", nbins=5)
