"""A comparison as a table, as JSON and as a plot."""

import dataclasses
import io
import math
import os
import textwrap
import warnings
from collections.abc import Sequence

from tensor2robot import _files
from tensor2robot.rollouts.statistics import describe_mean
from tensor2robot.sweeps.comparison import ABSENT, Row, Summary

_FORMAT_VERSION = 1
_MAX_PANELS = 12
_PANELS_ACROSS = 3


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
    _files.write_json(os.path.join(folder, "comparison.json"), content, _FORMAT_VERSION)
    _files.write_bytes(path := os.path.join(folder, "comparison.png"), _plot(rows, against))
    return path


def _plot(rows: Sequence[Row], against: str | None) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    panels = _panels(rows, against)
    shown = list(panels.items())[:_MAX_PANELS]
    across = min(len(shown), _PANELS_ACROSS)
    down = math.ceil(len(shown) / across)
    labels = list(dict.fromkeys(label for _, panel in shown for label in panel))
    lines = max(label.count("\n") + 1 for label in labels)
    size = 3 + 3.4 * across, 0.5 + down * min(20, 0.9 + len(labels) * (0.15 + 0.17 * lines))
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(size, dpi=110, layout="constrained")
        grid = figure.subplots(down, across, sharey=True, squeeze=False).ravel()
        for axes, (title, panel) in zip(grid, shown, strict=False):
            for label, row in panel.items():
                y, mean = labels.index(label), row.summary["mean"]
                axes.plot(row.values, [y + 0.18] * len(row.values), ".", color="0.55")
                if mean is None:
                    axes.text(0.02, y, "not finite", transform=axes.get_yaxis_transform())
                else:
                    axes.errorbar(mean, y, xerr=row.summary["ci95"], fmt="o", color="C0", capsize=3)
            axes.set_title(title, fontsize=10)
            axes.set_yticks(range(len(labels)), labels, fontsize=9)
            axes.set_ylim(len(labels) - 0.5, -0.5)
            axes.grid(axis="x", alpha=0.3)
        for axes in grid[len(shown) :]:
            axes.set_visible(False)
        more = f" Only {len(shown)} of {len(panels)} metrics fit." * (len(shown) < len(panels))
        figure.supxlabel(f"Mean and 95% interval over seeds; a grey dot is one seed.{more}", size=9)
        figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()


def _panels(rows: Sequence[Row], against: str | None) -> dict[str, dict[str, Row]]:
    """A panel for each metric; or, where metrics are set against one another, for each group."""
    panels: dict[str, dict[str, Row]] = {}
    for row in rows:
        pairs = [f"{name} = {text}" for name, text in row.settings.items() if text != ABSENT]
        group = "\n".join(textwrap.fill(pair, 40) for pair in pairs)
        panel, label = (group, row.metric) if against else (row.metric, group)
        panels.setdefault(panel, {})[label] = row
    return panels
