"""A comparison as a table, as JSON and as a plot."""

import collections
import dataclasses
import io
import math
import os
import textwrap
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tensor2robot._internal import fs
from tensor2robot.rollouts.statistics import describe_mean
from tensor2robot.sweeps.comparison import ABSENT, Row, Summary, family

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_FORMAT_VERSION = 1
_MAX_PLOTTED_ROWS = 160
_MAX_PANELS = 6
_MAX_COLORS = 4


def table(rows: Sequence[Row], against: str | None) -> str:
    """The rows in Markdown, padded so that they read in a terminal too."""
    lines = [["metric", *rows[0].settings, "seeds", "mean ± 95%"]]
    lines += [[r.metric, *r.settings.values(), str(r.summary["n"]), _text(r.summary)] for r in rows]
    if any(row.difference for row in rows):
        lines[0].append(f"paired difference from {against or 'the first'}")
        for line, row in zip(lines[1:], rows, strict=True):
            line.append(_difference(row))
    lines = [[cell.replace("|", "\\|") for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _text(summary: Summary) -> str:
    return "not finite" if summary["mean"] is None else describe_mean(summary)


def _difference(row: Row) -> str:
    if row.difference is None:
        return ""
    if not (pairs := row.difference["n"]):
        return "no seed in common"
    sign = "+" if (row.difference["mean"] or 0) > 0 else ""
    return sign + _text(row.difference) + f" ({pairs} in common)" * (pairs != row.summary["n"])


def save(rows: Sequence[Row], against: str | None, folder: str) -> str:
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

    shown = rows[:_MAX_PLOTTED_ROWS]
    panels = _panels(shown)
    series = list(dict.fromkeys(mark.series for marks in panels.values() for mark in marks))
    labels = {title: list(dict.fromkeys(m.label for m in marks)) for title, marks in panels.items()}
    heights = [
        0.1 + sum(0.11 * len(series) + 0.15 * (1 + label.count("\n")) for label in names)
        for names in labels.values()
    ]
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        size = 9, 0.5 + sum(heights) + 0.6 * len(panels) + 0.4 * (len(series) > 1)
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
        if len(shown) < len(rows):
            note += f" Only {len(shown)} of {len(rows)} rows fit: choose with --metrics."
        figure.supxlabel(note, size=9)
        figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()


def _draw(axes: "Axes", row: Row, y: float, color: str) -> "Artist":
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


def _panels(rows: Sequence[Row]) -> dict[str, list[_Mark]]:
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
