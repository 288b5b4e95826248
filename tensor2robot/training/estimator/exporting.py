"""Serving receivers, and exports through `Estimator.export_saved_model`."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import gin
import tensorflow as tf

from tensor2robot._internal import compat, fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.checkpoints import find_checkpoint, restore_model
from tensor2robot.data import create_parse_tf_example_fn
from tensor2robot.errors import ExportError
from tensor2robot.export import signatures
from tensor2robot.export.assets import write_assets
from tensor2robot.export.exporting import check_weights
from tensor2robot.export.saved_model import check_portable, quiet
from tensor2robot.export.versions import write_version
from tensor2robot.models import AbstractT2RModel
from tensor2robot.specs import TensorSpecStruct, filter_required_flat_tensor_spec
from tensor2robot.specs.structure import flat_specs
from tensor2robot.training.estimator.graphs import GraphState, built_in_graph, create_scaffold
from tensor2robot.training.job import require_estimator

Tensors = dict[str, tf.Tensor]


def _placeholders(specs: Mapping[str, tf.TensorSpec]) -> Tensors:
    return {key: tf.compat.v1.placeholder(spec.dtype, spec.shape) for key, spec in specs.items()}


def _receiver(preprocessor: Any, features: Any, inputs: Tensors) -> Any:
    features, _ = preprocessor.preprocess(TensorSpecStruct(features), None, "infer")
    return tf.estimator.export.ServingInputReceiver(dict(features), inputs)


def create_serving_input_receiver_numpy_fn(t2r_model: AbstractT2RModel) -> Callable[[], Any]:
    """Returns a receiver of `t2r_model`'s features as arrays by path, which preprocesses them."""
    require_estimator()

    def receiver_fn() -> Any:
        inputs = _placeholders(signatures.serving_signature(t2r_model).inputs)
        return _receiver(t2r_model.serving_preprocessor, inputs, inputs)

    return receiver_fn


def create_serving_input_receiver_tf_example_fn(t2r_model: AbstractT2RModel) -> Callable[[], Any]:
    """Returns a receiver of records: `input_example_tensor`, or `input_example_<dataset_key>`."""
    require_estimator()
    if (signature := signatures.tf_example_signature(t2r_model)) is None:
        raise ExportError(
            f"No one record holds the features of {type(t2r_model).__name__}. Use "
            "create_serving_input_receiver_numpy_fn."
        )
    preprocessor = t2r_model.preprocessor
    specs = flat_specs(preprocessor.get_in_feature_specification("infer"))
    specs = filter_required_flat_tensor_spec(specs)
    datasets = list(dict.fromkeys(spec.dataset_key for spec in specs.values()))

    def receiver_fn() -> Any:
        inputs = _placeholders(signature.inputs)
        records = {key: inputs[f"input_example_{key or 'tensor'}"] for key in datasets}
        features = create_parse_tf_example_fn(specs)(records[""] if datasets == [""] else records)
        return _receiver(preprocessor, features, inputs)

    return receiver_fn


def _export_output(inputs: Tensors, outputs: Tensors) -> Any:
    class Output(tf.estimator.export.PredictOutput):
        def as_signature_def(self, receiver_tensors: Tensors) -> Any:
            return super().as_signature_def(inputs)  # Not those of the other signatures.

    return Output({key: tf.identity(value) for key, value in outputs.items()})


class _ServingGraph:
    """Every signature of a model in one graph, where an Estimator expects one set of inputs."""

    def __init__(self, model: AbstractT2RModel) -> None:
        self._model = model

    def receiver_fn(self) -> Any:
        inputs: Tensors = {}
        self._outputs = {}
        with built_in_graph(self._model):
            self._state = GraphState.of(self._model)
            found = signatures.model_signatures(self._model)
            check_portable({name: signature.concrete for name, signature in found.items()})
            for name, signature in found.items():
                own = _placeholders(signature.inputs)
                self._outputs[name] = _export_output(own, signature.concrete(*own.values()))
                inputs |= {f"{name}/{key}": tensor for key, tensor in own.items()}
        return tf.estimator.export.ServingInputReceiver(inputs, inputs)

    def model_fn(self, features: Any, mode: str, config: Any) -> Any:
        return tf.estimator.EstimatorSpec(
            mode,
            predictions=self._outputs[signatures.SERVING].outputs,
            export_outputs=self._outputs,
            scaffold=create_scaffold(self._model, self._state, config),
        )


@gin.configurable
def export_saved_model(
    t2r_model: AbstractT2RModel, model_dir: PathLike, export_dir: PathLike
) -> str:
    """Like `export_model`, but `Estimator.export_saved_model` writes it, as one TF1 graph.

    It has the same signatures and assets, so `load_predictor` takes it on either TensorFlow.
    Returns the new version's folder, in `export_dir`.
    """
    require_estimator()
    checkpoint, serving = find_checkpoint(model_dir), _ServingGraph(t2r_model)
    manifest = signatures.manifest_of(t2r_model, restore_model(t2r_model, checkpoint))
    check_weights(t2r_model)

    def write(folder: str) -> None:
        estimator = tf.estimator.Estimator(serving.model_fn, folder)
        made = estimator.export_saved_model(
            folder, serving.receiver_fn, checkpoint_path=checkpoint.path
        ).decode()
        for name in fs.list_dir(made):
            fs.rename(os.path.join(made, name), os.path.join(folder, name))
        fs.remove(made)
        write_assets(folder, manifest)

    try:
        with compat.silence_deprecations(), quiet():
            return write_version(export_dir, write)
    except tf.errors.OpError as error:
        raise ExportError(f"Cannot write an export in {export_dir}: {error.message}") from error
