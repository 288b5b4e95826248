"""Specs as plain data: the form that JSON files and gin bindings share."""

from collections.abc import Mapping
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot.errors import SpecError, did_you_mean
from tensor2robot.specs.struct import TensorSpecStruct
from tensor2robot.specs.structure import Structure, flat_specs
from tensor2robot.specs.tensor_spec import DEFAULTS, ExtendedTensorSpec, changed_fields
from tensor2robot.specs.window import EpisodeWindow

gin.register(ExtendedTensorSpec)
gin.register(EpisodeWindow)


def specs_to_json(spec_structure: Structure) -> dict[str, dict[str, Any]]:
    """Describes specs as plain data, ready for `json.dump`.

    Returns:
      `{path: {"shape": [...], "dtype": "float32", ...}}`. Keys keep their order, an unknown size is
        None, and fields at their default are left out.
    """
    return {key: _to_json(spec) for key, spec in flat_specs(spec_structure).items()}


def _to_json(spec: ExtendedTensorSpec) -> dict[str, Any]:
    shape = None if spec.shape.rank is None else spec.shape.as_list()
    fields = {"shape": shape, "dtype": spec.dtype.name, **changed_fields(spec)}
    default = spec.varlen_default_value
    if isinstance(default, np.generic):
        fields["varlen_default_value"] = default.item()
    elif isinstance(default, bytes):
        fields["varlen_default_value"] = {"hex": default.hex()}
    return fields


def specs_from_json(specs: Mapping[str, Mapping[str, Any]]) -> TensorSpecStruct:
    """The inverse of `specs_to_json`.

    Args:
      specs: Each spec's fields, by path. A missing dtype is float32.
    """
    return TensorSpecStruct((key, _from_json(key, fields)) for key, fields in specs.items())


def _from_json(key: str, fields: Mapping[str, Any]) -> ExtendedTensorSpec:
    known = ["shape", "dtype", *DEFAULTS]
    for field in fields:
        if field not in known:
            raise SpecError(f"Spec {key!r} has no field {field!r}.{did_you_mean(field, known)}")
    arguments: dict[str, Any] = {"dtype": "float32", **fields}
    if isinstance(default := fields.get("varlen_default_value"), Mapping):
        arguments["varlen_default_value"] = bytes.fromhex(default["hex"])
    try:
        return ExtendedTensorSpec(**arguments)
    except (TypeError, ValueError) as error:
        raise SpecError(f"Spec {key!r} is not valid: {dict(fields)}. {error}") from error


@gin.configurable
def convert_to_tensorspecstruct(inputs: Mapping[str, Any]) -> TensorSpecStruct:
    """Builds specs from a nested dict whose leaves are specs or dicts of their fields.

    >>> convert_to_tensorspecstruct({"arm": {"joints": {"shape": [7], "name": "q"}}})
    TensorSpecStruct({'arm/joints': ExtendedTensorSpec((7,), tf.float32, name='q')})

    Args:
      inputs: That dict. A missing dtype is float32.
    """
    specs = TensorSpecStruct()
    for key, value in inputs.items():
        if isinstance(value, tf.TensorSpec):
            specs[key] = value
        elif not isinstance(value, Mapping):
            raise SpecError(
                f"Spec {key!r}: expected the likes of {{'shape': [7]}}, found {value!r}"
            )
        elif all(isinstance(child, Mapping | tf.TensorSpec) for child in value.values()):
            specs[key] = convert_to_tensorspecstruct(value)
        else:
            specs[key] = _from_json(key, value)
    return specs
