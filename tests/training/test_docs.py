import json
import shlex

import gin
import numpy as np
import pytest

from tensor2robot.bin import t2r
from tests.docs import code_blocks
from tests.training.jobs import assert_same_state, saved

pytestmark = pytest.mark.slow


def test_the_training_page_runs_and_its_gin_job_is_its_python_job(tmp_path, test_data, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "test_data").symlink_to(test_data)
    names = {}
    for block in code_blocks("training.md", "python"):
        exec(block, names)
    assert names["result"].metrics["eval"]["loss"] < 0.05
    assert names["predictor"].global_step == 300
    trained, tuned = saved("runs/reach").variables, saved("runs/tuned").variables
    np.testing.assert_equal(tuned["head/dense/kernel"], trained["head/dense/kernel"])
    assert (tuned["head/dense_1/kernel"] != trained["head/dense_1/kernel"]).all()

    (tmp_path / "reach.gin").write_text(code_blocks("training.md", "gin")[0])
    assert t2r.run(["train", "--gin_configs", "reach.gin", "--model_dir", "runs/gin"]) == 0
    assert_same_state("runs/gin", "runs/reach")


def test_the_pages_sweep_runs(tmp_path, test_data, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "test_data").symlink_to(test_data)
    (tmp_path / "reach.gin").write_text(code_blocks("training.md", "gin")[0])
    sweep, compare = code_blocks("training.md", "sh")[1].replace("\\\n", "").splitlines()
    assert t2r.run([*shlex.split(sweep)[1:], "--print"]) == 0
    for job in capsys.readouterr().out.splitlines():  # In this process, which has TensorFlow.
        gin.clear_config()
        assert t2r.run(shlex.split(job)[1:]) == 0
    assert t2r.run(shlex.split(compare)[1:]) == 0
    slow, fast = json.loads((tmp_path / "runs/rates/comparison.json").read_text())["rows"]
    assert slow["settings"] == {"learning_rate_fn": "0.001"}
    assert fast["difference"]["n"] == 2 and fast["difference"]["mean"] < 0
