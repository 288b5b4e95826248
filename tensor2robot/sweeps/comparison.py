"""Groups runs by their settings, and gives means and paired differences over seeds."""

import collections
import dataclasses
import fnmatch
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tensor2robot.errors import ConfigError, check_choice
from tensor2robot.rollouts.statistics import summarize
from tensor2robot.sweeps.results import Result

ABSENT = "-"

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
    chosen = list(dict.fromkeys(name for text in metrics for name in _matching(text, known)))
    others = [name for name in chosen or known if name != against]
    relatives = [] if chosen else [name for name in others if family(name) == family(against or "")]
    groups, rows = _groups(results), []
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
            difference = None if gaps is None else _summary(gaps)
            folders = [run.folder for run in runs]
            rows.append(Row(metric, settings, folders, values, _summary(values), difference))
    return rows


def family(metric: str) -> str:
    """A metric's first word, after any evaluation set's name. Those that share it share a unit."""
    return re.split(r"[_ ]", metric.rpartition("/")[2])[0]


def _matching(text: str, known: Sequence[str]) -> list[str]:
    matches = [] if text in known else fnmatch.filter(known, text)
    return matches or [check_choice("--metrics", text, known)]


def _summary(values: Sequence[float]) -> Summary:
    """A seed that diverged is not dropped, since the rest would flatter its settings."""
    if values and all(map(math.isfinite, values)):
        return summarize([float(value) for value in values])
    return {"mean": None, "ci95": None, "n": len(values)}


def _groups(results: Sequence[Result]) -> list[tuple[dict[str, str], list[Result]]]:
    alike = collections.defaultdict(list)
    for result in results:
        alike[frozenset((result.settings or {"folder": result.folder}).items())].append(result)
    groups = []
    for runs in alike.values():
        settings = runs[0].settings or {"folder": runs[0].folder}
        for folder, part in _with_distinct_seeds(runs).items():
            groups.append((settings | ({"folder": folder} if folder else {}), part))
    names = _differing([settings for settings, _ in groups])
    short = _short_names(names)
    return [({short[n]: settings.get(n, ABSENT) for n in names}, runs) for settings, runs in groups]


def _with_distinct_seeds(runs: list[Result]) -> dict[str, list[Result]]:
    """Two runs of one seed are not two samples: they differ in something that was not recorded."""
    for key in (lambda folder: "", lambda folder: os.path.dirname(folder) or ".", str):
        parts = collections.defaultdict(list)
        for run in runs:
            parts[key(run.folder)].append(run)
        if all(len({run.seed for run in part}) == len(part) for part in parts.values()):
            break
    return parts


def _differing(rows: Sequence[Mapping[str, str]]) -> list[str]:
    """The names with several values. One that some rows lack is added only to tell rows apart."""

    def kinds(names: Sequence[str]) -> int:
        return len({tuple(row.get(name) for name in names) for row in rows})

    known = list(dict.fromkeys(name for row in rows for name in row))
    chosen = [name for name in known if len({row[name] for row in rows if name in row}) > 1]
    for name in sorted(known, key=lambda name: name != "folder"):
        if kinds([*chosen, name]) > kinds(chosen):
            chosen.append(name)
    return chosen


def _short_names(names: Sequence[str]) -> dict[str, str]:
    """A parameter's name alone where no other ends in it."""
    ends = collections.Counter(name.rpartition(".")[2] for name in names)
    return {name: end if ends[end := name.rpartition(".")[2]] == 1 else name for name in names}
