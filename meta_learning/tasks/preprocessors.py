"""Preprocessors that run a base model's preprocessor on both sides of a batch of tasks."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import gin
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.errors import ConfigError, DataError, SpecError
from tensor2robot.meta_learning.tasks.meta_specs import (
    create_maml_feature_spec,
    create_maml_label_spec,
    expand_batch_dims,
    flatten_batch_examples,
    join_features,
    shape_of,
    under,
)
from tensor2robot.preprocessors import AbstractPreprocessor
from tensor2robot.specs import TensorSpecStruct, flatten_spec_structure
from tensor2robot.specs.keys import (
    ADAPTED_OUTPUT,
    CONDITION_FEATURES,
    CONDITION_LABELS,
    CONDITION_MASK,
    INFERENCE_FEATURES,
    INFERENCE_MASK,
)
from tensor2robot.specs.structure import flat_specs


@gin.configurable
class MAMLPreprocessorV2(AbstractPreprocessor):
    """Applies a base preprocessor to the condition samples and to the inference samples.

    The sample axes may be unknown or empty. Masks pass through. Fitting, state and postprocessing
    are the base's.

    Args:
      base_preprocessor: The base model's.

    Raises:
      ConfigError: If it blends the examples of a batch.
    """

    def __init__(self, base_preprocessor: AbstractPreprocessor) -> None:
        super().__init__()
        if base_preprocessor.mixes_examples:
            raise ConfigError(
                f"{type(base_preprocessor).__name__} blends the examples of a batch, which here "
                "would blend different tasks. Turn mixup off for meta-learning."
            )
        self.base_preprocessor = base_preprocessor

    def get_in_feature_specification(self, mode: str) -> TensorSpecStruct:
        base = self.base_preprocessor
        return create_maml_feature_spec(
            base.get_in_feature_specification(mode), base.get_in_label_specification(mode)
        )

    def get_in_label_specification(self, mode: str) -> TensorSpecStruct:
        return create_maml_label_spec(self.base_preprocessor.get_in_label_specification(mode))

    def get_out_feature_specification(self, mode: str) -> TensorSpecStruct:
        base = self.base_preprocessor
        return create_maml_feature_spec(
            base.get_out_feature_specification(mode), base.get_out_label_specification(mode)
        )

    def get_out_label_specification(self, mode: str) -> TensorSpecStruct:
        return create_maml_label_spec(self.base_preprocessor.get_out_label_specification(mode))

    def create_meta_map_fn(
        self, num_condition_samples_per_task: int, num_inference_samples_per_task: int
    ) -> Callable[..., tuple[TensorSpecStruct, TensorSpecStruct]]:
        """Returns a function for `Dataset.map` that makes one task of a batch, condition first."""
        first, second = num_condition_samples_per_task, num_inference_samples_per_task
        _check_counts("create_meta_map_fn", first, second)

        def split(batch: Any) -> tuple[TensorSpecStruct, TensorSpecStruct]:
            condition, inference = TensorSpecStruct(), TensorSpecStruct()
            for key, tensor in flatten_spec_structure(batch).items():
                if tuple(tensor.shape[:1]) != (first + second,):
                    raise SpecError(
                        f"{key}: expected a batch of exactly {first} + {second} samples, found "
                        f"shape {tensor.shape}. Batch with drop_remainder=True."
                    )
                condition[key], inference[key] = tensor[:first], tensor[first:]
            return condition, inference

        def make_task(features: Any, labels: Any = None) -> tuple[Any, Any]:
            condition_features, inference_features = split(features)
            condition_labels, labels = split(labels)
            return join_features(condition_features, condition_labels, inference_features), labels

        return make_task

    def preprocess(
        self, features: Any, labels: Any, mode: str
    ) -> tuple[TensorSpecStruct, TensorSpecStruct | None]:
        given = flatten_spec_structure(features)
        features, labels = super().preprocess(given, labels, mode)
        for key in (CONDITION_MASK, INFERENCE_MASK):
            if key in given:
                features[key] = tf.cast(given[key], tf.bool)
        return features, labels

    def _preprocess_fn(self, features: Any, labels: Any, mode: str) -> tuple[Any, Any]:
        features, labels = self._stack_samples(features, labels, mode)
        with randomness.fold_scope(0):
            condition_features, condition_labels = self._preprocess_side(
                under(features, CONDITION_FEATURES), under(features, CONDITION_LABELS), mode
            )
        with randomness.fold_scope(1):
            inference_features, labels = self._preprocess_side(
                under(features, INFERENCE_FEATURES), None if labels is None else under(labels), mode
            )
        return join_features(condition_features, condition_labels, inference_features), labels

    def _stack_samples(self, features: Any, labels: Any, mode: str) -> tuple[Any, Any]:
        """Returns a batch in the in-specs as [tasks, samples, ...] tensors."""
        return features, labels

    def _preprocess_side(self, features: Any, labels: Any, mode: str) -> tuple[Any, Any]:
        base = self.base_preprocessor
        sizes = _batch_sizes(features)
        features, labels = flatten_batch_examples((features, labels))
        new_features, new_labels = base.preprocess(features, labels, mode)
        _add_lengths(new_features, base.get_out_feature_specification(mode))
        if new_labels is not None:
            _add_lengths(new_labels, base.get_out_label_specification(mode))
        elif labels is not None:
            new_labels = TensorSpecStruct()
        return expand_batch_dims((new_features, new_labels), sizes)

    def postprocess(self, outputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Applies the base's `postprocess` to each pass's outputs, and to the selected ones."""
        results = dict(outputs)
        for prefix in dict.fromkeys(filter(None, map(_pass_of, outputs))):
            processed = self._postprocess_pass(under(outputs, prefix))
            results |= {f"{prefix}/{key}": value for key, value in processed.items()}
        for key in ("condition_output", "inference_output"):
            if key not in outputs:
                continue
            # A selected output is in the units of whichever base output it was taken from.
            source = next((k for k, v in outputs.items() if _pass_of(k) and v is outputs[key]), "")
            if source:
                results[key] = results[source]
            else:
                processed = self._postprocess_pass({"inference_output": outputs[key]})
                results[key] = processed.get("inference_output", outputs[key])
        return results

    def _postprocess_pass(self, outputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        batched = {key: value for key, value in outputs.items() if len(value.shape) >= 2}
        if not batched:
            return {}
        flat = flatten_batch_examples(batched)
        first = next(iter(batched.values()))
        return {
            key: expand_batch_dims(value, shape_of(batched.get(key, first))[:2])
            for key, value in self.base_preprocessor.postprocess(flat).items()
            if value is not flat.get(key)
        }

    @property
    def needs_fit(self) -> bool:
        return self.base_preprocessor.needs_fit

    def fit(self, batches: Iterable[tuple[Any, Any]]) -> None:
        self.base_preprocessor.fit(self._real_samples(batches))

    def _real_samples(self, batches: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        for features, labels in batches:
            given = flatten_spec_structure(features)
            features, labels = self._stack_samples(given, flatten_spec_structure(labels), "train")
            sides = {
                CONDITION_MASK: (
                    under(features, CONDITION_FEATURES),
                    under(features, CONDITION_LABELS),
                ),
                INFERENCE_MASK: (under(features, INFERENCE_FEATURES), under(labels)),
            }
            for key, side in sides.items():
                side = flatten_batch_examples(side)
                if key in given:
                    rows = tf.where(tf.reshape(given[key], [-1]))[:, 0]
                    side = tf.nest.map_structure(functools.partial(tf.gather, indices=rows), side)
                if len(side[0].values()[0]):
                    yield side

    def get_state(self) -> dict[str, Any]:
        return self.base_preprocessor.get_state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.base_preprocessor.set_state(state)


@gin.configurable
class FixedLenMetaExamplePreprocessor(MAMLPreprocessorV2):
    """Reads the records of `make_meta_example`, each with the same numbers of samples.

    Sample i of the base's key `<k>` has the in-key `<k>/<i>` and the record key
    `condition_ep<i>/<name>` or `inference_ep<i>/<name>`. The samples are stacked on axis 1.

    Args:
      base_preprocessor: The base model's.
      num_condition_samples_per_task: How many condition samples each record holds.
      num_inference_samples_per_task: How many inference samples.
    """

    def __init__(
        self,
        base_preprocessor: AbstractPreprocessor,
        num_condition_samples_per_task: int = 1,
        num_inference_samples_per_task: int = 1,
    ) -> None:
        super().__init__(base_preprocessor)
        _check_counts(
            type(self).__name__, num_condition_samples_per_task, num_inference_samples_per_task
        )
        self.num_condition_samples_per_task = num_condition_samples_per_task
        self.num_inference_samples_per_task = num_inference_samples_per_task

    def get_in_feature_specification(self, mode: str) -> TensorSpecStruct:
        features = self.base_preprocessor.get_in_feature_specification(mode)
        labels = self.base_preprocessor.get_in_label_specification(mode)
        return join_features(
            _number_specs(features, "condition", self.num_condition_samples_per_task),
            _number_specs(labels, "condition", self.num_condition_samples_per_task),
            _number_specs(features, "inference", self.num_inference_samples_per_task),
        )

    def get_in_label_specification(self, mode: str) -> TensorSpecStruct:
        labels = self.base_preprocessor.get_in_label_specification(mode)
        return _number_specs(labels, "inference", self.num_inference_samples_per_task)

    def _stack_samples(self, features: Any, labels: Any, mode: str) -> tuple[Any, Any]:
        feature_spec = self.base_preprocessor.get_in_feature_specification(mode)
        label_spec = self.base_preprocessor.get_in_label_specification(mode)
        first, second = self.num_condition_samples_per_task, self.num_inference_samples_per_task
        features = join_features(
            _stack(under(features, CONDITION_FEATURES), feature_spec, first),
            _stack(under(features, CONDITION_LABELS), label_spec, first),
            _stack(under(features, INFERENCE_FEATURES), feature_spec, second),
        )
        return features, None if labels is None else _stack(under(labels), label_spec, second)


def _check_counts(where: str, condition: int, inference: int) -> None:
    if not all(isinstance(count, int) and count >= 1 for count in (condition, inference)):
        raise ConfigError(
            f"{where}: expected 1 or more condition and inference samples per task, "
            f"found {condition!r} and {inference!r}"
        )


def _batch_sizes(side: Mapping[str, tf.Tensor]) -> list[Any]:
    """The numbers of tasks and samples, as ints if any tensor knows them."""
    axes = zip(*(shape_of(tensor)[:2] for tensor in side.values()), strict=True)
    return [next((n for n in sizes if isinstance(n, int)), sizes[0]) for sizes in axes]


def _add_lengths(batch: TensorSpecStruct, specs: Any) -> None:
    """Gives a sequence that came without a length its full one."""
    for key, spec in flat_specs(specs).items():
        if spec.is_sequence and key in batch and f"{key}_length" not in batch:
            size, steps = shape_of(batch[key])[:2]
            batch[f"{key}_length"] = tf.fill([size], tf.cast(steps, tf.int64))


def _pass_of(key: str) -> str:
    """The prefix that a meta model gave to one of its base's outputs, or ""."""
    parts = key.split("/")
    depth = 2 if parts[0] == "full_condition_outputs" else 1
    is_pass = key.startswith(("full_condition_output", ADAPTED_OUTPUT))
    return "/".join(parts[:depth]) if is_pass and len(parts) > depth else ""


def _number_specs(specs: Any, side: str, count: int) -> TensorSpecStruct:
    return TensorSpecStruct(
        (f"{key}/{index}", spec.replace(name=f"{side}_ep{index}/{spec.name or key}"))
        for key, spec in flat_specs(specs).items()
        for index in range(count)
    )


def _stack(numbered: Mapping[str, tf.Tensor], specs: Any, count: int) -> TensorSpecStruct:
    stacked = TensorSpecStruct()
    for key, spec in flat_specs(specs).items():
        keys = [f"{key}/{index}" for index in range(count)]
        absent = [k for k in keys if k not in numbered]
        if absent == keys:
            continue
        if absent:
            raise SpecError(
                f"{key}: expected in all {count} samples or in none; {absent} is absent"
            )
        samples = [numbered[k] for k in keys]
        if spec.is_sequence:
            steps = [shape_of(sample)[1] for sample in samples]
            full = [tf.fill(tf.shape(samples[0])[:1], tf.cast(n, tf.int64)) for n in steps]
            lengths = [numbered.get(f"{k}_length", n) for k, n in zip(keys, full, strict=True)]
            stacked[f"{key}_length"] = tf.stack(lengths, axis=1)
            longest = max(steps) if all(isinstance(n, int) for n in steps) else tf.reduce_max(steps)
            samples = [_pad_time(sample, longest) for sample in samples]
        stacked[key] = tf.stack(samples, axis=1)
    return stacked


def _pad_time(batch: tf.Tensor, steps: Any) -> tf.Tensor:
    size, present, *rest = shape_of(batch)
    return tf.concat([batch, tf.zeros([size, steps - present, *rest], batch.dtype)], axis=1)


def make_meta_example(condition_examples: Sequence[Any], inference_examples: Sequence[Any]) -> Any:
    """Returns one task's Examples, or its SequenceExamples, merged into one record of that kind.

    Keys gain the prefix `condition_ep<i>/` or `inference_ep<i>/`, counted from 0.
    `FixedLenMetaExamplePreprocessor` reads the result.
    """
    kinds = {type(example) for example in (*condition_examples, *inference_examples)}
    if kinds not in ({tf.train.Example}, {tf.train.SequenceExample}):
        raise DataError(
            "make_meta_example: expected tf.train.Examples or tf.train.SequenceExamples, all of "
            f"one kind; found {sorted(kind.__name__ for kind in kinds) or 'no examples'}"
        )
    merged = kinds.pop()()
    for side, examples in (("condition", condition_examples), ("inference", inference_examples)):
        for index, example in enumerate(examples):
            for source, target in zip(_maps(example), _maps(merged), strict=True):
                for key, value in source.items():
                    target[f"{side}_ep{index}/{key}"].CopyFrom(value)
    return merged


def _maps(example: Any) -> list[Any]:
    if isinstance(example, tf.train.Example):
        return [example.features.feature]
    return [example.context.feature, example.feature_lists.feature_list]
