"""The report of `evaluate_recorded_tasks`, for a terminal."""

from collections.abc import Mapping
from typing import Any

from tensor2robot.meta_learning.evaluation.recorded_tasks import (
    ADAPTED,
    FINE_TUNED,
    NO_DEMOS,
    WRONG_DEMOS,
)
from tensor2robot.rollouts.statistics import describe_mean

_MAX_TASKS = 20


def describe_report(report: Mapping[str, Any]) -> str:
    """Tables of the conditions, of what adapting gains over each control, and of the tasks."""
    metrics, tasks, counts = report["metrics"], report["tasks"], report["num_demos"]
    unadapted = f"{NO_DEMOS}/0"
    size = f"{len(tasks)} task{'s' * (len(tasks) > 1)}"
    title = f"{report['error'].capitalize()} on {size}, with 95% intervals"
    if not counts:
        parts = [f"{title}: {describe_mean(metrics[unadapted])}"]
    else:
        cells = metrics | {f"{NO_DEMOS}/{count}": metrics[unadapted] for count in counts}
        parts = [
            f"{title}:\n{_by_condition(cells, counts)}",
            "Each control's error minus the adapted one, task by task (above 0: adapting is "
            f"better):\n{_by_condition(report['gains'], counts)}",
        ]
    keys = [unadapted, *(f"{ADAPTED}/{count}" for count in counts)]
    worst = sorted(tasks, key=lambda name: -tasks[name][keys[-1]]["mean"])[:_MAX_TASKS]
    rows = [[name, *(describe_mean(tasks[name][key]) for key in keys)] for name in worst]
    which = "Each task" if len(tasks) <= _MAX_TASKS else f"The {_MAX_TASKS} hardest tasks"
    header = ["task", NO_DEMOS, *(f"{count} demo{'s' * (count > 1)}" for count in counts)]
    parts.append(f"{which}, with intervals over its records:\n{_table([header, *rows])}")
    if report["diverged"]:
        parts.append(f"Adapting diverged {report['diverged']} times, and kept its best step.")
    return "\n\n".join(parts)


def _by_condition(cells: Mapping[str, Any], counts: list[int]) -> str:
    conditions = [ADAPTED, NO_DEMOS, WRONG_DEMOS, FINE_TUNED]
    conditions = [condition for condition in conditions if f"{condition}/{counts[0]}" in cells]
    rows = [[str(n), *(describe_mean(cells[f"{c}/{n}"]) for c in conditions)] for n in counts]
    return _table([["demos", *conditions], *rows])


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
