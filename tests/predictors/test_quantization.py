import keras
import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.bin.t2r import run
from tensor2robot.errors import ExportError
from tensor2robot.predictors import quantize
from tensor2robot.predictors.quantization import _ranges
from tests.predictors.test_demonstrations import record
from tests.predictors.test_teaching import ASKED, LONG, A, B
from tests.support.toys import Reach

OUT = "inference_output"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    def network():
        return keras.Sequential([keras.layers.Dense(n, "relu" if n > 2 else None) for n in sizes])

    sizes = (128, 128, 2)
    keras.utils.set_random_seed(0)
    return t2r.load_predictor(t2r.export_model(Reach(network), None, tmp_path_factory.mktemp("w")))


@pytest.mark.parametrize(("precision", "share"), [("float16", 0.6), ("int8", 0.5)])
def test_the_report_is_true_of_the_file(wide, precision, share, tmp_path):
    path, states = tmp_path / "small.tflite", {"state": LONG["joints"]}
    report = quantize(wide, path, [{"joints": LONG["joints"]}], precision, tolerance=0.1)
    assert path.stat().st_size == report.size_bytes[1] < share * report.size_bytes[0]
    assert (report.num_samples, report.activations) == (60, precision == "int8")
    change = np.abs(t2r.load_predictor(path).predict(states)[OUT] - wide.predict(states)[OUT]).max()
    assert 0 < change == pytest.approx(report.largest_change[OUT], abs=1e-5)


def test_the_command_refuses_a_change_past_the_tolerance(wide, tmp_path, capsys):
    record(tmp_path / "demos", {"lift": [LONG]})
    out = tmp_path / "small.tflite"
    command = ["export", "--from_export", wide.model_path, "--out", str(out), "--quantize", "int8"]
    assert run(command) == 1
    assert "--calibration" in capsys.readouterr().err
    assert run([*command, "--calibration", str(tmp_path / "demos"), "--tolerance", "1e-6"]) == 1
    assert "inference_output: changes by up to" in capsys.readouterr().err
    assert not out.exists()


def test_a_task_is_quantised_on_its_demonstrations_and_keeps_novelty(teachable, tmp_path, capsys):
    record(tmp_path / "demos", {"lift": [A, B]})
    export, out = teachable.savedmodel, str(tmp_path / "task.tflite")
    with pytest.raises(ExportError, match="Adapt it first"):
        quantize(export, out, tmp_path / "demos")
    demos = str(tmp_path / "demos")
    assert run(["adapt", export.model_path, demos, "--out", out, "--quantize", "int8"]) == 0
    assert "Quantised weights to int8" in capsys.readouterr().err
    far = {"state": ASKED["state"] * 20}
    expected, found = (
        p.predict(far) for p in (export.add_episodes(demos), t2r.load_predictor(out))
    )
    assert expected["novelty"].min() > 2
    np.testing.assert_allclose(found["novelty"], expected["novelty"], rtol=0.05)


def test_each_column_is_judged_by_its_own_range():
    values = np.array([[0, 0, 1.5], [512, 0.5, 1.5]])
    assert _ranges("action", values).tolist() == [512, 0.5, 0.015]
