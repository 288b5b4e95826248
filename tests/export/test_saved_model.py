import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.framework import tensor_pb2
from tensorflow.core.protobuf import saved_model_pb2

import tensor2robot as t2r
from tensor2robot.checkpoints import save_model
from tensor2robot.data import encode_example
from tensor2robot.errors import ConfigError, ExportError, NonFiniteError
from tensor2robot.export import assets
from tensor2robot.export.saved_model import read_saved_model
from tensor2robot.preprocessors import NormalizingPreprocessor
from tensor2robot.specs import protos
from tests.support.toys import Reach

Spec = t2r.ExtendedTensorSpec
RNG = np.random.default_rng(0)
FEATURES = {
    "arm/Joints": RNG.normal(50, 10, (4, 3)).astype(np.float32),
    "camera.rgb": RNG.integers(256, size=(4, 8, 8, 3), dtype=np.uint8),
}
LABELS = {"action": RNG.normal(100, 5, (4, 2)).astype(np.float32)}


def camera_model():
    return t2r.GeneralRegressionModel(
        {
            "arm/Joints": {"shape": [3], "name": "q"},
            "camera.rgb": {"shape": [8, 8, 3], "data_format": "png"},
        },
        {"action": {"shape": [2]}},
        hidden_sizes=[4],
        conv_filters=[2],
        preprocessor_cls=NormalizingPreprocessor,
    )


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A version's folder, and what the model that wrote its checkpoint predicts."""
    folder, model = tmp_path_factory.mktemp("camera"), camera_model()
    model.preprocessor.fit([(FEATURES, LABELS)])
    save_model(model, folder / "run", 7)
    features, _ = model.preprocessor.preprocess(FEATURES, None, "infer")
    expected = model.preprocessor.postprocess(model.predict_fn(features))["action"].numpy()
    path = t2r.export_model(
        camera_model(), folder / "run", folder / "out", warmup_batch_sizes=[1, 3]
    )
    return Path(path), expected


@pytest.mark.both_engines
def test_an_export_has_the_checkpoints_weights_step_and_normalisation(exported):
    path, expected = exported
    predictor = t2r.load_predictor(path.parent)
    assert (predictor.global_step, predictor.model_version) == (7, int(path.name))
    assert np.abs(expected - 100).max() < 50
    np.testing.assert_allclose(predictor.predict(FEATURES)["action"], expected, rtol=1e-5)
    assert predictor.get_feature_specification()["camera.rgb"].dtype == tf.uint8
    assert predictor.get_feature_specification().arm.Joints.name == "q"


@pytest.mark.both_engines
def test_signature_defs_name_inputs_by_their_paths(exported):
    proto = saved_model_pb2.SavedModel.FromString((exported[0] / "saved_model.pb").read_bytes())
    (graph,) = proto.meta_graphs
    assert list(graph.meta_info_def.tags) == ["serve"]
    assert set(graph.signature_def["serving_default"].inputs) == set(FEATURES)
    assert list(graph.signature_def["tf_example"].inputs) == ["input_example_tensor"]


def test_serialised_examples_give_what_arrays_do(exported):
    path, expected = exported
    specs = camera_model().get_feature_specification_for_packing("infer")
    rows = [{key: value[n] for key, value in FEATURES.items()} for n in range(4)]
    records = tf.constant([encode_example(specs, row).SerializeToString() for row in rows])
    loaded = tf.saved_model.load(str(path))
    outputs = loaded.signatures["tf_example"](input_example_tensor=records)
    np.testing.assert_allclose(outputs["action"], expected, rtol=1e-5)


def test_warm_up_requests_run(exported):
    signature = read_saved_model(str(exported[0]))[0]["serving_default"]
    sizes = []
    for record in tf.data.TFRecordDataset(exported[0] / "assets.extra" / assets.WARMUP_FILENAME):
        request = assets.PredictionLog.FromString(record.numpy()).predict_log.request
        inputs = {
            entry.key: tf.constant(
                tf.make_ndarray(tensor_pb2.TensorProto.FromString(entry.tensor_proto))
            )
            for entry in request.inputs
        }
        assert request.model_spec.signature_name == "serving_default"
        assert set(inputs) == set(signature.inputs)
        sizes.append(len(signature.function(inputs)["action"]))
    assert sizes == [1, 3]


