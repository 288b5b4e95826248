"""One task's records: which are shown, which are asked about, and the error on those."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot.errors import ConfigError, DataError, SpecError, did_you_mean
from tensor2robot.meta_learning.tasks import TaskDataset
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.predictors.checks import Arrays
from tensor2robot.specs.window import CHUNK_MASK

Record = tuple[Arrays, Arrays]
Predict = Callable[[Arrays], Mapping[str, np.ndarray]]
ErrorFn = Callable[[Mapping[str, np.ndarray], Arrays], float]

_BATCH_SIZE = 128


@dataclasses.dataclass(frozen=True)
class SquaredError:
    """The mean squared difference between a prediction and a label, in the label's units."""

    output_key: str | None
    label_key: str | None

    def __call__(self, outputs: Mapping[str, np.ndarray], labels: Arrays) -> float:
        label_key = self.label_key or next((key for key in labels if key != CHUNK_MASK), "")
        keys = [label_key, "inference_output", *(outputs if len(outputs) == 1 else ())]
        output_key = self.output_key or next((key for key in keys if key in outputs), keys[1])
        for what, key, values in [("label", label_key, labels), ("output", output_key, outputs)]:
            if key not in values:
                raise ConfigError(
                    f"{what}_key: expected one of {list(values)}, found {key!r}."
                    + did_you_mean(key, values)
                )
        label, output = labels[label_key], outputs[output_key]
        if label.size != output.size:
            raise SpecError(
                f"Cannot compare the output {output_key!r} {list(output.shape)} with the label "
                f"{label_key!r} {list(label.shape)}. Set output_key and label_key, or an error_fn."
            )
        squares = np.square(output.reshape(label.shape).astype(np.float64) - label)
        mask = labels.get(CHUNK_MASK, np.ones(len(label)))
        return float(np.average(squares.reshape(*mask.shape, -1).mean(-1), weights=mask))


class Scorer:
    """Reads tasks by a predictor's sample specs, divides their records, and scores predictions."""

    def __init__(
        self, dataset: TaskDataset, predictor: AbstractPredictor, error_fn: ErrorFn, seed: int
    ) -> None:
        self.dataset, self.seed, self._error_fn = dataset, seed, error_fn
        self._specs = predictor.get_feature_specification(), predictor.get_label_specification()
        self._window = predictor.episode_window

    def read(self, name: str) -> list[Record]:
        records = self.dataset.read(name, *self._specs, self._window)
        # Reading sorts the keys, but it is the label declared first that is scored by default.
        return [
            (
                dict(features),
                {key: labels[key] for key in [*self._specs[1], *labels] if key in labels},
            )
            for features, labels in records
        ]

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
        """Each record's error. Single samples of one shape are predicted together."""
        sizes = [_size(features) for features, _ in records]
        shapes = {tuple(v.shape for v in features.values()) for features, _ in records}
        step = _BATCH_SIZE if set(sizes) == {1} and len(shapes) == 1 else 1
        errors = []
        for start in range(0, len(records), step):
            group = records[start : start + step]
            outputs = _in_batches(predict, joined(group)[0])
            for index, (_, labels) in enumerate(group):
                own = {k: v[index : index + 1] for k, v in outputs.items()} if step > 1 else outputs
                errors.append(float(self._error_fn(own, labels)))
        return errors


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
