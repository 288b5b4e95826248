"""The specs of a batch of tasks, whose keys are in `specs.task_keys`."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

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
