"""A sweep's jobs: one for each combination of settings and each seed, in a folder of its own."""

import dataclasses
import hashlib
import itertools
import os
import re
import tokenize
from collections.abc import Mapping, Sequence
from typing import Any

from tensor2robot._internal import fs, gin_text, run_folder
from tensor2robot.errors import ConfigError

STEPS = "train_eval_model.max_train_steps"

_FORMAT_VERSION = 1
_PLAN = "sweep.json"
_SET_BY_THE_SWEEP = {"train_eval_model.seed": "--seeds", "train_eval_model.model_dir": "--out"}
_HARMLESS = re.compile(
    r"(.*/)?train_eval_model\.(progress_bar|profile_steps|keep_checkpoint_max|save_\w+)"
)
_MAX_JOBS = 10_000


@dataclasses.dataclass(frozen=True)
class Job:
    """One run of a sweep.

    Attributes:
      name: Its folder, relative to the sweep's. That depends on its bindings and its seed alone.
      bindings: One for each setting that varies.
      seed: Its seed.
    """

    name: str
    bindings: tuple[str, ...]
    seed: int


def plan(variations: Sequence[str], seeds: Sequence[int]) -> list[Job]:
    """Every job of `NAME = VALUE, VALUE, ...` lines and seeds, the first seed's first."""
    axes = [_axis(text) for text in variations]
    _check_distinct("--vary", [name for name, _ in axes])
    _check_distinct("--seeds", seeds)
    count = len(seeds)
    for _, values in axes:
        count *= len(values)
    if count > _MAX_JOBS:
        raise ConfigError(f"Expected a sweep of at most {_MAX_JOBS} jobs, found {count}")
    choices = [[(name, value) for value in values] for name, values in axes]
    return [
        Job(
            os.path.join(_label(settings), f"seed-{seed}"),
            tuple(f"{name} = {value}" for name, value in settings),
            seed,
        )
        for seed in seeds
        for settings in itertools.product(*choices)
    ]


def _axis(text: str) -> tuple[str, list[str]]:
    name, _, listed = (part.strip() for part in text.partition("="))
    try:
        [(name, values)] = gin_text.bindings(f"{name} = [{listed}]").items()
    except (SyntaxError, ValueError, tokenize.TokenError):
        values = []
    if not values:
        raise ConfigError(
            f"--vary: expected NAME = VALUE, VALUE, ... in gin's syntax, found {text!r}. Text "
            "needs quotes."
        )
    if name in _SET_BY_THE_SWEEP:
        raise ConfigError(f"--vary: set {name} with {_SET_BY_THE_SWEEP[name]}")
    if len(values) == 1 and isinstance(values[0], list | tuple):
        raise ConfigError(
            f"--vary {name}: found one value, the list {listed}. To try each of its items, leave "
            "out the brackets. To keep it for every job, pass it in --gin_bindings."
        )
    _check_distinct(f"--vary {name}", texts := [repr(value) for value in values])
    return name, texts


def _check_distinct(where: str, items: Sequence[object]) -> None:
    if repeated := [item for index, item in enumerate(items) if item in items[:index]]:
        raise ConfigError(f"{where}: expected each once, found {repeated[0]} again")


def _label(settings: Sequence[tuple[str, str]]) -> str:
    """Readable, and by its digest distinct even where letter case or punctuation is lost."""
    if not settings:
        return ""
    words = "_".join(f"{name.rpartition('.')[2]}-{value}" for name, value in sorted(settings))
    digest = hashlib.sha256(repr(sorted(settings)).encode()).hexdigest()[:6]
    return f"{'-'.join(re.findall(r'[A-Za-z0-9_.]+', words))[:80]}-{digest}"


def consequential(bindings: Mapping[str, Any]) -> dict[str, str]:
    """Gin's bindings as text, without those that change no result."""
    return {name: repr(value) for name, value in bindings.items() if not _HARMLESS.fullmatch(name)}


def has_finished(folder: str, max_train_steps: float | None) -> bool:
    """Whether a job's folder has a report, or a training run that ended and was asked no less."""
    if max_train_steps is None:
        return fs.exists(os.path.join(folder, "report.json"))
    record = run_folder.read_record(folder)
    return record.get("finished_at") is not None and max_train_steps <= max(
        record["finished_at"], record.get("max_train_steps", 0)
    )


def planned(folder: str) -> list[str]:
    """The names of a sweep's jobs, as they were first asked for. Another folder has none."""
    return list(_read_plan(folder).get("jobs", []))


def _read_plan(folder: str) -> dict[str, Any]:
    path = os.path.join(folder, _PLAN)
    return fs.read_json(path, ConfigError, _FORMAT_VERSION) if fs.exists(path) else {}


def claim(folder: str, command: str, shared: Mapping[str, Any], jobs: Sequence[Job]) -> None:
    """Adds jobs to a sweep's folder, unless it has results of other `shared` bindings."""
    before = _read_plan(folder)
    if not before and (run_folder.is_training_folder(folder) or has_finished(folder, None)):
        raise ConfigError(f"{folder} holds a single run. Choose another --out for the sweep.")
    # More steps are harmless, since each job then goes on from where it ended.
    free = [STEPS] if command == "train" else []
    settings = consequential(
        {k: v for k, v in {"command": command, **shared}.items() if k not in free}
    )
    names, steps = before.get("jobs", []), 0 if before.get("command") == "train" else None
    changed = gin_text.changes(settings, before.get("settings", {}))
    if changed and any(has_finished(os.path.join(folder, name), steps) for name in names):
        raise ConfigError(
            f"{folder} holds results of other settings:\n{changed}\nChoose another --out. "
            "`t2r compare` takes several folders."
        )
    names = [*([] if changed else names), *(job.name for job in jobs)]
    content = {"command": command, "settings": settings, "jobs": list(dict.fromkeys(names))}
    fs.write_json(os.path.join(folder, _PLAN), content, _FORMAT_VERSION)
