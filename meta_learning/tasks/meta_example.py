"""MetaExamples: records that hold a whole task."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tensor2robot.errors import DataError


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
