import keras
import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot.errors import ExportError
from tensor2robot.meta_learning import MAMLModel
from tests.support.toys import Reach, normalized_mlp

STATES = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


class Returns(Reach):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def create_export_outputs_fn(self, features, inference_outputs, *args):
        return {"y": self.function(features.state)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model = Reach(normalized_mlp)
    path = tmp_path_factory.mktemp("lite") / "reach.tflite"
    t2r.export_model(model, None, path)
    return model, path


@pytest.mark.both_engines
@pytest.mark.parametrize("size", [0, 1, 5])
def test_any_batch_size_matches_tensorflow(exported, size):
    model, path = exported
    found = t2r.load_predictor(path).predict({"state": STATES[:size]})["inference_output"]
    expected = model.predict_fn({"state": STATES})["inference_output"][:size]
    assert found.shape == (size, 2)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_plain_interpreter_reads_the_file_and_finds_only_built_in_ops(exported):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(str(exported[1]))
    assert not [op for op in interpreter._get_ops_details() if op["op_name"].startswith("Flex")]
    outputs = interpreter.get_signature_runner("serving_default")(state=STATES[:1])
    assert outputs["inference_output"].shape == (1, 2)


def test_a_damaged_file_is_refused(exported, tmp_path):
    data, path = bytearray(exported[1].read_bytes()), tmp_path / "damaged.tflite"
    path.write_bytes(data[: len(data) // 2])
    with pytest.raises(ExportError, match="cut short"):
        t2r.load_predictor(path)
    data[400] ^= 1
    path.write_bytes(data)
    with pytest.raises(ExportError, match="checksum"):
        t2r.load_predictor(path)


def test_a_recurrent_model_converts_from_its_saved_model_with_its_window(tmp_path):
    def lstm():
        return keras.Sequential([keras.layers.LSTM(4), keras.layers.Dense(2)])

    window, history = t2r.EpisodeWindow(history=5), {"state": STATES}
    model = Reach(lstm, (5, 3), episode_window=window)
    predictor = t2r.load_predictor(t2r.export_model(model, None, tmp_path / "tf"))
    predictor.save(tmp_path / "lite", "litert")
    lite = t2r.load_predictor(tmp_path / "lite")
    assert lite.episode_window == window
    found, expected = (p.predict(history)["inference_output"] for p in (lite, predictor))
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_an_op_that_is_not_built_in_is_named(tmp_path):
    with pytest.raises(ExportError, match=r'uses BesselI0e, .* format="savedmodel"'):
        t2r.export_model(Returns(tf.math.bessel_i0e), None, tmp_path, "litert")
    assert list(tmp_path.iterdir()) == []


def test_a_model_whose_samples_depend_on_each_other_is_refused(tmp_path):
    with pytest.raises(ExportError, match="gives another 'y' than TensorFlow"):
        t2r.export_model(Returns(lambda x: x - tf.reduce_mean(x, 0)), None, tmp_path, "litert")


def test_adapting_through_relu_is_refused_with_the_way_round(tmp_path):
    def relu():
        return keras.Sequential([keras.layers.Dense(4, "relu"), keras.layers.Dense(2)])

    with pytest.raises(ExportError, match=r"adapt uses .*ReluGrad.* `t2r adapt"):
        t2r.export_model(MAMLModel(Reach(relu)), None, tmp_path, "litert")
