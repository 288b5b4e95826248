"""`t2r compare`: runs side by side, in one table and one plot."""

import argparse
import collections
import dataclasses
import fnmatch
import io
import logging
import math
import os
import re
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensor2robot._internal import fs
from tensor2robot._internal.text import format_table
from tensor2robot.bin.results import Result, find_results
from tensor2robot.errors import ConfigError, check_choice

_log = logging.getLogger(__name__)
ABSENT = "-"
_FORMAT_VERSION = 1
_MAX_PLOTTED_ROWS = 160
_MAX_PANELS = 6
_MAX_COLORS = 4

Summary = dict[str, Any]  # `mean`, `ci95` and `n`. The mean is None if a seed's is not finite.


@dataclasses.dataclass(frozen=True)
class Row:
    """One metric of the runs that share their settings.

    Attributes:
      metric: Its name.
      settings: Only those in which rows differ.
      folders: The runs that have the metric.
      values: Theirs, in the same order.
      summary: Over those.
      difference: From the baseline, over the seeds that both have. None for the baseline itself.
    """

    metric: str
    settings: dict[str, str]
    folders: list[str]
    values: list[float]
    summary: Summary
    difference: Summary | None


def compare(results: Sequence[Result], metrics: Sequence[str], against: str | None) -> list[Row]:
    """A row for each metric and each group of runs.

    Args:
      results: Runs that have metrics.
      metrics: Which to show, by name or by a pattern such as `success_*`. Empty: all.
      against: A metric to subtract from the others, run by run: from those chosen, or else from its
        family, if it has one. None: each group is set against the first that has the metric.
    """
    known = list(dict.fromkeys(name for result in results for name in result.metrics))
    if not known:
        raise ConfigError(
            "None of these runs has metrics yet. A training run needs "
            "train_eval_model.input_generator_eval to have any."
        )
    if against is not None:
        check_choice("--against", against, known)
    chosen = list(dict.fromkeys(name for text in metrics for name in _match_metrics(text, known)))
    others = [name for name in chosen or known if name != against]
    relatives = [] if chosen else [name for name in others if family(name) == family(against or "")]
    groups, rows = _group_runs(results), []
    for metric in chosen or known:
        first: dict[int | None, float] | None = None
        for settings, group in groups:
            if not (runs := [run for run in group if metric in run.metrics]):
                continue
            values, gaps = [run.metrics[metric] for run in runs], None
            if against is not None and metric in (relatives or others):
                gaps = [
                    r.metrics[metric] - r.metrics[against] for r in runs if against in r.metrics
                ]
            elif against is None and first is not None:
                gaps = [r.metrics[metric] - first[r.seed] for r in runs if r.seed in first]
            elif against is None:
                first = {run.seed: run.metrics[metric] for run in runs if run.seed is not None}
            difference = None if gaps is None else _summarize(gaps)
            folders = [run.folder for run in runs]
            rows.append(Row(metric, settings, folders, values, _summarize(values), difference))
    return rows


def family(metric: str) -> str:
    """A metric's first word, after any evaluation set's name. Those that share it share a unit."""
    return re.split(r"[_ ]", metric.rpartition("/")[2])[0]


def _match_metrics(text: str, known: Sequence[str]) -> list[str]:
    matches = [] if text in known else fnmatch.filter(known, text)
    return matches or [check_choice("--metrics", text, known)]


def _summarize(values: Sequence[float]) -> Summary:
    """A seed that diverged is not dropped, since the rest would flatter its settings."""
    from tensor2robot.rollouts.reports import summarize

    if values and all(map(math.isfinite, values)):
        return summarize([float(value) for value in values])
    return {"mean": None, "ci95": None, "n": len(values)}


def _group_runs(results: Sequence[Result]) -> list[tuple[dict[str, str], list[Result]]]:
    alike = collections.defaultdict(list)
    for result in results:
        alike[frozenset((result.settings or {"folder": result.folder}).items())].append(result)
    groups = []
    for runs in alike.values():
        settings = runs[0].settings or {"folder": runs[0].folder}
        for folder, part in _split_repeated_seeds(runs).items():
            groups.append((settings | ({"folder": folder} if folder else {}), part))
    names = _find_differing([settings for settings, _ in groups])
    short = _shorten_names(names)
    return [({short[n]: settings.get(n, ABSENT) for n in names}, runs) for settings, runs in groups]


def _split_repeated_seeds(runs: list[Result]) -> dict[str, list[Result]]:
    """Two runs of one seed are not two samples: they differ in something that was not recorded."""
    for key in (lambda folder: "", lambda folder: os.path.dirname(folder) or ".", str):
        parts = collections.defaultdict(list)
        for run in runs:
            parts[key(run.folder)].append(run)
        if all(len({run.seed for run in part}) == len(part) for part in parts.values()):
            break
    return parts


def _find_differing(rows: Sequence[Mapping[str, str]]) -> list[str]:
    """The names with several values. One that some rows lack is added only to tell rows apart."""

    def kinds(names: Sequence[str]) -> int:
        return len({tuple(row.get(name) for name in names) for row in rows})

    known = list(dict.fromkeys(name for row in rows for name in row))
    chosen = [name for name in known if len({row[name] for row in rows if name in row}) > 1]
    for name in sorted(known, key=lambda name: name != "folder"):
        if kinds([*chosen, name]) > kinds(chosen):
            chosen.append(name)
    return chosen


def _shorten_names(names: Sequence[str]) -> dict[str, str]:
    """A parameter's name alone where no other ends in it."""
    ends = collections.Counter(name.rpartition(".")[2] for name in names)
    return {name: end if ends[end := name.rpartition(".")[2]] == 1 else name for name in names}


