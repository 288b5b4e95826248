"""A model's signatures: functions from named tensors to named tensors, preprocessing included.

They run inside a `tf.function` or on a TF1 graph's placeholders alike.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot.data import create_parse_tf_example_fn
from tensor2robot.errors import ExportError, T2RError
from tensor2robot.export.arrays import Arrays, JsonSpecs, graph_names
from tensor2robot.export.manifest import (
    ACT,
    ADAPT,
    FEATURES,
    LABELS,
    REPORT,
    SERVING,
    STATE,
    SYSTEM,
    TF_EXAMPLE,
    Manifest,
    add_prefix,
    under,
)
from tensor2robot.models.adaptive_model import thinned
from tensor2robot.specs import (
    TensorSpecStruct,
    filter_required_flat_tensor_spec,
    flatten_spec_structure,
    specs_to_json,
)
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.keys import NOISE, is_text
from tensor2robot.specs.structure import flat_specs

Tensors = dict[str, tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Signature:
    """One function of an export, preprocessing included.

    Args:
      inputs: The specs of its inputs, by key. Axis 0 is the batch, except in a task's state.
      function: Takes one dict, with a tensor for each of `inputs`, and returns a flat dict.
    """

    inputs: Mapping[str, tf.TensorSpec]
    function: Callable[[Tensors], Tensors]

    @functools.cached_property
    def concrete(self) -> Any:
        """The traced function. It takes the tensors by position, in the order of `inputs`."""
        names = graph_names(self.inputs)
        specs = [tf.TensorSpec.from_spec(spec, names[key]) for key, spec in self.inputs.items()]

        def signature(*tensors: tf.Tensor) -> Tensors:
            return self.function(dict(zip(self.inputs, tensors, strict=True)))

        return tf.function(signature, autograph=False).get_concrete_function(*specs)

    def run(self, inputs: Arrays) -> Arrays:
        """Returns the outputs as a robot's CPU computes them. A GPU may round to TensorFloat-32."""
        with tf.device("/CPU:0"):
            outputs = self.concrete(*(tf.constant(inputs[key]) for key in self.inputs))
        return {key: np.asarray(value.numpy()) for key, value in outputs.items()}


def manifest_of(model: Any, global_step: int) -> Manifest:
    """Describes an export of `model`."""
    whole = model.serving_preprocessor
    samples = model.sample_preprocessor if hasattr(model, "adapt_fn") else whole
    noise = flat_specs(samples.get_in_feature_specification("infer")).get(NOISE)
    manifest = Manifest(
        _given(model.get_feature_specification_for_packing("infer")),
        specs_to_json(model.get_label_specification_for_packing("infer")),
        int(global_step),
        type(model).__name__,
        model.episode_window,
        noise_shape=None if noise is None else noise.shape.as_list(),
        sentences=_sentences(whole) | _sentences(samples),
        description=samples.describe(model.description),
        binary_values=samples.binary_values,
    )
    for key, fields in manifest.feature_spec.items():
        if fields["shape"] is None:
            raise ExportError(f"Spec {key!r} has an unknown rank. Give it a shape to export it.")
    if not hasattr(model, "adapt_fn"):
        return manifest
    return dataclasses.replace(
        manifest,
        sample_feature_spec=_given(samples.get_in_feature_specification("infer")),
        sample_label_spec=specs_to_json(samples.get_in_label_specification("infer")),
        adapts_with_labels=model.adapts_with_labels,
        max_samples=getattr(model, "max_samples", None),
        max_doubt=getattr(model, "max_doubt", None),
    )


def _given(features: Any) -> JsonSpecs:
    """The features that callers give, which noise is not among."""
    specs = specs_to_json(features)
    return {key: fields for key, fields in specs.items() if key.rpartition("/")[2] != NOISE}


def _sentences(preprocessor: Any) -> dict[str, Any]:
    """The features that come as strings and reach the model as vectors."""
    given = flat_specs(preprocessor.get_in_feature_specification("infer"))
    return {
        key: {"data_format": spec.data_format, "size": spec.shape[-1]}
        for key, spec in flat_specs(preprocessor.get_out_feature_specification("infer")).items()
        if is_text(spec.data_format) and key in given and given[key].dtype == tf.string
    }


