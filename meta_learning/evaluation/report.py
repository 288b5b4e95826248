"""The report of `evaluate_recorded_tasks`, for a terminal and as a picture."""

import io
import math
import warnings
from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tensor2robot._internal.text import format_table
from tensor2robot.meta_learning.evaluation.recorded_tasks import ADAPTED, NO_DEMOS
from tensor2robot.rollouts.reports import describe_mean

Report = Mapping[str, Any]

_MAX_TASKS, _INDENT = 20, "  "


def describe_report(report: Report) -> str:
    """Tables of the conditions, of what the model gains over each baseline, and of the tasks."""
    tasks, counts, labels = report["tasks"], report["num_demos"], report["labels"]
    scope = f"{report['error'].capitalize()} on {format_count(len(tasks), 'task')}"
    over = f", over {', '.join(labels)}" if labels else ""
    cells = merge_metrics(report)
    parts = [f"{scope}{over}, with 95% intervals:\n{_format_conditions(cells, counts)}"]
    parts.append(_describe_split(report))
    parts += [
        f"Of {label} alone:\n{_format_conditions(own, counts)}"
        for label, own in report["by_label"].items()
    ]
    if columns := report["by_column"]:
        each = {name: group_by_condition(own, counts[-1:]) for name, own in columns.items()}
        conditions = next(iter(each.values()))
        rows = [[name, *(f"{row[0]:.3g}" for row in own.values())] for name, own in each.items()]
        table = format_table([["", *conditions], *rows], _INDENT)
        demos = f", with {format_count(counts[-1], 'demo')}" if counts else ""
        parts.append(f"Mean absolute error of each column, in its own unit{demos}:\n{table}")
    if report["gains"]:
        pairs = "task by task" if len(tasks) > 1 else "record by record"
        parts.append(
            f"Each baseline's error minus the model's, {pairs} (above 0: the model is "
            f"better):\n{_format_conditions(report['gains'], counts)}"
        )
    keys = [f"{NO_DEMOS}/0", *(f"{ADAPTED}/{count}" for count in counts)]
    worst = sorted(tasks, key=lambda name: -tasks[name][keys[-1]]["mean"])[:_MAX_TASKS]
    rows = [[name, *(describe_mean(tasks[name][key]) for key in keys)] for name in worst]
    which = "Each task" if len(tasks) <= _MAX_TASKS else f"The {_MAX_TASKS} hardest tasks"
    header = ["task", NO_DEMOS, *(format_count(count, "demo") for count in counts)]
    parts.append(
        f"{which}, with intervals over its records:\n{format_table([header, *rows], _INDENT)}"
    )
    return "\n\n".join([*parts, *_list_notes(report), *_give_verdict(report)])


def _describe_split(report: Report) -> str:
    if report.get("held_out_episodes"):
        return (
            f"The episodes are held out: none taught the task. `{NO_DEMOS}` is the task as it is."
        )
    if report["held_out"]:
        subsets = " and ".join(sorted(set(report["subsets"].values())))
        return f"The tasks are held out: the run's split has them among its {subsets} tasks."
    if report["held_out"] is None:
        return "The tasks are NOT KNOWN to be held out: no split says whether they were trained on."
    count = list(report["subsets"].values()).count("train")
    return f"The tasks are NOT held out: the run trained on {count} of them."


def _list_notes(report: Report) -> list[str]:
    baselines = report["controls"] or {"metrics": {}, "left_out": {}}
    left_out = baselines["left_out"]
    notes = [
        f"Left out: {', '.join(name for name in left_out if left_out[name] == why)}, since {why}."
        for why in dict.fromkeys(left_out.values())
    ]
    if any("_if_" in key for key in baselines["metrics"]):
        notes.append(
            "Read the rows `_if_absolute` if an action is a target, such as a pose, and the rows "
            "`_if_relative` if it is a change or a velocity. --actions says which, and drops the "
            "others."
        )
    if report["fine_tuning"] and report["fine_tuning"]["tuned_on"]:
        tuned_on = ", ".join(report["fine_tuning"]["tuned_on"])
        notes.append(f"Fine-tuning's rate and steps were chosen on the tasks {tuned_on}.")
    if report["diverged"]:
        notes.append(f"Adapting diverged {report['diverged']} times, which count as not adapting.")
    return notes


def _give_verdict(report: Report) -> list[str]:
    """Sorts the baselines by whether the interval of the gain over each leaves out 0."""
    most = max(report["num_demos"], default=0)
    groups: dict[str, list[str]] = {"better than": [], "WORSE than": [], "not told apart from": []}
    better, worse, unclear = groups.values()
    for key, gain in report["gains"].items():
        baseline, _, count = key.rpartition("/")
        if int(count) == most:
            if gain["ci95"] is None or abs(gain["mean"]) <= gain["ci95"]:
                unclear.append(baseline)
            elif gain["mean"] > 0:
                better.append(baseline)
            else:
                worse.append(baseline)
    lines = [f"\n  {words}: {', '.join(names)}" for words, names in groups.items() if names]
    start = f"With {format_count(most, 'demo')}, the model is" if most else "The model is"
    return [start + "".join(lines)] if lines else []


def merge_metrics(report: Report) -> Report:
    """The summaries of the model and of the baselines."""
    return report["metrics"] | (report["controls"] or {}).get("metrics", {})


def group_by_condition(cells: Report, counts: list[int]) -> dict[str, list[Any]]:
    """A row for each condition. One that takes no demonstrations is the same in every column."""
    conditions = dict.fromkeys(key.rpartition("/")[0] for key in cells)
    return {
        name: [cells.get(f"{name}/{n}", cells.get(f"{name}/0")) for n in counts or [0]]
        for name in sorted(conditions, key=lambda name: name != ADAPTED)
    }


def _format_conditions(cells: Report, counts: list[int]) -> str:
    rows = [
        [name, *map(describe_mean, row)] for name, row in group_by_condition(cells, counts).items()
    ]
    header = [["", *(format_count(count, "demo") for count in counts)]] if counts else []
    return format_table([*header, *rows], _INDENT)


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


_PANELS_ACROSS = 2


def plot_report(report: Report) -> bytes:
    """Returns a PNG of each condition's error, the model's gains, and each label's own error."""
    counts = report["num_demos"]
    panels = {report["error"].capitalize(): merge_metrics(report)}
    panels["That minus the model's (above 0: the model is better)"] = report["gains"]
    panels |= {f"Of {label} alone": cells for label, cells in report["by_label"].items()}
    panels = {title: group_by_condition(cells, counts) for title, cells in panels.items() if cells}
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
        tasks = format_count(len(report["tasks"]), "task")
        figure.supxlabel(f"Mean and 95% interval over {tasks}.\n{_describe_split(report)}", size=9)
        figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()


def _draw(axes: Axes, rows: dict[int, list[Report]], counts: list[int]) -> None:
    for column, count in enumerate(counts or [0]):
        shift = 0.7 * ((column + 0.5) / (len(counts) or 1) - 0.5)
        cells = [row[column] for row in rows.values()]
        means, widths = [c["mean"] for c in cells], [c["ci95"] or 0 for c in cells]
        places = np.add(list(rows), shift)
        axes.errorbar(means, places, xerr=widths, fmt="o", ms=4, label=format_count(count, "demo"))
    axes.axvline(0, color="0.3", linewidth=0.8)
    axes.grid(axis="x", alpha=0.3)
    axes.locator_params(axis="x", nbins=5)
