import zipfile

import numpy as np
import pytest

import tensor2robot as t2r
from tests.support.kernel_toy import LIMIT

pytestmark = pytest.mark.both_engines

STATES, QUERIES = np.random.default_rng(0).normal(size=(2, 20, 3)).astype(np.float32)
ACTIONS = np.sin(STATES[:, :2])


def adapted(path, count):
    return t2r.load_predictor(path).adapt({"state": STATES[:count]}, {"action": ACTIONS[:count]})


@pytest.mark.parametrize("kind", ["savedmodel", "converted", "litert"])
def test_a_state_of_any_size_is_solved_for_and_thinning_is_announced(kernel, kind, caplog):
    predictor = t2r.load_predictor(getattr(kernel, kind))
    assert not predictor.adapt().predict({"state": QUERIES})["action"].any()
    counts = (1, 9, 2, LIMIT, 20)
    tasks = [predictor.adapt({"state": STATES[:n]}, {"action": ACTIONS[:n]}) for n in counts]
    for count, task in zip(counts, tasks, strict=True):
        outputs = task.predict({"state": QUERIES})
        expected = kernel.model.expected(STATES[:count], ACTIONS[:count], QUERIES)
        np.testing.assert_allclose(outputs["action"], expected, atol=1e-4)
        assert outputs["novelty"].shape == (20,)
    assert caplog.text.count("thinned") == 1
    assert f"from 20 samples to {LIMIT}" in caplog.text


@pytest.mark.parametrize(
    ("kind", "name"), [("savedmodel", "tf"), ("savedmodel", "a.tflite"), ("litert", "a.tflite")]
)
def test_a_saved_task_keeps_the_solution_and_not_the_system(kernel, kind, name, tmp_path):
    path = adapted(getattr(kernel, kind), 9).save(tmp_path / name)
    found = t2r.load_predictor(path).predict({"state": QUERIES})["action"]
    expected = kernel.model.expected(STATES[:9], ACTIONS[:9], QUERIES)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    if zipfile.is_zipfile(path):
        assert not [entry for entry in zipfile.ZipFile(path).namelist() if "system/" in entry]
