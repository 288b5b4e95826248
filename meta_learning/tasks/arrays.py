"""Tasks that the user holds as NumPy arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot.data.schema import name_of
from tensor2robot.errors import DataError, SpecError, did_you_mean
from tensor2robot.meta_learning.tasks.meta_specs import join_samples, under
from tensor2robot.meta_learning.tasks.pools import Layout, MemoryPool, Pool
from tensor2robot.specs import EpisodeWindow, TensorSpecStruct, add_sequence_length_specs
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.description import Description

Arrays = dict[str, np.ndarray]


class ArrayTasks:
    """Tasks by name or position. Each is (features, labels), or a list of them: its episodes."""

    def __init__(self, tasks: Mapping[Any, Any] | Sequence[Any]) -> None:
        items = tasks.items() if isinstance(tasks, Mapping) else enumerate(tasks)
        self._tasks = {name_of(name): task for name, task in items}
        self.names = sorted(self._tasks)
        kinds = {isinstance(task, list) for task in self._tasks.values()}
        if len(kinds) != 1:
            raise DataError(
                "arrays: expected tasks that are all (features, labels) tuples or all lists of "
                f"them, found {'both' if kinds else 'no tasks'}"
            )
        self._is_episodic = kinds.pop()

    def count(self, name: str) -> int:
        """The number of a task's episodes, or of its samples."""
        task = self._tasks[name]
        if self._is_episodic:
            return len(task)
        return len(next(iter(_flat_pair(task, f"Task {name!r}").values())))

    def _check_apart(self, subsets: Mapping[str, Sequence[str]]) -> None:
        """Arrays are taken as they are given."""

    def _describe(self, expected: Description, specs: TensorSpecStruct | None) -> Description:
        return expected  # Arrays say nothing of what they mean.

    def _pool(
        self,
        names: Sequence[str],
        specs: TensorSpecStruct,
        window: EpisodeWindow | None,
        expected: Description,
    ) -> Pool:
        """Checks the named tasks against `specs`, and returns them."""
        chunks: dict[str, Arrays] = {}
        for name in names:
            task = self._tasks[name]
            for number, pair in enumerate(task if self._is_episodic else [task]):
                where = (
                    f"Task {name!r}, episode {number}" if self._is_episodic else f"Task {name!r}"
                )
                arrays = _flat_pair(pair, where)
                if self._is_episodic and window:
                    features, labels = under(arrays, "features"), under(arrays, "labels")
                    arrays = join_samples(
                        window.window_features(features), window.window_labels(labels)
                    )
                chunks[where] = _fit_to_specs(arrays, specs, where)
        for where, chunk in chunks.items():
            check_alike(chunk, next(iter(chunks.values())), where)
        sizes = np.array([len(next(iter(chunk.values()))) for chunk in chunks.values()])
        counts = np.array([self.count(name) for name in names])
        layout = Layout(names, counts, sizes if self._is_episodic else None)
        return MemoryPool(layout, list(chunks.values()))


def to_samples(pair: Any, specs: TensorSpecStruct, where: str) -> Arrays:
    """Turns (features, labels) of [samples, ...] arrays into flat arrays of the specs' dtypes."""
    return _fit_to_specs(_flat_pair(pair, where), specs, where)


def check_alike(arrays: Arrays, first: Arrays, where: str) -> None:
    """Raises unless two groups of samples could be joined."""
    found, expected = ({k: v.shape[1:] for k, v in x.items()} for x in (arrays, first))
    if found != expected:
        raise DataError(f"{where}: expected the first task's shapes {expected}, found {found}")


def _flat_pair(pair: Any, where: str) -> Arrays:
    parts = pair if isinstance(pair, tuple) and len(pair) == 2 else (None, None)
    if not (isinstance(parts[0], Mapping) and parts[0] and isinstance(parts[1], Mapping | None)):
        raise DataError(
            f"{where}: expected a tuple (features, labels) of dicts of arrays, with None for no "
            f"labels; found {pair!r:.100}"
        )
    flat = join_samples(*(TensorSpecStruct(part or {}) for part in parts))
    arrays = {key: np.asanyarray(value) for key, value in flat.items()}
    sizes = {key: len(array) if array.ndim else 0 for key, array in arrays.items()}
    if len(set(sizes.values())) != 1 or not all(sizes.values()):
        raise DataError(
            f"{where}: expected one or more samples, as many of each key; found {sizes}"
        )
    return arrays


def _fit_to_specs(arrays: Arrays, specs: TensorSpecStruct, where: str) -> Arrays:
    fitted, problems = {}, []
    for key, spec in _with_lengths(specs).items():
        if key not in arrays:
            if key in specs and not spec.is_optional:
                problems.append(f"{key}: missing.{did_you_mean(key, set(arrays) - set(specs))}")
            continue
        try:
            fitted[key] = ArraySpec.of(spec).convert(arrays[key], leading_axes=(1,))
        except SpecError as error:
            problems.append(f"{key}: {error}")
    if problems:
        raise DataError("\n  ".join([f"{where} does not match the model's specs:", *problems]))
    return fitted


def _with_lengths(specs: TensorSpecStruct) -> TensorSpecStruct:
    # Without names, since a feature and a label may share one.
    plain = {k: s.replace(name=None, varlen_default_value=None) for k, s in specs.items()}
    return add_sequence_length_specs(plain)
