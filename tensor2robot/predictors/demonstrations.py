"""Demonstrations from recordings on disk or arrays in memory. Needs no TensorFlow."""

import dataclasses
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot._internal.fs import PathLike
from tensor2robot._internal.text import shorten_list
from tensor2robot.errors import ConfigError, DataError, SpecError, did_you_mean
from tensor2robot.export.arrays import Arrays, length_keys
from tensor2robot.export.demonstrations import Demonstration
from tensor2robot.export.manifest import ADAPT, FEATURES, LABELS, Manifest, add_prefix, under
from tensor2robot.predictors.checks import InputChecker, flatten
from tensor2robot.specs.array_spec import ArraySpec, step_specs
from tensor2robot.specs.description import Camera, Description
from tensor2robot.specs.window import CHUNK_MASK, HISTORY_MASK, EpisodeWindow

Episodes = PathLike | Iterable[PathLike | Mapping[str, Any]]
_TASK = "task"
_MAX_LISTED = 10


def read_samples(features: Any, labels: Any, manifest: Manifest) -> list[Demonstration]:
    """One demonstration, or none if there are no samples."""
    features = flatten({} if features is None else features, "The features")
    labels = flatten({} if labels is None else labels, "The labels")
    if not features and not labels:
        return []
    name = "the demonstration"
    values = add_prefix(FEATURES, features) | add_prefix(LABELS, labels)
    task = _task_of(features, manifest, name)
    demonstration = _make_demonstration(values, manifest, name, task, is_episode=False)
    return [demonstration] if demonstration.num_steps else []


def read_one_task(episodes: Episodes, manifest: Manifest, task: str | None) -> list[Demonstration]:
    """The demonstrations of `task`, or of the only task that there is."""
    demonstrations = []
    tasks: dict[str, None] = {}
    must_agree = task is None and not _takes_task(manifest)
    for demonstration in read_episodes(episodes, manifest, task):
        tasks[demonstration.task] = None
        if len(tasks) > _MAX_LISTED and must_agree:
            break
        if task is None or demonstration.task == str(task):
            demonstrations.append(demonstration)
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


def read_episodes(
    episodes: Episodes, manifest: Manifest, task: str | None
) -> Iterator[Demonstration]:
    """Yields each episode. Recordings of other tasks than `task` are not even decoded."""
    if isinstance(episodes, str | os.PathLike | Mapping) or not isinstance(episodes, Iterable):
        episodes = [episodes]
    for number, episode in enumerate(episodes):
        if isinstance(episode, str | os.PathLike):
            yield from _read_recording(os.fspath(episode), manifest, task)
        else:
            name = f"episode {number}"
            values = flatten(episode, name)
            own = _pick_inputs(values, manifest, name, by_path=True)
            is_episode = not _takes_sequences(manifest)
            yield _make_demonstration(
                own, manifest, name, _task_of(values, manifest, name), is_episode
            )


def extend(
    demonstrations: Sequence[Demonstration], more: Sequence[Demonstration], manifest: Manifest
) -> list[Demonstration]:
    """A task's demonstrations and `more`, which must be of the same task."""
    tasks = dict.fromkeys(d.task for d in demonstrations if d.task)
    others = dict.fromkeys(d.task for d in more if d.task and d.task not in tasks)
    if tasks and others and not _takes_task(manifest):
        raise DataError(
            f"Expected more episodes of {_listed(tasks)}, found {_listed(others)}. A policy taught "
            "two tasks does neither. Adapt on them apart or, if they are one task, record them "
            "under one name."
        )
    return [*demonstrations, *more]


def remove(demonstrations: Sequence[Demonstration], indices: Sequence[int]) -> list[Demonstration]:
    """All but those at these positions."""
    count = len(demonstrations)
    for index in indices:
        if not isinstance(index, int | np.integer) or not -count <= index < count:
            known = f"one of 0 to {count - 1}" if count else "a task that has some"
            raise ConfigError(f"Cannot drop the demonstration {index!r}: expected {known}")
    dropped = {index % count for index in indices}
    return [kept for number, kept in enumerate(demonstrations) if number not in dropped]


def check_arrays(demonstration: Demonstration, manifest: Manifest) -> Arrays:
    """A demonstration's arrays as this model takes them. They may have been made for another."""
    checker = _create_checker(manifest, demonstration.name, demonstration.is_episode, Description())
    return checker(dict(demonstration.arrays))[0]


def join(arrays: list[np.ndarray], spec: ArraySpec, key: str) -> np.ndarray:
    """Concatenates batches, padding sequences and ragged lists. It empties `arrays` as it goes."""
    shapes = sorted({array.shape[1:] for array in arrays})
    is_ragged = spec.varlen_default_value is not None
    if len({shape[spec.is_sequence + is_ragged :] for shape in shapes}) > 1:
        raise SpecError(f"{key}: expected one shape in all the demonstrations, found {shapes}")
    shape = (sum(map(len, arrays)), *map(max, zip(*shapes, strict=True)))
    joined, end = np.zeros(shape, spec.dtype), shape[0]
    if len(shapes) > 1 and (is_ragged or spec.dtype == object):
        joined[...] = spec.varlen_default_value if is_ragged else b""
    while arrays:  # Zeros take no memory until they are written, so no frame is held twice.
        array = arrays.pop()
        joined[(slice(end - len(array), end), *map(slice, array.shape[1:]))] = array
        end -= len(array)
    return joined


