"""Whole episodes to the samples that `adapt` takes, windowed as training windows them."""

import importlib.util
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tensor2robot._files import PathLike
from tensor2robot.errors import ConfigError, DataError, SpecError
from tensor2robot.export.array_spec import ArraySpec, input_specs
from tensor2robot.export.manifest import Manifest
from tensor2robot.predictors.checks import Arrays, InputChecker, flatten
from tensor2robot.specs.window import CHUNK_MASK, HISTORY_MASK, EpisodeWindow


def episodes_to_samples(
    episodes: PathLike | Iterable[Mapping[str, Any]], manifest: Manifest, task: str | None
) -> tuple[Arrays, Arrays]:
    """Returns (features, labels): a sample per step, or per episode for a sequence model."""
    if isinstance(episodes, str | os.PathLike):
        samples = _read(os.fspath(episodes), manifest, task)
    elif task is not None:
        raise ConfigError("task picks among recorded episodes. Pass only that task's episodes.")
    else:
        samples = _windowed([episodes] if isinstance(episodes, Mapping) else episodes, manifest)
    if not samples:
        raise DataError("Expected episodes, found none. For the unadapted policy, call adapt().")
    return _joined([features for features, _ in samples]), _joined(
        [labels for _, labels in samples]
    )


def _read(path: str, manifest: Manifest, task: str | None) -> list[tuple[Arrays, Arrays]]:
    if importlib.util.find_spec("tensorflow") is None:
        raise DataError(
            f"Reading {path} needs TensorFlow. Here, pass each episode as a dict of arrays."
        )
    from tensor2robot.predictors.recordings import read_samples, read_task

    return read_samples(path, manifest, task) or _windowed(
        read_task(path, manifest, task), manifest
    )


def _windowed(
    episodes: Iterable[Mapping[str, Any]], manifest: Manifest
) -> list[tuple[Arrays, Arrays]]:
    return [_samples(episode, manifest, f"Episode {n}") for n, episode in enumerate(episodes)]


def _joined(batches: list[Arrays]) -> Arrays:
    """Concatenates batches, and pads sequences with zeros to the longest."""

    def join(arrays: list[np.ndarray]) -> np.ndarray:
        shape = np.max([array.shape for array in arrays], axis=0)
        shape[0] = sum(len(array) for array in arrays)
        result = np.full(shape, b"" if arrays[0].dtype == object else 0, arrays[0].dtype)
        start = 0
        for array in arrays:
            result[(slice(start, start + len(array)), *map(slice, array.shape[1:]))] = array
            start += len(array)
        return result

    return {key: join([batch[key] for batch in batches]) for key in batches[0]}


def _samples(episode: Mapping[str, Any], manifest: Manifest, where: str) -> tuple[Arrays, Arrays]:
    values = flatten(episode, where)
    window = manifest.episode_window or EpisodeWindow()
    features = input_specs(manifest.sample_feature_spec or {})
    labels = input_specs(manifest.sample_label_spec or {}) if manifest.adapts_with_labels else {}
    if any(spec.is_sequence for spec in (features | labels).values()):
        return _checked(values, features, where), _checked(values, labels, where)
    steps = (
        _checked(values, _per_step(features, window.history, HISTORY_MASK), where),
        _checked(values, _per_step(labels, window.chunk, CHUNK_MASK), where),
    )
    lengths = {key: len(array) for arrays in steps for key, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise SpecError(f"{where}: expected one number of steps, found {lengths}")
    return window.window_features(steps[0]), window.window_labels(steps[1])


def _per_step(specs: dict[str, ArraySpec], size: int | None, mask: str) -> dict[str, ArraySpec]:
    if size is None:
        return specs
    return {k: ArraySpec(s.shape[1:], s.dtype, s.name) for k, s in specs.items() if k != mask}


def _checked(values: dict[str, Any], specs: dict[str, ArraySpec], where: str) -> Arrays:
    by_path = {
        key: values[spec.name] for key, spec in specs.items() if spec.name and spec.name in values
    }
    return InputChecker(specs, f"{where}'s steps")(by_path | values)[0]