def test_the_text_assets_have_only_the_fields_of_the_tf1_library(exported):
    text = (exported[0] / "assets.extra" / "t2r_assets.pbtxt").read_text()
    words = {line.split()[0].rstrip(":") for line in text.splitlines()} - {"#", "}"}
    assert words <= {
        *("feature_spec", "label_spec", "global_step", "key_value", "key", "value", "shape"),
        *("dtype", "name", "is_optional", "is_extracted", "data_format", "dataset_key"),
    }
    parsed = text_format.Parse(text, protos.T2RAssets())
    image = parsed.feature_spec.key_value["camera.rgb"]
    assert (list(image.shape), image.dtype, image.data_format) == ([8, 8, 3], 4, "png")
    assert parsed.global_step == 7


def test_a_newer_format_or_a_lost_manifest_is_refused(exported, tmp_path):
    path = Path(shutil.copytree(exported[0], tmp_path / "1"), "assets.extra", "t2r_export.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 99}))
    with pytest.raises(ExportError, match="version 3 or older, found 99"):
        t2r.load_predictor(tmp_path)
    path.unlink()
    with pytest.raises(ExportError, match=r"t2r_export\.json"):
        t2r.load_predictor(tmp_path)


class Words(Reach):
    """Has a vocabulary, a sequence and an optional input."""

    def get_feature_specification(self, mode):
        return t2r.TensorSpecStruct(
            word=Spec((), tf.string),
            path=Spec([2], tf.float32, is_sequence=True),
            debug=Spec([1], tf.float32, is_optional=True),
        )

    def create_network(self):
        return keras.layers.StringLookup(vocabulary=["lift", "push"])

    def inference_network_fn(self, features, labels, mode, config=None, params=None):
        mean = tf.reduce_sum(features.path, 1) / tf.cast(features.path_length, tf.float32)[:, None]
        return {"inference_output": mean, "index": self.network(features.word)}


def test_strings_tables_and_sequences_survive(tmp_path):
    predictor = t2r.load_predictor(t2r.export_model(Words(), None, tmp_path))
    features = {"word": "push", "path": [[1, 2], [3, 4], [2, 0]]}
    outputs = predictor.predict(features)
    assert (outputs["index"], outputs["inference_output"].tolist()) == (2, [2, 2])
    assert predictor.predict({**features, "path_length": 2})["inference_output"].tolist() == [3, 3]


def test_what_could_not_be_served_is_not_written(tmp_path):
    class CallsPython(Reach):
        def create_export_outputs_fn(self, features, inference_outputs, *args):
            return {"sine": tf.numpy_function(np.sin, [features.state], tf.float32)}

    with pytest.raises(ExportError, match=r"tf\.numpy_function"):
        t2r.export_model(CallsPython(), None, tmp_path)
    model = Reach()
    model.named_variables["dense_1/bias"].assign([0, np.nan])
    with pytest.raises(NonFiniteError, match="dense_1/bias"):
        t2r.export_model(model, None, tmp_path)
    with pytest.raises(ConfigError, match="Did you mean 'litert'"):
        t2r.export_model(Reach(), None, tmp_path, format="lite")
    assert list(tmp_path.iterdir()) == []


def test_a_tf1_library_export_loads_with_its_specs_and_step(samples, tmp_path):
    predictor = t2r.load_predictor(samples / "tf1_library" / "mock_exported_savedmodel")
    assert predictor.global_step == 1100
    assert predictor.get_feature_specification().x.name == "measured_position"
    assert predictor.get_label_specification().y.shape == [1]
    np.testing.assert_allclose(predictor.predict({"x": [[1, 1, 1]]})["logit"], [[2.2469516]], 1e-6)
    with pytest.raises(ExportError, match="reference variables"):
        predictor.save(tmp_path)


def test_litert_includes_image_scaling_and_normalisation(exported, tmp_path):
    path, expected = exported
    lite = t2r.load_predictor(t2r.load_predictor(path).save(tmp_path / "camera.tflite"))
    np.testing.assert_allclose(lite.predict(FEATURES)["action"], expected, rtol=0, atol=1e-4)
    assert lite.global_step == 7
