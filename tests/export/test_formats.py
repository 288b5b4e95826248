import os
import subprocess
import sys

import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot import testing
from tensor2robot.errors import ConfigError, ExportError
from tensor2robot.export import formats
from tensor2robot.export.formats import savedmodel
from tests.support.toys import Reach

CHECKED = {"savedmodel": None, "litert": None, "onnx": "tf2onnx"}
PLUGIN = """
import numpy as np
from tensor2robot.export import Bundle, Runtime

FILENAME, SUFFIX = "model.linear", ".linear"

def write(path, export):
    run = export.signatures["serving_default"].run
    outputs = run({"state": np.eye(4, 3, dtype="float32")})["inference_output"]
    Bundle(outputs.tobytes(), export.manifest).write(path)

def load(path):
    bundle = Bundle.read(path)
    *rows, bias = np.frombuffer(bundle.model, "float32").reshape(4, 2)

    class Linear(Runtime):
        def run(self, signature, inputs):
            return {"inference_output": inputs["state"] @ (rows - bias) + bias}

    return Linear(bundle.manifest)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKED)
def test_each_of_ours_conforms(name):
    if library := CHECKED[name]:
        pytest.importorskip(library)
    testing.check_export_format(name)


def test_none_of_ours_is_left_out():
    ours = {name for name, place in formats.available().items() if formats.__name__ in place}
    assert ours == CHECKED.keys()


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """A folder on the path, with a package that declares the format `linear`."""
    (tmp_path / "lab_linear.py").write_text(PLUGIN)
    (info := tmp_path / "lab-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: lab\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{formats.GROUP}]\nlinear = lab_linear\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(formats, "_asked_for", {})
    return tmp_path


def test_another_packages_format_is_written_by_name_and_found_by_a_command(plugin):
    import keras

    model = Reach(lambda: keras.Sequential([keras.layers.Dense(2)]))
    t2r.export_model(model, None, plugin / "out", "linear")
    state = {"state": np.float32([[1, 2, 3]])}
    found = t2r.load_predictor(plugin / "out").predict(state)["inference_output"]
    np.testing.assert_allclose(found, model.predict_fn(state)["inference_output"], atol=1e-5)
    command = [sys.executable, "-m", "tensor2robot.bin.t2r", "inspect", plugin / "out"]
    path = os.pathsep.join([str(plugin), *sys.path])
    assert b"linear" in subprocess.check_output(command, env={**os.environ, "PYTHONPATH": path})


def test_a_format_that_gives_other_answers_writes_nothing(plugin):
    with pytest.raises(ExportError, match="gives another 'inference_output' than TensorFlow"):
        t2r.export_model(Reach(), None, plugin / "tanh.linear", "linear")
    assert not (plugin / "tanh.linear").exists()


@pytest.mark.slow
def test_the_check_fails_a_format_that_loads_a_damaged_file(monkeypatch):
    class Unchecked:
        FILENAME = "model.unchecked"

        def write(path, export):
            savedmodel.write(f"{path}.d/saved_model.pb", export)
            with open(path, "wb") as file:
                file.write(b"weights")

        def load(path):
            return savedmodel.load(f"{path}.d/saved_model.pb")

    monkeypatch.setattr(formats, "_asked_for", {})
    with pytest.raises(AssertionError, match="cut short loads"):
        testing.check_export_format(Unchecked)


@pytest.mark.parametrize(
    ("name", "path", "message"),
    [
        ("onnx", "a.TFLITE", 'Ask for format="litert"'),
        ("os:path", "out", "lacks"),
        ("absent:Format", "out", "does not import"),
    ],
)
def test_a_wrong_format_is_explained(name, path, message):
    with pytest.raises(ConfigError, match=message):
        formats.choose(name, path)
