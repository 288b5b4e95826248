"""Reading a task's records, dividing them, and measuring the error of predictions."""

import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot.errors import ConfigError, DataError, SpecError, check_choice
from tensor2robot.meta_learning.tasks import TaskDataset
from tensor2robot.policies.mapping import DEFAULT_OUTPUT
from tensor2robot.policies.policy import describe
from tensor2robot.predictors.abstract_predictor import AbstractPredictor
from tensor2robot.predictors.checks import Arrays
from tensor2robot.specs.description import Part
from tensor2robot.specs.motion import align
from tensor2robot.specs.window import CHUNK_MASK

Values = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class SquaredError:
    """The mean squared difference over every number of every label, in the labels' units.

    `evaluate_recorded_tasks` describes the keys. `action_labels` must be scored; None means all.
    With a label's `parts`, two spellings of one angle or rotation are no error.
    """

    output_key: str | None
    label_key: str | Sequence[str] | None
    action_labels: Sequence[str] | None = None
    parts: Mapping[str, Sequence[Part]] = dataclasses.field(default_factory=dict)

    def __call__(self, outputs: Values, labels: Values) -> float:
        errors = self.by_label(outputs, labels)
        return float(np.average(list(errors.values()), weights=[labels[k].size for k in errors]))

    def by_label(self, outputs: Values, labels: Values) -> dict[str, float]:
        """Each scored label's own mean."""
        means = self._average(outputs, labels, np.square)
        return {key: float(np.mean(own)) for key, own in means.items()}

    def by_column(self, outputs: Values, labels: Values) -> np.ndarray:
        """The mean absolute error of each column of each scored label, in its own unit."""
        return np.concatenate(list(self._average(outputs, labels, np.abs).values()))

    def _average(self, outputs: Values, labels: Values, measure: Any) -> Arrays:
        errors = {}
        for label_key, output_key in self.pairs(outputs, labels).items():
            label, output = labels[label_key], outputs[output_key]
            if label.size != output.size:
                raise SpecError(
                    f"Cannot compare the output {output_key!r} {list(output.shape)} with the label "
                    f"{label_key!r} {list(label.shape)}. Set output_key and label_key, or an "
                    "error_fn."
                )
            output = output.reshape(label.shape).astype(np.float64)
            sizes = measure(align(output, label, self.parts.get(label_key, ())) - label)
            mask = labels.get(CHUNK_MASK, np.ones(len(label)))
            width = label.shape[-1] if label.ndim > mask.ndim else 1
            means = sizes.reshape(mask.size, -1, width).mean(1)
            errors[label_key] = np.average(means, 0, weights=mask.ravel())
        return errors

    def pairs(self, outputs: Values, labels: Values) -> dict[str, str]:
        """The key of the prediction for each label that is scored."""
        known = [key for key in labels if key != CHUNK_MASK]
        if self.label_key:
            wanted = [self.label_key] if isinstance(self.label_key, str) else list(self.label_key)
        elif self.output_key in known:
            wanted = [str(self.output_key)]
        else:
            wanted = list(self.action_labels or known)
        for key in wanted:
            check_choice("label_key", key, known)
        pairs = {key: key for key in wanted}
        if len(wanted) == 1:
            usual = wanted[0] if wanted[0] in outputs else DEFAULT_OUTPUT
            key = self.output_key or (next(iter(outputs)) if len(outputs) == 1 else usual)
            pairs = {wanted[0]: check_choice("output_key", key, list(outputs))}
        elif self.output_key or not pairs.keys() <= outputs.keys():
            raise ConfigError(
                f"Expected a prediction named after each of the labels {wanted}, found "
                f"{[self.output_key] if self.output_key else list(outputs)}. To score only some of "
                "them, set evaluate_recorded_tasks.label_key, or --label_key."
            )
        if self.label_key or self.output_key:
            return pairs
        return pairs | {key: key for key in known if key in outputs}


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
        self._window, self.description = predictor.episode_window, describe(predictor)

    def read(self, name: str) -> list[Record]:
        records = self.dataset.read(name, *self._specs, self._window, self.description)
        return [(dict(features), dict(labels)) for features, labels in records]

    def check_sizes(self, names: Sequence[str], most_demos: int) -> None:
        """Raises unless each task has a record to spare for scoring."""
        for name in names:
            if (count := self.dataset.count(name)) <= most_demos:
                fix = "Leave the task out."
                if count > 1:
                    fix = f"Ask for at most {count - 1} demonstrations, or leave the task out."
                raise DataError(
                    f"Task {name!r}: expected {most_demos} records to adapt on and more to score "
                    f"on, found {count}. {fix}"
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
            outputs = _predict_in_batches(predict, join_records(group)[0])
            for index in range(len(group)):
                yield {k: v[index : index + 1] for k, v in outputs.items()} if step > 1 else outputs


def try_adapting(adapt: Callable[..., Any], *demonstrations: Any) -> tuple[Any, bool]:
    """What `adapt` returns, and whether it diverged instead, which is a result to be counted."""
    try:
        return adapt(*demonstrations), False
    except DataError as error:
        if "diverged" not in str(error):
            raise
        return None, True


def join_records(records: Sequence[Record]) -> Record:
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


def _predict_in_batches(predict: Predict, features: Arrays) -> Arrays:
    parts = [
        predict({key: value[start : start + _BATCH_SIZE] for key, value in features.items()})
        for start in range(0, _size(features), _BATCH_SIZE)
    ]
    return {k: np.concatenate([p[k] for p in parts]) for k, v in parts[0].items() if v.ndim}
