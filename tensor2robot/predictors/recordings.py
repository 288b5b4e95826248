"""Demonstrations from disk, read by an export's specs. This needs TensorFlow."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensor2robot.data import read_dataset, read_episodes
from tensor2robot.data.episodes import is_episodic
from tensor2robot.data.schema import TASK
from tensor2robot.data.windows import step_specs
from tensor2robot.errors import DataError, did_you_mean
from tensor2robot.export.array_spec import JsonSpecs, input_specs
from tensor2robot.export.manifest import Manifest
from tensor2robot.predictors.checks import Arrays
from tensor2robot.specs import TensorSpecStruct, specs_from_json

_MAX_LISTED = 10


def read_samples(path: str, manifest: Manifest, task: str | None) -> list[tuple[Arrays, Arrays]]:
    """Batches of (features, labels) from plain records. Empty if `path` holds episodes."""
    if is_episodic(path):
        return []
    if task is not None:
        raise DataError(
            f"{path}: expected episodes to pick task {task!r} from, found plain records"
        )
    features, labels = _specs(manifest)
    batches = read_dataset(path, features, labels or None)
    return [(_numpy(b[0]), _numpy(b[1])) if labels else (_numpy(b), {}) for b in batches]


def read_task(path: str, manifest: Manifest, task: str | None) -> Iterator[Arrays]:
    """One task's episodes, by record key."""
    features, labels = _specs(manifest)
    specs = {spec.name or key: spec for key, spec in [*features.items(), *labels.items()]}
    is_whole = any(spec.is_sequence for spec in specs.values())
    if is_whole:
        steps = {name: spec.replace(name=name, is_sequence=False) for name, spec in specs.items()}
    else:
        steps = step_specs(features, labels, manifest.episode_window)
    names: dict[str, None] = {}
    for tensors in read_episodes(path, steps):
        episode = _numpy(tensors)
        name = episode.pop(TASK).item().decode() if TASK in episode and TASK not in steps else ""
        names[name] = None
        if name == task or (task is None and len(names) == 1):
            yield {
                k: v[0] if is_whole and not specs[k].is_sequence else v for k, v in episode.items()
            }
    listed = f"{list(names)[:_MAX_LISTED]}{' and more' * (len(names) > _MAX_LISTED)}"
    if task is None and len(names) > 1:
        raise DataError(
            f"{path}: expected one task's episodes, found {listed}. Pick one with task= or --task."
        )
    if task is not None and task not in names:
        raise DataError(f"{path} has no task {task!r}, only {listed}.{did_you_mean(task, names)}")


def _specs(manifest: Manifest) -> tuple[TensorSpecStruct, TensorSpecStruct]:
    def taken(specs: JsonSpecs | None) -> TensorSpecStruct:
        specs = specs or {}
        return specs_from_json({key: specs[key] for key in input_specs(specs) if key in specs})

    labels = manifest.sample_label_spec if manifest.adapts_with_labels else None
    return taken(manifest.sample_feature_spec), taken(labels)


def _numpy(tensors: Any) -> Arrays:
    return {
        key: np.asarray(value.numpy(), value.dtype.as_numpy_dtype) for key, value in tensors.items()
    }
