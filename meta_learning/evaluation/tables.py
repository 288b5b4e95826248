"""The report of `evaluate_recorded_tasks`, for a terminal."""

from collections.abc import Mapping
from typing import Any

from tensor2robot.meta_learning.evaluation.trials import ADAPTED, NO_DEMOS
from tensor2robot.rollouts.statistics import describe_mean

Report = Mapping[str, Any]

_MAX_TASKS = 20


def describe_report(report: Report) -> str:
    """Tables of the conditions, of what the model gains over each control, and of the tasks."""
    tasks, counts, labels = report["tasks"], report["num_demos"], report["labels"]
    scope = f"{report['error'].capitalize()} on {counted(len(tasks), 'task')}"
    over = f", over {', '.join(labels)}" if labels else ""
    cells = all_metrics(report)
    parts = [f"{scope}{over}, with 95% intervals:\n{_conditions_table(cells, counts)}"]
    parts += [
        f"Of {label} alone:\n{_conditions_table(own, counts)}"
        for label, own in report["by_label"].items()
    ]
    if report["gains"]:
        parts.append(
            "Each control's error minus the model's, task by task (above 0: the model is "
            f"better):\n{_conditions_table(report['gains'], counts)}"
        )
    keys = [f"{NO_DEMOS}/0", *(f"{ADAPTED}/{count}" for count in counts)]
    worst = sorted(tasks, key=lambda name: -tasks[name][keys[-1]]["mean"])[:_MAX_TASKS]
    rows = [[name, *(describe_mean(tasks[name][key]) for key in keys)] for name in worst]
    which = "Each task" if len(tasks) <= _MAX_TASKS else f"The {_MAX_TASKS} hardest tasks"
    header = ["task", NO_DEMOS, *(counted(count, "demo") for count in counts)]
    parts.append(f"{which}, with intervals over its records:\n{_table([header, *rows])}")
    return "\n\n".join([*parts, *_notes(report), *_verdict(report)])


def _notes(report: Report) -> list[str]:
    controls = report["controls"] or {"metrics": {}, "left_out": {}}
    left_out = controls["left_out"]
    notes = [
        f"Left out: {', '.join(name for name in left_out if left_out[name] == why)}, since {why}."
        for why in dict.fromkeys(left_out.values())
    ]
    if any("_if_" in key for key in controls["metrics"]):
        notes.append(
            "Read the rows `_if_absolute` if an action is a target, such as a pose, and the rows "
            "`_if_relative` if it is a change or a velocity. --actions says which, and drops the "
            "others."
        )
    if report["diverged"]:
        notes.append(f"Adapting diverged {report['diverged']} times, and kept its best step.")
    return notes


def _verdict(report: Report) -> list[str]:
    """Sorts the controls by whether the interval of the gain over each leaves out 0."""
    most = max(report["num_demos"], default=0)
    groups: dict[str, list[str]] = {"better than": [], "WORSE than": [], "not told apart from": []}
    better, worse, unclear = groups.values()
    for key, gain in report["gains"].items():
        control, _, count = key.rpartition("/")
        if int(count) == most:
            is_clear = gain["ci95"] is not None and abs(gain["mean"]) > gain["ci95"]
            (unclear if not is_clear else better if gain["mean"] > 0 else worse).append(control)
    lines = [f"\n  {words}: {', '.join(names)}" for words, names in groups.items() if names]
    start = f"With {counted(most, 'demo')}, the model is" if most else "The model is"
    return [start + "".join(lines)] if lines else []


def all_metrics(report: Report) -> Report:
    """The summaries of the model and of the controls."""
    return report["metrics"] | (report["controls"] or {}).get("metrics", {})


def by_condition(cells: Report, counts: list[int]) -> dict[str, list[Report]]:
    """A row for each condition. One that takes no demonstrations is the same in every column."""
    conditions = dict.fromkeys(key.rpartition("/")[0] for key in cells)
    return {
        name: [cells.get(f"{name}/{n}") or cells[f"{name}/0"] for n in counts or [0]]
        for name in sorted(conditions, key=lambda name: name != ADAPTED)
    }


def _conditions_table(cells: Report, counts: list[int]) -> str:
    rows = [[name, *map(describe_mean, row)] for name, row in by_condition(cells, counts).items()]
    header = [["", *(counted(count, "demo") for count in counts)]] if counts else []
    return _table([*header, *rows])


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