def _format_rows(rows: Sequence[Row], against: str | None) -> str:
    """The rows in Markdown, padded so that they read in a terminal too."""
    lines = [["metric", *rows[0].settings, "seeds", "mean ± 95%"]]
    lines += [
        [r.metric, *r.settings.values(), str(r.summary["n"]), _format_summary(r.summary)]
        for r in rows
    ]
    if any(row.difference for row in rows):
        lines[0].append(f"paired difference from {against or 'the first'}")
        for line, row in zip(lines[1:], rows, strict=True):
            line.append(_format_difference(row))
    return format_table(lines, markdown=True)


def _format_summary(summary: Summary) -> str:
    from tensor2robot.rollouts.reports import describe_mean

    return "not finite" if summary["mean"] is None else describe_mean(summary)


def _format_difference(row: Row) -> str:
    if row.difference is None:
        return ""
    if not (pairs := row.difference["n"]):
        return "no seed in common"
    sign = "+" if (row.difference["mean"] or 0) > 0 else ""
    text = sign + _format_summary(row.difference)
    return text if pairs == row.summary["n"] else f"{text} ({pairs} in common)"


def _save(rows: Sequence[Row], against: str | None, folder: str) -> str:
    """Writes `comparison.json` and `comparison.png`, and returns the second's path."""
    listed = [
        dataclasses.asdict(row) | {"values": [v if math.isfinite(v) else None for v in row.values]}
        for row in rows
    ]
    content = {"against": against, "rows": listed}
    fs.write_json(os.path.join(folder, "comparison.json"), content, _FORMAT_VERSION)
    fs.write_bytes(path := os.path.join(folder, "comparison.png"), _plot(rows))
    return path


def _plot(rows: Sequence[Row]) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    plotted = rows[:_MAX_PLOTTED_ROWS]
    panels = _group_panels(plotted)
    series = list(dict.fromkeys(mark.series for marks in panels.values() for mark in marks))
    labels = {title: list(dict.fromkeys(m.label for m in marks)) for title, marks in panels.items()}
    heights = [
        0.1 + sum(0.11 * len(series) + 0.15 * (1 + label.count("\n")) for label in names)
        for names in labels.values()
    ]
    legend_height = 0.4 if len(series) > 1 else 0
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        size = 9, 0.5 + sum(heights) + 0.6 * len(panels) + legend_height
        figure = Figure(size, dpi=110, layout="constrained")
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights).ravel()
        handles = {}
        for axes, (title, marks) in zip(grid, panels.items(), strict=True):
            for label, name, row in marks:
                index = series.index(name)
                y = labels[title].index(label) + 0.8 * ((index + 0.5) / len(series) - 0.5)
                handles[name] = _draw(axes, row, y, f"C{index}")
            axes.set_title(title, fontsize=10, loc="left")
            axes.set_yticks(range(len(labels[title])), labels[title], fontsize=9)
            axes.set_ylim(len(labels[title]) - 0.5, -0.5)
            axes.grid(alpha=0.25)
        if len(series) > 1:
            figure.legend(handles.values(), handles, loc="outside upper center", ncols=2)
        note = "Mean and 95% interval over seeds. A black tick is one seed."
        if len(plotted) < len(rows):
            note += f" Only {len(plotted)} of {len(rows)} rows fit: choose with --metrics."
        figure.supxlabel(note, size=9)
        figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()


def _draw(axes: Any, row: Row, y: float, color: str) -> Any:
    """Returns the mean's dot, for a legend."""
    mean = row.summary["mean"]
    axes.plot(row.values, [y] * len(row.values), "|", color="black", markersize=8, zorder=3)
    if mean is None:
        axes.text(0.01, y, "not finite", transform=axes.get_yaxis_transform(), va="center")
    x = math.nan if mean is None else mean
    return axes.errorbar(x, y, xerr=row.summary["ci95"], fmt="o", color=color).lines[0]


class _Mark(NamedTuple):
    label: str
    series: str
    row: Row


def _group_panels(rows: Sequence[Row]) -> dict[str, list[_Mark]]:
    """A panel for each metric. With many metrics and few groups, one for each family of them."""
    groups = [
        "\n".join(textwrap.fill(f"{k} = {v}", 40) for k, v in row.settings.items() if v != ABSENT)
        for row in rows
    ]
    count = len(set(groups))
    by_family = count == 1 or (count <= _MAX_COLORS and len(rows) / count > _MAX_PANELS)
    panels = collections.defaultdict(list)
    for row, group in zip(rows, groups, strict=True):
        if by_family:
            panels[family(row.metric)].append(_Mark(row.metric, group, row))
        else:
            panels[row.metric].append(_Mark(group, "", row))
    return panels


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="+",
        metavar="DIR",
        help="folders of `t2r sweep`, `t2r run` or training, or folders of those; the first is the "
        "baseline",
    )
    parser.add_argument(
        "--metrics",
        nargs="+",
        default=[],
        metavar="NAME",
        help="names, or patterns such as 'success_*'; default: all",
    )
    parser.add_argument(
        "--against",
        metavar="METRIC",
        help="take differences from this metric of the same run, such as a control's",
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        help="for comparison.png and comparison.json; default: DIR if there is one, else here",
    )


def run(args: argparse.Namespace) -> None:
    found = find_results(args.folders)
    for result in found:
        if not result.metrics:
            _log.warning("Left out, with no metrics: %s", result.folder)
    metrics = [name for text in args.metrics for name in text.split(",") if name]
    rows = compare([result for result in found if result.metrics], metrics, args.against)
    out = fs.normalize(args.out or (args.folders[0] if len(args.folders) == 1 else "."))
    try:
        plot = _save(rows, args.against, out)
    finally:  # A folder that cannot be written does not cost the table.
        print(_format_rows(rows, args.against))
    print(f"\nThe plot is {plot}")
