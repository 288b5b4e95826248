"""Every example in the manual runs, and leaves what its page says."""

import json
from pathlib import Path

import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.checkpoints import latest_checkpoint
from tests.support.docs import ROOT, code_blocks, run_command, run_page
from tests.support.jobs import assert_same_state, saved

OTHER_TESTS = ("estimator.md", "robot.md")  # They run in environments of their own too.
PAGES = ["../README.md", "../meta_learning/experiments/README.md"]
PAGES += sorted(path.name for path in ROOT.glob("docs/*.md") if path.name not in OTHER_TESTS)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check_readme(names, printed):
    assert len(printed.splitlines()[-1].strip("[] ").split()) == 2


def check_experiments(names, printed):
    metrics = json.loads(Path("runs/reach/report.json").read_text())["metrics"]
    rates = {name: metric["mean"] for name, metric in metrics.items()}
    assert rates["success_expert"] == 1 and rates["success"] > 0.7
    assert max(rates["success_wrong_demo"], rates["success_replay"]) < 0.3


def check_data(names, printed):
    assert names["batch"].image.shape == (2, 48, 64, 3)
    assert names["steps"]["camera"].shape == (30, 480, 640, 3)


def check_exports(names, printed):
    task = t2r.load_predictor("reach.tflite")
    found = task.predict({"state": [0.1, 0.2, 0.3]})["action"]
    np.testing.assert_allclose(found, names["action"], atol=1e-4)
    assert [shown.num_steps for shown in task.drop(0).demonstrations] == [4]


def check_extending(names, printed):
    for example in code_blocks("extending.md", "python"):
        assert "check_" in example and example.count("\n") < 60


def check_serving(names, printed):
    np.testing.assert_allclose(names["actions"], [names["action"]], atol=1e-5)
    assert names["action"][0] > 0.5 > names["action"][1]


def check_training(names, printed):
    assert names["result"].metrics["eval"]["loss"] < 0.05
    assert names["predictor"].global_step == 300
    trained, tuned = saved("runs/reach").variables, saved("runs/tuned").variables
    np.testing.assert_equal(tuned["head/dense/kernel"], trained["head/dense/kernel"])
    assert (tuned["head/dense_1/kernel"] != trained["head/dense_1/kernel"]).all()
    assert_same_state("runs/gin", "runs/reach")
    slow, fast = json.loads(Path("runs/rates/comparison.json").read_text())["rows"]
    assert slow["settings"] == {"learning_rate_fn": "0.001"}
    assert fast["difference"]["n"] == 2 and fast["difference"]["mean"] < 0


CHECKS = {
    PAGES[0]: check_readme,
    PAGES[1]: check_experiments,
    "data.md": check_data,
    "exports.md": check_exports,
    "extending.md": check_extending,
    "serving.md": check_serving,
    "training.md": check_training,
}


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs(page, capsys):
    names = run_page(page)
    if page in CHECKS:
        CHECKS[page](names, capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.estimator
def test_the_estimator_page_runs():
    from tests.training.estimator.helpers import summaries

    assert run_page("estimator.md")["result"].step == 100
    run_command(["t2r", "train", "--gin_configs", "tpu.gin", "--model_dir", "runs/tpu"])
    assert latest_checkpoint("runs/tpu").step == 100
    assert set(summaries("runs/tpu")["learning_rate"]) == {50, 100}
