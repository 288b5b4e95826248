"""Features that a model takes as vectors, and that records and robots give as sentences."""

import functools
from typing import Any

import tensorflow as tf

from tensor2robot.preprocessors import sentences
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct, flatten_spec_structure
from tensor2robot.specs.keys import is_text
from tensor2robot.specs.structure import flat_specs, map_with_paths


def is_text_spec(spec: ExtendedTensorSpec) -> bool:
    """Whether a spec has the `data_format` of a `SentenceEncoder`."""
    return is_text(spec.data_format)


def with_strings(specs: TensorSpecStruct) -> TensorSpecStruct:
    """Returns flat specs with strings in place of encoded sentences."""
    return TensorSpecStruct(
        (key, s.replace(shape=s.shape[:-1], dtype=tf.string, data_format=None))
        if is_text_spec(s)
        else (key, s)
        for key, s in specs.items()
    )


def as_given(in_specs: Any, out_specs: Any, features: Any) -> Any:
    """Returns the in-specs, with the out-spec of each text feature that is encoded already."""
    texts = {key: spec for key, spec in flat_specs(out_specs).items() if is_text_spec(spec)}
    if not texts:
        return in_specs
    dtypes = {k: getattr(v, "dtype", None) for k, v in flatten_spec_structure(features).items()}
    done = {key: spec for key, spec in texts.items() if dtypes.get(key) == spec.dtype.name}
    return map_with_paths(done.get, in_specs)


def encoded(strings: tf.Tensor, spec: ExtendedTensorSpec) -> tf.Tensor:
    """Encodes strings in Python, which an input pipeline can run and an export cannot."""
    encode = functools.partial(sentences.encode, str(spec.data_format))
    if tf.executing_eagerly():  # An error then keeps its class.
        return tf.constant(encode(strings.numpy()), spec.dtype)
    vectors = tf.numpy_function(encode, [strings], tf.float32, stateful=False)
    return tf.cast(tf.ensure_shape(vectors, [*strings.shape, spec.shape[-1]]), spec.dtype)
