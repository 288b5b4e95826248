"""An export is sound wherever it was made, and wherever it lies."""

import contextlib
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import tensor2robot as t2r
from tensor2robot._internal import fs
from tensor2robot.errors import ExportError
from tensor2robot.export import Export, Manifest, Runtime, Signature, list_versions
from tensor2robot.export.arrays import graph_names, key_of, made_up_batch
from tensor2robot.export.saved_model import check_portable
from tensor2robot.export.writing import TOLERANCE, verify
from tests.support.toys import Reach

STATE = {"state": np.float32([1, 2, 3])}


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound") / "lr[0.1]"
    return [t2r.export_model(Reach(), None, folder, global_step=step) for step in (1, 2)]


def test_every_file_of_the_model_has_a_checksum(versions, tmp_path):
    names = [name for name in fs.list_files(versions[0]) if "assets.extra" not in name]
    assert "saved_model.pb" in names
    for number, name in enumerate(names):
        file = Path(shutil.copytree(versions[0], tmp_path / str(number)), name)
        file.write_bytes(file.read_bytes()[:-1] + bytes([file.read_bytes()[-1] ^ 1]))
        with pytest.raises(ExportError, match=f"{name} does not match its checksum"):
            t2r.load_predictor(tmp_path / str(number))


@pytest.mark.parametrize("scheme", ["file", "memory", "ram"])
def test_a_version_that_was_first_seen_half_copied_is_served_once_whole(scheme, versions, tmp_path):
    store = f"{scheme}://{tmp_path}/store"
    t2r.load_predictor(versions[0]).save(store)
    predictor, new = t2r.load_predictor(store), f"{store}/9999999999"
    for name in fs.list_files(versions[1]):
        fs.make_dirs(os.path.dirname(f"{new}/{name}"))
        data = Path(versions[1], name).read_bytes()
        # Some tools make a file at its full size first. Only its time tells, and ram:// has none.
        for content in (data[:1] if scheme == "ram" else bytes(len(data)), data):
            assert predictor.global_step == 1
            with fs.open_file(f"{new}/{name}", "wb") as file:
                file.write(content)
            predictor.restore()
    assert (predictor.global_step, len(list_versions(store))) == (2, 2)
    expected = t2r.load_predictor(versions[1]).predict(STATE)["inference_output"]
    np.testing.assert_array_equal(predictor.predict(STATE)["inference_output"], expected)


def test_conversions_are_compared_with_the_cpu_where_there_is_no_tensorfloat_32():
    devices = []

    def concrete(x):
        devices.append(tf.DeviceSpec.from_string(context.context().device_name).device_type)
        return {"y": x}

    signature = Signature({"x": tf.TensorSpec([None])}, dict)
    vars(signature)["concrete"] = concrete
    signature.run({"x": np.float32([1])})
    assert devices == ["CPU"]


@pytest.mark.parametrize(("slip", "passes"), [(0, True), (0.05, False)])
def test_a_models_own_rounding_is_not_taken_for_a_faulty_conversion(slip, passes):
    def cancelling(x):
        return (x * 3000 + 1) - x * 2999.5 - 1

    class Exact(Runtime):
        def run(self, signature, inputs):
            return {"y": inputs["x"] / 2 + slip}

    manifest = Manifest({"x": {"shape": [50], "dtype": "float32"}}, {})
    signature = Signature({"x": tf.TensorSpec([None, 50])}, lambda t: {"y": cancelling(t["x"])})
    batch = made_up_batch(manifest.inputs("serving_default"), 1, seed=1)
    assert np.abs(signature.run(batch)["y"] - batch["x"] / 2).max() > TOLERANCE
    with contextlib.nullcontext() if passes else pytest.raises(ExportError, match="another 'y'"):
        verify(Exact(manifest), Export({"serving_default": signature}, manifest))


def test_cudnns_ops_are_refused():
    @tf.function
    def recur(x):
        return tf.raw_ops.CudnnRNN(input=x, input_h=x, input_c=x, params=tf.reshape(x, [-1]))

    with pytest.raises(ExportError, match="use_cudnn=False"):
        check_portable({"act": recur.get_concrete_function(tf.TensorSpec([1, 1, 1]))})


@pytest.mark.parametrize("format", ["savedmodel", "litert"])
def test_keys_are_served_as_people_type_them(format, tmp_path):
    keys = ["joint:0", "self", "Winkel ä", "a.b", "a/b", "A_b", "lambda", "state/x"]
    model = t2r.GeneralRegressionModel({k: {"shape": [1]} for k in keys}, {"y:0": {"shape": [1]}})
    batch = {key: np.float32([[number]]) for number, key in enumerate(keys)}
    found = t2r.load_predictor(t2r.export_model(model, None, tmp_path, format)).predict(batch)
    np.testing.assert_allclose(found["y:0"], model.predict_fn(batch)["y:0"], atol=1e-4)


def test_every_key_has_a_graph_name_of_its_own():
    parts = ["", "a", "A", "_3a", ":", "/", ".", "%41", "ä", "escaped."]
    keys = {"".join(three) for three in itertools.product(parts, repeat=3)} - {""}
    names = graph_names(keys)
    assert {key_of(name): name for name in names.values()} == names
