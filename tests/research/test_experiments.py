"""Every experiment, from data to report, at a tiny size."""

import json

import numpy as np
import pytest
from PIL import Image

from tensor2robot.bin.t2r import run
from tensor2robot.research import EXPERIMENTS
from tensor2robot.research.omniglot.split import split_characters

TINY = {
    "pose_env": (
        ["STEPS = 2", "run_pose_env.num_train_tasks = 4", "run_pose_env.num_test_tasks = 3"],
        ["error_no_demos", "error_adapted", "error_wrong_demos"],
    ),
    "sinusoid": (
        ["STEPS = 2", "run_sinusoid.num_test_tasks = 3"],
        ["mse_maml", "mse_no_demos", "mse_maml_10_steps", "mse_meta_sgd", "mse_ridge"],
    ),
    "omniglot": (
        [
            "MAML_STEPS = 2",
            "RIDGE_STEPS = 2",
            "run_omniglot.num_test_tasks = 3",
            "run_omniglot.source = 'drawings'",
        ],
        [
            "accuracy_maml",
            "accuracy_ridge",
            "accuracy_ridge_frozen",
            "accuracy_best",
            "accuracy_no_demos",
        ],
    ),
}


def scribble(folder):
    random = np.random.default_rng(0)
    for alphabet, characters in {"Greek": 16, "Hebrew": 2, "Tibetan": 2}.items():
        for character in range(characters):
            (path := folder / alphabet / f"character{character:02}").mkdir(parents=True)
            for drawing in range(6):
                Image.fromarray(random.random((35, 35)) > 0.2).save(path / f"{drawing}.png")


def check_report(name, *more_bindings):
    bindings, metrics = TINY[name]
    quiet = "train_eval_model.model_summaries = False"
    arguments = ["--seed", "3", "--out", "out", "--gin_bindings", *bindings, quiet, *more_bindings]
    assert run(["run", name, *arguments]) == 0
    with open("out/report.json") as file:
        report = json.load(file)
    assert report["seed"] == 3 and report["seconds"] > 0 and "tensorflow" in report["versions"]
    assert list(report["metrics"]) == metrics
    assert all(
        m["n"] == 3 and m["mean"] >= 0 and m["ci95"] >= 0 for m in report["metrics"].values()
    )
    assert np.asarray(Image.open(f"out/{name}.png")).std() > 0


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n == "pose_env" else pytest.mark.slow) for n in EXPERIMENTS],
)
def test_an_experiment_leaves_a_report_and_a_picture(name, tmp_path, capsys):
    scribble(tmp_path / "drawings")
    check_report(name)
    assert run(["run", name, "--out", "out"]) == 1
    assert "holds a run with other settings" in capsys.readouterr().err


@pytest.mark.estimator
def test_the_demo_runs_on_the_estimator_engine():
    check_report("pose_env", "train_eval_model.engine = 'estimator'")


@pytest.mark.parametrize(
    ("name", "message"),
    [("pose", "Did you mean 'pose_env'"), ("omniglot", "images_background.zip")],
)
def test_what_cannot_start_says_why(name, message, capsys):
    assert run(["run", name]) == 1
    assert message in capsys.readouterr().err


def test_the_omniglot_split_is_the_published_one(samples):
    published = {
        subset: sorted(
            {line.rsplit("/", 1)[0] for line in (samples / "omniglot" / f).read_text().split()}
        )
        for subset, f in {"train": "train.txt", "validation": "val.txt", "test": "test.txt"}.items()
    }
    assert split_characters(sorted(c for names in published.values() for c in names)) == published