def model_signatures(model: Any) -> dict[str, Signature]:
    """Every signature that an export of `model` has, by name."""
    model.build()
    signatures = {SERVING: serving_signature(model)}
    if examples := tf_example_signature(model):
        signatures[TF_EXAMPLE] = examples
    if hasattr(model, "adapt_fn"):
        signatures[ADAPT] = adapt_signature(model)
        signatures[ACT] = act_signature(model, signatures[ADAPT].concrete.structured_outputs)
    return signatures


def serving_signature(model: Any) -> Signature:
    """Arrays, keyed by their specs' paths, to predictions."""
    inputs = tensor_specs(manifest_of(model, 0).graph_inputs(SERVING))
    return Signature(inputs, functools.partial(_predict, model, model.serving_preprocessor))


def tf_example_signature(model: Any) -> Signature | None:
    """Records, as training reads them, to predictions. None if no record holds the features."""
    if manifest_of(model, 0).sentences:
        return None
    specs = flat_specs(model.preprocessor.get_in_feature_specification("infer"))
    specs = filter_required_flat_tensor_spec(specs)
    if hasattr(model, "adapt_fn") and not all(s.shape.is_fully_defined() for s in specs.values()):
        return None
    names = {s.dataset_key: f"input_example_{s.dataset_key or 'tensor'}" for s in specs.values()}
    inputs = dict.fromkeys(names.values(), tf.TensorSpec([None], tf.string))

    def parse(records: Tensors) -> Tensors:
        by_dataset = {dataset: records[name] for dataset, name in names.items()}
        return dict(create_parse_tf_example_fn(specs)(by_dataset))

    try:
        _ = Signature(inputs, parse).concrete
    except T2RError:
        return None
    return Signature(inputs, lambda records: _predict(model, model.preprocessor, parse(records)))


def adapt_signature(model: Any) -> Signature:
    """One task's `features/...` and `labels/...` to `state/...`, `report/...` and `system/...`."""
    manifest = manifest_of(model, 0)

    def adapt(inputs: Tensors) -> Tensors:
        inputs = thinned(inputs, manifest.max_samples)  # While pictures are still bytes.
        labels = TensorSpecStruct(under(LABELS, inputs)) if model.adapts_with_labels else None
        features = TensorSpecStruct(under(FEATURES, inputs))
        state = model.adapt_fn(*model.sample_preprocessor.preprocess(features, labels, "infer"))
        named = servable(state).items()
        return {k if k.startswith((REPORT, SYSTEM)) else STATE + k: v for k, v in named}

    return Signature(tensor_specs(manifest.graph_inputs(ADAPT)), adapt)


def act_signature(model: Any, adapted: Mapping[str, Any]) -> Signature:
    """`features/...` and `state/...` to predictions. `adapted` is what `adapt` returns."""

    def act(inputs: Tensors) -> Tensors:
        preprocessor = model.sample_preprocessor
        features = TensorSpecStruct(under(FEATURES, inputs))
        features, _ = preprocessor.preprocess(features, None, "infer")
        return servable(preprocessor.postprocess(model.act_fn(under(STATE, inputs), features)))

    state = {k: tf.TensorSpec(v.shape, v.dtype) for k, v in adapted.items() if k.startswith(STATE)}
    return Signature(tensor_specs(manifest_of(model, 0).graph_inputs(ACT)) | state, act)


def frozen_signature(act: Signature, state: Mapping[str, Any]) -> Signature:
    """`act` with one task's state built in: a `serving_default` for plain samples."""

    def predict(inputs: Tensors) -> Tensors:
        constants = {key: tf.constant(value) for key, value in state.items()}
        return act.function(add_prefix(FEATURES, inputs) | constants)

    return Signature(under(FEATURES, act.inputs), predict)


def tensor_specs(specs: Mapping[str, ArraySpec]) -> dict[str, tf.TensorSpec]:
    """The specs of a batch of any size."""
    return {
        key: tf.TensorSpec((None, *spec.sample_shape), tf.as_dtype(spec.dtype))
        for key, spec in specs.items()
    }


def _predict(model: Any, preprocessor: Any, inputs: Tensors) -> Tensors:
    features, _ = preprocessor.preprocess(TensorSpecStruct(inputs), None, "infer")
    return servable(preprocessor.postprocess(model.predict_fn(features)))


def servable(outputs: Any) -> Tensors:
    """A flat dict of tensors, in dtypes that NumPy has."""

    def widened(value: Any) -> tf.Tensor:
        tensor = tf.convert_to_tensor(value)
        return tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor

    return {key: widened(value) for key, value in flatten_spec_structure(outputs).items()}
