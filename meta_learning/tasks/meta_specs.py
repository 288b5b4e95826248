"""The specs of a batch of tasks, and merging and splitting its leading axes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot.errors import SpecError
from tensor2robot.specs import TensorSpecStruct, add_sequence_length_specs
from tensor2robot.specs.keys import CONDITION_FEATURES, CONDITION_LABELS, INFERENCE_FEATURES
from tensor2robot.specs.structure import flat_specs


def create_maml_feature_spec(feature_spec: Any, label_spec: Any) -> TensorSpecStruct:
    """Returns a meta model's feature specs, given its base model's specs.

    Each gains a sample axis of unknown size. A sequence spec becomes a plain one whose time axis
    follows the sample axis, beside an optional `<k>_length`.
    """
    return join_features(
        _with_sample_axis(feature_spec, "condition_features"),
        _with_sample_axis(label_spec, "condition_labels"),
        _with_sample_axis(feature_spec, "inference_features"),
    )


def create_maml_label_spec(label_spec: Any) -> TensorSpecStruct:
    """Returns a meta model's label specs: those of the inference samples."""
    return _with_sample_axis(label_spec, "meta_labels")


def _with_sample_axis(spec_structure: Any, prefix: str) -> TensorSpecStruct:
    declared = flat_specs(spec_structure)
    specs = TensorSpecStruct()
    for key, spec in add_sequence_length_specs(declared).items():
        specs[key] = spec.replace(
            shape=tf.TensorShape([None] * (1 + spec.is_sequence)).concatenate(spec.shape),
            name=f"{prefix}/{spec.name or key}",
            is_optional=spec.is_optional or key not in declared,
            is_sequence=False,
            varlen_default_value=None,
        )
    return specs


def join_features(
    condition_features: Mapping[str, Any],
    condition_labels: Mapping[str, Any] | None,
    inference_features: Mapping[str, Any],
) -> TensorSpecStruct:
    """Puts three flat structs, any of which may be empty, under their prefixes."""
    parts = {
        CONDITION_FEATURES: condition_features,
        CONDITION_LABELS: condition_labels or {},
        INFERENCE_FEATURES: inference_features,
    }
    return TensorSpecStruct((f"{p}/{k}", v) for p, part in parts.items() for k, v in part.items())


def join_samples(features: Mapping[str, Any], labels: Mapping[str, Any] | None) -> TensorSpecStruct:
    """Puts two flat structs, of specs or tensors, under `features/` and `labels/`."""
    parts = {"features": under(features), "labels": under(labels)}
    return TensorSpecStruct((f"{p}/{k}", v) for p, part in parts.items() for k, v in part.items())


def under(struct: Mapping[str, Any] | None, prefix: str = "") -> TensorSpecStruct:
    """The leaves that are present under a prefix, in a struct of their own that may be empty."""
    start = f"{prefix}/" if prefix else ""
    leaves = ((k, v) for k, v in (struct or {}).items() if k.startswith(start) and v is not None)
    return TensorSpecStruct((key.removeprefix(start), value) for key, value in leaves)


def shape_of(tensor: tf.Tensor) -> list[Any]:
    """A tensor's sizes: ints where they are known, scalar tensors elsewhere."""
    static = tf.TensorShape(tensor.shape).as_list()
    return [tf.shape(tensor)[axis] if n is None else n for axis, n in enumerate(static)]


def _is_array(value: Any) -> bool:
    return tf.is_tensor(value) or isinstance(value, np.ndarray)


def _map_tensors(function: Callable[[tf.Tensor], tf.Tensor], structure: Any) -> Any:
    return tf.nest.map_structure(lambda x: function(x) if _is_array(x) else x, structure)


def merge_first_n_dims(structure: Any, n: int) -> Any:
    """Returns the nest with the first `n` axes merged, in each tensor that has as many."""

    def merge(tensor: tf.Tensor) -> tf.Tensor:
        shape = shape_of(tensor)
        return tensor if len(shape) < n else tf.reshape(tensor, [math.prod(shape[:n]), *shape[n:]])

    return _map_tensors(merge, structure)


def expand_batch_dims(structure: Any, batch_sizes: Sequence[Any] | tf.Tensor) -> Any:
    """Returns the nest with axis 0 of each tensor split into `batch_sizes`. Scalars pass."""
    sizes = tf.unstack(batch_sizes) if tf.is_tensor(batch_sizes) else list(batch_sizes)

    def expand(tensor: tf.Tensor) -> tf.Tensor:
        shape = shape_of(tensor)
        return tf.reshape(tensor, [*sizes, *shape[1:]]) if shape else tensor

    return _map_tensors(expand, structure)


def flatten_batch_examples(tensor_collection: Any) -> Any:
    """Returns [tasks, samples, ...] as [tasks * samples, ...]. Tensors of rank 1 pass."""
    return merge_first_n_dims(tensor_collection, 2)


def multi_batch_apply(f: Callable[..., Any], num_batch_dims: int, *args: Any, **kwargs: Any) -> Any:
    """Returns what `f`, which takes one batch axis, gives for tensors that share several."""
    tensors = (x for x in tf.nest.flatten((args, kwargs)) if _is_array(x))
    first = next((x for x in tensors if len(x.shape) >= num_batch_dims), None)
    if first is None:
        raise SpecError(
            f"multi_batch_apply: expected a tensor of rank {num_batch_dims} or more, found none"
        )
    args, kwargs = merge_first_n_dims((args, kwargs), num_batch_dims)
    return expand_batch_dims(f(*args, **kwargs), shape_of(first)[:num_batch_dims])
