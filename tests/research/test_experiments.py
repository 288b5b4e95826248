"""Every experiment, from data to report, at a tiny size."""

import json
import shutil
import string
from pathlib import Path

import gin
import numpy as np
import pytest
from PIL import Image

from tensor2robot.bin.t2r import run
from tensor2robot.research import EXPERIMENTS
from tensor2robot.research.omniglot.experiment import split_characters

ONE_SHOT = ["success", "success_wrong_demo", "success_replay", "success_expert"]
PUSHING = (
    [
        "STEPS = 2",
        "collect_tasks.num_tasks = 16",
        "collect_pairs.num_tasks = 4",
        "run_imitation.num_trials = 3",
    ],
    [*ONE_SHOT, "success_color_rule", "success_same_color", "success_dim_light"],
)
TESTED_ELSEWHERE = [
    "franka",
    "franka_teach",
    "metaworld_corrections",
    "metaworld_few_shot",
    "metaworld_teach",
    "ogbench_teach",
    "pusht",
    "pusht_image",
]
TINY = {
    "pick_place": (
        [
            "STEPS = 2",
            "CLONING_STEPS = 2",
            "run_pick_place.num_demos = 2",
            "run_pick_place.num_trials = 3",
            "run_pick_place.num_corpus_tasks = 2",
        ],
        ["success", "success_blind", "success_cloned", "success_maml"],
    ),
    "mil": PUSHING,
    "daml": PUSHING,
    "tec": PUSHING,
    "wtl": (
        ["STEPS = 2", "run_wtl.num_train_tasks = 8", "run_wtl.num_trials = 3"],
        ["success_trial", "success_retrial", "success_second_attempt", "success_rule"],
    ),
    "metaworld_ml1": (
        [
            "STEPS = 2",
            "collect_tasks.num_tasks = 3",
            "run_metaworld_ml1.task_types = ['reach-v3']",
            "run_metaworld_ml1.num_trials = 3",
            "run_metaworld_ml1.num_validation_trials = 2",
        ],
        [
            *ONE_SHOT,
            "success_goal_rule",
            "success_late",
            *(f"{metric}_{name}" for metric in ONE_SHOT for name in ("maml", "tec")),
        ],
    ),
    "metaworld_ml10": (
        [
            "STEPS = 2",
            "run_metaworld_ml10.episodes_per_type = 3",
            "run_metaworld_ml10.num_demos = 1",
            "run_metaworld_ml10.learners = {'maml': [2], 'ridge': [1]}",
            "run_metaworld_ml10.learning_rates = [1e-3]",
            "run_metaworld_ml10.fine_tuning_steps = [2]",
            "run_metaworld_ml10.num_trials = 1",
            "run_metaworld_ml10.num_validation_trials = 1",
        ],
        ["success", "success_finetuned", "success_scratch", "success_rule", "success_late"],
    ),
    "qtopt": (
        [
            "STEPS = 2",
            "WARM_UP = 1",
            "run_qtopt.episodes_per_round = [30, 3]",
            "run_qtopt.num_trials = 3",
        ],
        [
            "success",
            "success_random",
            "success_nearest_blob",
            "success_clearance_rule",
            "success_dim_light",
        ],
    ),
    "grasp2vec": (
        [
            "STEPS = 2",
            "run_grasp2vec.num_train_scenes = 12",
            "run_grasp2vec.num_trials = 4",
            "run_grasp2vec.num_candidates = 2",
        ],
        [
            "retrieval",
            "localization",
            "success",
            "retrieval_untrained",
            "localization_color_histogram",
            "success_outline_rule",
            "retrieval_dim_light",
        ],
    ),
    "bcz": (
        [
            "STEPS = 2",
            "run_bcz.num_episodes = 6",
            "run_bcz.num_trials = 3",
            "run_bcz.encoder_cls = @letter_counter",
        ],
        ["success", "success_wrong_instruction", "success_seen", "success_bag_of_words"],
    ),
    "pose_env": (
        ["STEPS = 2", "run_pose_env.num_train_tasks = 4", "run_pose_env.num_test_tasks = 3"],
        [
            "error_no_demos",
            "error_adapted",
            "error_wrong_demos",
            "error_mean_residual",
            "error_calibration_rule",
            "error_dim_light",
        ],
    ),
    "sinusoid": (
        ["STEPS = 2", "run_sinusoid.num_test_tasks = 3"],
        ["mse_maml", "mse_no_demos", "mse_maml_10_steps", "mse_meta_sgd", "mse_ridge"],
    ),
    "omniglot": (
        [
            "MAML_STEPS = 2",
            "PAPER_STEPS = 2",
            "RIDGE_STEPS = 2",
            "run_omniglot.num_test_tasks = 3",
            "run_omniglot.source = 'drawings'",
        ],
        [
            "accuracy_maml",
            "accuracy_paper",
            "accuracy_pixel_rule",
            "accuracy_ridge",
            "accuracy_ridge_frozen",
            "accuracy_best",
            "accuracy_no_demos",
        ],
    ),
}


@gin.configurable
def letter_counter():
    """Stands in for the sentence encoder, which has its own test, so that this needs no network."""
    return lambda sentence: np.float32([sentence.count(c) for c in string.ascii_lowercase])


def marks(name):
    if name.startswith("metaworld"):
        return pytest.mark.metaworld
    return [] if name == "pose_env" else pytest.mark.slow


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
    for metric in (report["metrics"][key] for key in metrics):
        assert metric["n"] >= 3 and metric["mean"] >= 0 and metric["ci95"] >= 0
    [picture] = Path("out").glob(f"{name}.*")
    assert np.asarray(Image.open(picture).convert("RGB")).std() > 0
    return report["metrics"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=marks(n)) for n in EXPERIMENTS if n not in TESTED_ELSEWHERE],
)
def test_an_experiment_leaves_a_report_and_a_picture(name, tmp_path, capsys):
    scribble(tmp_path / "drawings")
    check_report(name)
    assert run(["run", name, "--out", "out"]) == 1
    assert "holds a run with other settings" in capsys.readouterr().err


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_result():
    first = check_report("qtopt")
    kept = {path: path.stat().st_mtime_ns for path in Path("out/replay").glob("round0*")}
    [lost] = Path("out/replay").glob("round1*")
    contents = lost.read_bytes()
    lost.unlink()
    shutil.rmtree("out/round1")
    gin.clear_config()
    assert check_report("qtopt") == first and lost.read_bytes() == contents
    assert kept and kept == {path: path.stat().st_mtime_ns for path in kept}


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
