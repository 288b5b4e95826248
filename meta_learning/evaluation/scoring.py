"""One task's records: which are shown, which are asked about, and the error on those."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot.errors import DataError
from tensor2robot.meta_learning.tasks import TaskDataset
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.predictors.checks import Arrays

Record = tuple[Arrays, Arrays]
Predict = Callable[[Arrays], Mapping[str, np.ndarray]]
ErrorFn = Callable[[Mapping[str, np.ndarray], Arrays], float]

_BATCH_SIZE = 128


class Scorer:
    """Reads tasks by a predictor's sample specs, divides their records, and scores predictions."""

    def __init__(
        self, dataset: TaskDataset, predictor: AbstractPredictor, error_fn: ErrorFn, seed: int
    ) -> None:
        self.dataset, self.seed, self.error_fn = dataset, seed, error_fn
        self._specs = predictor.get_feature_specification(), predictor.get_label_specification()
        self._window = predictor.episode_window

    def read(self, name: str) -> list[Record]:
        records = self.dataset.read(name, *self._specs, self._window)
        return [(dict(features), dict(labels)) for features, labels in records]

    def check_sizes(self, names: Sequence[str], most_demos: int) -> None:
        """Raises unless each task has a record to spare for scoring."""
        for name in names:
            if (count := self.dataset.count(name)) <= most_demos:
                fewer = (
                    f"Ask for at most {count - 1} demonstrations, or leave"
                    if count > 1
                    else "Leave"
                )
                raise DataError(
                    f"Task {name!r}: expected {most_demos} records to show and more to score on, "
                    f"found {count}. {fewer} the task out."
                )

    def order(self, name: str, draw: int) -> list[int]:
        """A task's records, shuffled. The demonstrations come from the front."""
        generator = np.random.default_rng([self.seed, zlib.crc32(name.encode()), draw])
        return list(map(int, generator.permutation(self.dataset.count(name))))

    def errors(self, predict: Predict, records: Sequence[Record]) -> list[float]:
        """Each record's error."""
        pairs = zip(self.outputs(predict, records), records, strict=True)
        return [float(self.error_fn(outputs, labels)) for outputs, (_, labels) in pairs]

    def outputs(self, predict: Predict, records: Sequence[Record]) -> Iterator[Arrays]:
        """Each record's predictions. Single samples of one shape are predicted together."""
        sizes = [_size(features) for features, _ in records]
        shapes = {tuple(v.shape for v in features.values()) for features, _ in records}
        step = _BATCH_SIZE if set(sizes) == {1} and len(shapes) == 1 else 1
        for start in range(0, len(records), step):
            group = records[start : start + step]
            outputs = _in_batches(predict, joined(group)[0])
            for index in range(len(group)):
                yield {k: v[index : index + 1] for k, v in outputs.items()} if step > 1 else outputs


def joined(records: Sequence[Record]) -> Record:
    """The records' samples as one batch. Sequences are padded with zeros to the longest."""

    def join(arrays: list[np.ndarray]) -> np.ndarray:
        longest = np.max([array.shape for array in arrays], 0)
        widths = [[(0, 0), *((0, n) for n in (longest - a.shape)[1:])] for a in arrays]
        fill: Any = b"" if arrays[0].dtype == object else 0
        pairs = zip(arrays, widths, strict=True)
        return np.concatenate(
            [np.pad(a, w, constant_values=fill) if np.any(w) else a for a, w in pairs]
        )

    features, labels = (
        {key: join([record[side][key] for record in records]) for key in records[0][side]}
        for side in (0, 1)
    )
    return features, labels


def _size(batch: Arrays) -> int:
    return len(next(iter(batch.values())))


def _in_batches(predict: Predict, features: Arrays) -> Arrays:
    parts = [
        predict({key: value[start : start + _BATCH_SIZE] for key, value in features.items()})
        for start in range(0, _size(features), _BATCH_SIZE)
    ]
    return {k: np.concatenate([p[k] for p in parts]) for k, v in parts[0].items() if v.ndim}
