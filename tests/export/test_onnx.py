import keras
import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot.errors import ExportError
from tensor2robot.meta_learning import MAMLModel
from tests.export.test_litert import STATES, Returns
from tests.support.toys import Reach

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("tf2onnx")


def test_plain_onnx_runtime_reads_the_file_by_the_specs_names(tmp_path):
    def network():
        layers = keras.layers
        return keras.Sequential(
            [layers.Dense(4, "gelu"), layers.LayerNormalization(), layers.Dense(2)]
        )

    model = Reach(network)
    path = t2r.export_model(model, None, tmp_path / "reach.ONNX")
    (found,) = onnxruntime.InferenceSession(path).run(["inference_output"], {"state": STATES})
    expected = model.predict_fn({"state": STATES})["inference_output"]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_what_onnx_cannot_hold_is_refused_with_the_way_round(tmp_path):
    with pytest.raises(ExportError, match="uses BesselI0e, which ONNX does not have"):
        t2r.export_model(Returns(tf.math.bessel_i0e), None, tmp_path, "onnx")
    with pytest.raises(ExportError, match=r"does not hold a model that adapts.* `t2r adapt"):
        t2r.export_model(MAMLModel(Reach()), None, tmp_path, "onnx")
    assert list(tmp_path.iterdir()) == []