def _read_recording(path: str, manifest: Manifest, task: str | None) -> Iterator[Demonstration]:
    from tensor2robot.data import arrays

    specs, description = _stored_specs(manifest), arrays.read_description(path)
    # An import has prepared its pictures. A recording holds the camera's own frames.
    raw = {k: c for k, c in manifest.description.cameras.items() if k not in description.cameras}
    sizes = {}
    for key, spec in specs.items():
        if spec.name in manifest.description.cameras and len(spec.shape) >= 3:
            if spec.name not in raw:
                sizes[str(spec.name)] = [side or 0 for side in spec.shape[-3:-1]]
            specs[key] = spec.replace(shape=(*spec.shape[:-3], None, None, spec.shape[-1]))
    manifest = dataclasses.replace(manifest, description=Description(cameras=raw))
    if not arrays.is_episodic(path):
        by_task: dict[str, list[Mapping[str, np.ndarray]]] = {}
        for record in arrays.load_samples(path, specs, task):
            by_task.setdefault(record.task, []).append(record.steps)
        for name, rows in by_task.items():
            batch = {k: join([row[k][None] for row in rows], specs[k], k) for k in rows[0]}
            yield _make_demonstration(batch, manifest, path, name, False, description)
        return
    is_whole = _takes_sequences(manifest)
    window = None if is_whole else manifest.episode_window
    steps = step_specs(under(FEATURES, specs), under(LABELS, specs), window)
    constants = {name for name, spec in steps.items() if is_whole and not spec.is_sequence}
    steps = {name: spec.replace(is_sequence=False) for name, spec in steps.items()}
    stored = arrays.open_episodes(path, None)[1]
    for name in steps.keys() & stored.keys():  # Such as an encoder's ticks, for a float feature.
        if steps[name].is_floating and stored[name].dtype.kind in "bi":
            steps[name] = steps[name].replace(dtype=stored[name].dtype)
    for episode in arrays.load_episodes(path, steps, task=task):
        _require_steps(episode.steps.values(), episode.source)
        values = {k: v[0] if k in constants else v for k, v in episode.steps.items()}
        for key, size in sizes.items():  # It may have been imported larger than the model takes it.
            values[key] = Camera(values[key].shape[-3:-1]).prepare(values[key], size)
        own = _pick_inputs(values, manifest, episode.source, by_path=False)
        yield _make_demonstration(
            own, manifest, episode.source, episode.task, not is_whole, description
        )


def _pick_inputs(
    values: Mapping[str, Any], manifest: Manifest, name: str, by_path: bool
) -> dict[str, Any]:
    """`values` are under the specs' record keys or, if `by_path`, their paths."""
    specs, found = manifest.inputs(ADAPT), {}
    for key, spec in specs.items():
        path = key.partition("/")[2]
        given = path if by_path and path in values else spec.name or path
        if given in values:
            found[key] = values[given]
    is_whole = _takes_sequences(manifest)
    _require_steps((v for k, v in found.items() if specs[k].is_sequence or not is_whole), name)
    return {**values, **found}  # Keys that are no inputs go too, so that an error can suggest them.


def _make_demonstration(
    values: Mapping[str, Any],
    manifest: Manifest,
    name: str,
    task: str,
    is_episode: bool,
    description: Description | None = None,
) -> Demonstration:
    batch, _ = _create_checker(manifest, name, is_episode, manifest.description)(dict(values))
    arrays = {key: np.array(value) for key, value in batch.items()}  # Control loops reuse buffers.
    return Demonstration(name, task, is_episode, arrays, description or Description())


def _create_checker(
    manifest: Manifest, name: str, is_episode: bool, description: Description
) -> InputChecker:
    specs, cameras = manifest.inputs(ADAPT), manifest.find_cameras(ADAPT, description)
    if not is_episode:
        return InputChecker(specs, f"The samples of {name}", cameras=cameras)
    window = manifest.episode_window or EpisodeWindow()
    steps = _per_step(specs, FEATURES, window.history, HISTORY_MASK)
    steps |= _per_step(specs, LABELS, window.chunk, CHUNK_MASK)
    return InputChecker(steps, f"The steps of {name}", "number of steps", cameras)


def _per_step(
    specs: dict[str, ArraySpec], side: str, size: int | None, mask: str
) -> dict[str, ArraySpec]:
    own = under(side, specs)
    if size is not None:
        own = {key: spec.replace(shape=spec.shape[1:]) for key, spec in own.items() if key != mask}
    return add_prefix(side, own)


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
    return f"[{shorten_list(map(repr, tasks), _MAX_LISTED)}]"
