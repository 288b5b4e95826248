"""Demonstrations from recordings on disk or arrays in memory. Needs no TensorFlow."""

import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tensor2robot._internal.fs import PathLike
from tensor2robot.errors import ConfigError, DataError, did_you_mean
from tensor2robot.export.array_spec import ArraySpec, length_keys
from tensor2robot.export.manifest import ADAPT, FEATURES, LABELS, Manifest, under
from tensor2robot.predictors.checks import flatten
from tensor2robot.predictors.demonstrations import Demonstration, checked, join, prefixed
from tensor2robot.specs.array_spec import step_specs

Episodes = PathLike | Iterable[PathLike | Mapping[str, Any]]

_TASK = "task"
_MAX_LISTED = 10


def from_samples(features: Any, labels: Any, manifest: Manifest) -> list[Demonstration]:
    """One demonstration, or none if there are no samples."""
    features = flatten({} if features is None else features, "The features")
    labels = flatten({} if labels is None else labels, "The labels")
    if not features and not labels:
        return []
    name, values = "the demonstration", prefixed(FEATURES, features) | prefixed(LABELS, labels)
    shown = checked(values, manifest, name, False, _task_of(features, manifest, name))
    return [shown] if shown.num_steps else []


def one_task(episodes: Episodes, manifest: Manifest, task: str | None) -> list[Demonstration]:
    """The demonstrations of `task`, or of the only task that there is."""
    demonstrations = []
    tasks: dict[str, None] = {}
    must_agree = task is None and not _takes_task(manifest)
    for shown in read(episodes, manifest, task):
        tasks[shown.task] = None
        if len(tasks) > _MAX_LISTED and must_agree:
            break
        if task is None or shown.task == str(task):
            demonstrations.append(shown)
    if len(tasks) > 1 and must_agree:
        raise DataError(
            f"Expected one task's episodes, found {_listed(tasks)}. Pick one with task= or --task."
        )
    if not tasks:
        raise DataError("Expected episodes, found none. For the unadapted policy, call adapt().")
    if list(tasks) == [""] and not demonstrations:
        raise ConfigError(f"Cannot pick the task {task!r}: these episodes do not name theirs.")
    if not demonstrations:
        hint = did_you_mean(str(task), tasks)
        raise DataError(f"The episodes have no task {task!r}, only {_listed(tasks)}.{hint}")
    return demonstrations


def read(episodes: Episodes, manifest: Manifest, task: str | None) -> Iterator[Demonstration]:
    """Yields each episode. Recordings of other tasks than `task` are not even decoded."""
    if isinstance(episodes, str | os.PathLike | Mapping) or not isinstance(episodes, Iterable):
        episodes = [episodes]
    for number, episode in enumerate(episodes):
        if isinstance(episode, str | os.PathLike):
            yield from _recorded(os.fspath(episode), manifest, task)
        else:
            name = f"episode {number}"
            values = flatten(episode, name)
            yield _episode(values, manifest, name, _task_of(values, manifest, name))


def _recorded(path: str, manifest: Manifest, task: str | None) -> Iterator[Demonstration]:
    from tensor2robot.data import arrays

    specs = _stored_specs(manifest)
    if not arrays.is_episodic(path):
        by_task: dict[str, list[Mapping[str, np.ndarray]]] = {}
        for record in arrays.load_samples(path, specs, task):
            by_task.setdefault(record.task, []).append(record.steps)
        for name, rows in by_task.items():
            batch = {k: join([row[k][None] for row in rows], specs[k], k) for k in rows[0]}
            yield checked(batch, manifest, path, False, name)
        return
    is_whole = _takes_sequences(manifest)
    window = None if is_whole else manifest.episode_window
    steps = step_specs(under(FEATURES, specs), under(LABELS, specs), window)
    constants = {name for name, spec in steps.items() if is_whole and not spec.is_sequence}
    steps = {name: spec.replace(is_sequence=False) for name, spec in steps.items()}
    for episode in arrays.load_episodes(path, steps, task=task):
        _require_steps(episode.steps.values(), episode.source)
        values = {k: v[0] if k in constants else v for k, v in episode.steps.items()}
        yield _episode(values, manifest, episode.source, episode.task, by_path=False)


def _episode(
    values: Mapping[str, Any], manifest: Manifest, name: str, task: str, by_path: bool = True
) -> Demonstration:
    """`values` are under the specs' record keys or, if `by_path`, their paths."""
    specs, found = manifest.inputs(ADAPT), {}
    for key, spec in specs.items():
        path = key.partition("/")[2]
        if (given := path if by_path and path in values else spec.name or path) in values:
            found[key] = values[given]
    is_whole = _takes_sequences(manifest)
    _require_steps((v for k, v in found.items() if specs[k].is_sequence or not is_whole), name)
    # Keys that are no inputs go too, so that an error can suggest them.
    return checked({**values, **found}, manifest, name, not is_whole, task)


def _require_steps(columns: Iterable[Any], name: str) -> None:
    sized = (c for c in columns if not isinstance(c, str | bytes) and np.iterable(c))
    if any(operator.length_hint(column, 1) == 0 for column in sized):
        raise DataError(f"Expected steps in {name}, found none. Leave it out.")


def _stored_specs(manifest: Manifest) -> dict[str, ArraySpec]:
    """The inputs of `adapt` that records hold, each with its record key."""
    specs = manifest.inputs(ADAPT)
    return {
        key: spec.replace(name=spec.name or key.partition("/")[2])
        for key, spec in specs.items()
        if key not in length_keys(specs)
    }


def _takes_sequences(manifest: Manifest) -> bool:
    return any(spec.is_sequence for spec in manifest.inputs(ADAPT).values())


def _takes_task(manifest: Manifest) -> bool:
    """Whether the model is told the task, and so may learn from several at once."""
    return any(spec.name == _TASK for spec in _stored_specs(manifest).values())


def _task_of(values: Mapping[str, Any], manifest: Manifest, name: str) -> str:
    if _TASK not in values or _takes_task(manifest):
        return ""
    from tensor2robot.data.schema import name_of

    tasks = dict.fromkeys(map(name_of, np.asarray(values[_TASK], object).flat))
    if len(tasks) > 1:
        raise DataError(f"Expected one task in {name}, found {_listed(tasks)}. Pass one's steps.")
    return next(iter(tasks), "")


def _listed(tasks: Mapping[str, None]) -> str:
    return f"{list(tasks)[:_MAX_LISTED]}{' and more' * (len(tasks) > _MAX_LISTED)}"
