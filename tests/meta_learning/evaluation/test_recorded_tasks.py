import copy
import json
import shutil
import types

import keras
import numpy as np
import pytest
from PIL import Image

import tensor2robot as t2r
from tensor2robot._internal import run_folder
from tensor2robot.bin import t2r as command
from tensor2robot.checkpoints import save_model
from tensor2robot.errors import ConfigError, DataError, SpecError
from tensor2robot.meta_learning import (
    FineTuningControl,
    KernelLearner,
    NearestNeighborLearner,
    TaskModel,
    load_task_split,
)
from tensor2robot.meta_learning.evaluation import evaluate_recorded_tasks
from tensor2robot.meta_learning.evaluation.report import describe_report
from tensor2robot.meta_learning.evaluation.scoring import SquaredError, join_records
from tensor2robot.meta_learning.tasks import TaskDataset, TaskInputGenerator, TaskSplit
from tensor2robot.specs.description import Description
from tensor2robot.training import BestExporter
from tests.support.worlds import exported, linear_model, offset_learner

OFFSETS = {"a": 1.0, "b": -2.0, "c": 0.5, "d": -0.5, "e": 1.5, "f": 0.0}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Three episodes of unequal lengths for each task."""
    folder, random = tmp_path_factory.mktemp("tasks"), np.random.default_rng(0)
    with t2r.EpisodeWriter(folder) as writer:
        for name, offset in OFFSETS.items():
            for length in (2, 3, 4):
                writer.start_episode(name)
                for state in random.uniform(-1, 1, (length, 2)):
                    writer.add_step({"joints": state, "action": state + offset})
                writer.end_episode()
    return str(folder)


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return exported(tmp_path_factory, offset_learner)


@pytest.fixture(scope="module")
def predictor(export):
    return t2r.load_predictor(export)


def means(summaries):
    return {key: round(summary["mean"], 4) for key, summary in summaries.items()}


def test_each_condition_has_the_error_that_it_should(predictor, data):
    report = evaluate_recorded_tasks(predictor, TaskDataset(data), ["a", "b"], num_draws=2)
    adapted = {"adapted/1": 0, "adapted/2": 0, "wrong_demos/1": 9, "wrong_demos/2": 9}
    assert means(report["tasks"]["a"]) == {"no_demos/0": 1, **adapted}
    assert means(report["metrics"]) == {"no_demos/0": 2.5, **adapted}
    assert report["gains"]["no_demos/1"] == pytest.approx(
        {"mean": 2.5, "ci95": 19.06, "n": 2}, 1e-3
    )


def test_no_record_is_both_shown_and_scored(predictor, tmp_path):
    model = offset_learner().base_model
    specs = model.get_feature_specification("train"), model.get_label_specification("train")
    with t2r.RecordWriter(tmp_path / "only.tfrecord", *specs) as writer:
        for action in (0, 2):
            writer.write({"state": [0, 0]}, {"action": [action, action]})
    report = evaluate_recorded_tasks(predictor, TaskDataset(str(tmp_path), None), num_draws=8)
    assert report["tasks"]["only"]["adapted/1"] == pytest.approx({"mean": 4, "ci95": 0, "n": 2})
    assert "wrong_demos/1" not in report["metrics"]


def test_a_model_that_does_not_adapt_is_scored_on_the_label_that_is_the_action(data):
    pair = t2r.ExtendedTensorSpec((2,), "float32")
    labels = {"target": pair.replace(name="action"), "other": pair.replace(name="joints")}
    frozen = types.SimpleNamespace(
        predict=lambda features: {"inference_output": features["joints"]},
        get_feature_specification=lambda: {"joints": pair},
        get_label_specification=lambda: labels,
        **dict.fromkeys(["can_adapt", "episode_window", "model_path", "global_step"]),
    )
    report = evaluate_recorded_tasks(frozen, TaskDataset(data), ["b"])
    assert report["metrics"] == {"no_demos/0": {"mean": pytest.approx(4), "ci95": None, "n": 1}}
    assert describe_report(report).startswith("Mean squared error on 1 task,")


def test_columns_are_read_in_the_models_order_and_another_rate_is_refused(tmp_path):
    model = offset_learner()
    model.description = Description(10, {"joints": ["x", "y"], "action": ["x", "y"]})
    predictor = t2r.load_predictor(t2r.export_model(model, None, tmp_path / "export"))
    for fps in 10, 30:
        swapped = Description(fps, {"joints": ["y", "x"], "action": ["x", "y"]})
        with t2r.EpisodeWriter(tmp_path / str(fps), description=swapped) as writer:
            for x in range(2):
                writer.start_episode("a")
                writer.add_step({"joints": [5.0, x], "action": [x, 5.0]})
                writer.end_episode()
    report = evaluate_recorded_tasks(predictor, TaskDataset(tmp_path / "10"))
    assert report["metrics"]["no_demos/0"]["mean"] == 0
    with pytest.raises(DataError, match="a rate of"):
        evaluate_recorded_tasks(predictor, TaskDataset(tmp_path / "30"))


def test_too_many_demonstrations_are_refused(predictor, data):
    with pytest.raises(DataError, match=r"Task 'a'.*at most 2"):
        evaluate_recorded_tasks(predictor, TaskDataset(data), num_demos=[3])


def test_the_error_skips_a_chunks_repeats_and_never_broadcasts():
    labels = {"chunk_mask": np.array([[1, 0]]), "action": np.array([[[1, 3], [9, 9]]])}
    assert SquaredError(None, None)({"inference_output": np.zeros((1, 2, 2))}, labels) == 5
    with pytest.raises(SpecError, match="Cannot compare"):
        SquaredError(None, None)({"inference_output": np.zeros((1, 2))}, labels)
    with pytest.raises(ConfigError, match="Did you mean 'action'"):
        SquaredError(None, "actoin")({"inference_output": np.zeros((1, 2))}, labels)


def test_sequences_are_padded_to_one_batch():
    features, _ = join_records([({"x": np.ones((1, n))}, {}) for n in (1, 2)])
    assert features["x"].tolist() == [[1, 0], [1, 1]]


@pytest.fixture
def run_dir(tmp_path):
    split = TaskSplit(validation=["e"], test=["a", "b"])
    split.divide_for_run(list(OFFSETS), str(tmp_path), is_chief=True)
    return tmp_path


def test_the_command_scores_the_runs_test_tasks(export, data, run_dir, capsys):
    flags = ["--data", data, "--model_dir", str(run_dir), "--out", str(run_dir), "--num_demos", "1"]
    assert command.run(["eval", export, *flags]) == 0
    report = json.loads((run_dir / "reports/recorded_gs0.json").read_text())
    assert list(report["tasks"]) == ["a", "b"]
    assert (report["held_out"], report["chosen_by"]) == (True, "--subset test")
    assert "2.5 ± 19" in capsys.readouterr().out


def evaluate(export, data, out, *flags):
    """The report of `t2r eval`, or None if it refuses."""
    flags = ["--data", data, "--out", out, "--num_demos", 1, *flags]
    if command.run(["eval", *map(str, [export, *flags])]):
        assert not (out / "reports").exists()
        return None
    return json.loads((out / "reports/recorded_gs0.json").read_text())


def test_with_no_split_the_user_names_the_tasks_and_the_report_says_so(
    export, data, tmp_path, capsys
):
    assert evaluate(export, data, tmp_path) is None
    assert "Pass --model_dir" in capsys.readouterr().err
    report = evaluate(export, data, tmp_path, "--tasks", "c")
    assert (report["subsets"], report["held_out"]) == ({"c": None}, None)
    assert (report["chosen_by"], report["model_dir"]) == ("--tasks", None)
    assert "NOT KNOWN to be held out" in capsys.readouterr().out
    assert list(evaluate(export, data, tmp_path, "--subset", "all")["tasks"]) == list(OFFSETS)


def test_training_tasks_are_scored_only_as_training_tasks(export, data, run_dir, capsys):
    arguments = export, data, run_dir, "--model_dir", run_dir
    for flags in ["--tasks", "a", "c"], ["--subset", "all"]:
        assert evaluate(*arguments, *flags) is None
        assert "such as 'c'" in capsys.readouterr().err
    report = evaluate(*arguments, "--tasks", "a", "c", "--subset", "train")
    assert (report["subsets"], report["held_out"]) == ({"a": "test", "c": "train"}, False)
    assert "NOT held out: the run trained on 1 of them" in capsys.readouterr().out


def test_training_tasks_under_other_names_are_not_taken_for_new_ones(export, data, run_dir, capsys):
    assert evaluate(export, data, run_dir, "--model_dir", run_dir, "--task_key", "") is None
    assert "the same tasks under other names" in capsys.readouterr().err


def test_an_export_takes_no_other_runs_split(export, data, run_dir, capsys):
    save_model(offset_learner(), run_dir, 7)
    save_model(offset_learner(), run_dir / "inner", 0)  # A run with no split.
    for place in "copied", "inner/export/best":
        assert evaluate(shutil.copytree(export, run_dir / place), data, run_dir) is None
        assert "Nothing says which tasks trained" in capsys.readouterr().err
    report = evaluate(shutil.copytree(export, run_dir / "export/best"), data, run_dir)
    assert (list(report["tasks"]), report["model_dir"]) == (["a", "b"], str(run_dir))


def test_a_saved_task_is_not_held_out_from_its_own_episodes(predictor, data, run_dir, capsys):
    task = predictor.adapt_to_episodes(data, "a").save(run_dir / "task")
    flags = ["eval", task, "--data", data, "--model_dir", str(run_dir)]
    assert command.run(flags) == 1
    assert "one task's policy" in capsys.readouterr().err
    assert command.run([*flags, "--tasks", "a"]) == 0
    assert "NOT KNOWN to be held out" in capsys.readouterr().out


def test_in_python_only_a_split_makes_tasks_held_out(predictor, data, run_dir):
    arguments = predictor, TaskDataset(data)
    report = evaluate_recorded_tasks(*arguments, num_demos=[1], split=load_task_split(run_dir))
    assert (report["subsets"], report["held_out"]) == ({"a": "test", "b": "test"}, True)
    assert evaluate_recorded_tasks(*arguments, ["a"], [1])["held_out"] is None


@pytest.mark.slow
@pytest.mark.parametrize("learner", [KernelLearner, NearestNeighborLearner])
def test_the_closed_form_learners_are_scored_and_plotted_by_label(learner, data, tmp_path):
    labels = {"action/$x$": {"shape": [2], "name": "action"}, "y": {"shape": [2], "name": "joints"}}
    keras.utils.set_random_seed(0)
    base = t2r.GeneralRegressionModel({"state": {"shape": [2], "name": "joints"}}, labels, [4])
    export = t2r.export_model(TaskModel(base, learner=learner()), None, tmp_path / "export")
    assert (
        command.run(["eval", export, "--data", data, "--out", str(tmp_path), "--subset", "all"])
        == 0
    )
    report = json.loads((tmp_path / "reports/recorded_gs0.json").read_text())
    errors = means(report["by_label"]["action/$x$"])
    assert errors["adapted/2"] < errors["wrong_demos/2"] / 2
    assert report["labels"] == list(labels)
    with Image.open(tmp_path / "reports/recorded_gs0.png") as picture:
        assert picture.height > 700  # Two rows of panels.


CONFIG = """
import tests.support.worlds
offset_learner.gain = 0.0
default_create_optimizer_fn.learning_rate = 0.02
train_eval_model.t2r_model = @offset_learner()
train_eval_model.create_exporters_fn = @create_default_exporters
FineTuningControl.pretrain_steps = 300
FineTuningControl.learning_rates = [1e-6, 0.05]
FineTuningControl.num_steps = [300]
"""


@pytest.mark.slow
def test_the_fine_tuning_control_pre_trains_on_the_training_tasks_alone(export, data, run_dir):
    flags = ["--data", data, "--model_dir", str(run_dir), "--out", str(run_dir), "--num_demos", "2"]
    control = run_dir / "control"
    flags += ["--fine_tune", str(control), "--gin_bindings", CONFIG]
    assert command.run(["eval", export, *flags]) == 0
    report = json.loads((run_dir / "reports/recorded_gs0.json").read_text())
    assert report["fine_tuning"]["tuned_on"] == ["e"]
    assert report["fine_tuning"]["chosen"] == {"2": {"learning_rate": 0.05, "num_steps": 300}}
    assert report["metrics"]["fine_tuned/2"]["mean"] < 0.05
    assert not (control / "export").exists()
    pretrained = linear_model(gain=0.0)
    t2r.restore_model(pretrained, control)
    # The training tasks' offsets have a mean of 0; with the test tasks' it would be -0.2.
    np.testing.assert_allclose(pretrained.named_variables["dense/bias"].numpy(), 0, atol=0.1)
    other = FineTuningControl(pretrained, control, {"train": ["a", "b"]}, 300)
    with pytest.raises(ConfigError, match="could train on its held-out tasks"):
        evaluate_recorded_tasks(
            t2r.load_predictor(export), TaskDataset(data), ["c"], [1], fine_tuning=other
        )


@pytest.mark.slow
def test_the_fine_tuning_baseline_takes_as_many_steps_as_the_task_needs(predictor, data, tmp_path):
    """At this rate, 100 steps of Adam move the bias by 0.1, and the validation task's is 1.5."""
    save_model(model := linear_model(gain=1.0), tmp_path)
    baseline = FineTuningControl(model, tmp_path, {"validation": ["e"]}, learning_rates=[1e-3])
    report = evaluate_recorded_tasks(predictor, TaskDataset(data), ["c"], [2], fine_tuning=baseline)
    assert report["fine_tuning"]["chosen"]["2"]["num_steps"] == 1500
    assert report["metrics"]["fine_tuned/2"]["mean"] < 0.02


@pytest.mark.slow
def test_the_best_export_has_the_least_validation_error_after_adapting(tmp_path):
    """Training moves the gain to 1, but the validation task's is 0.5, so an early step wins."""
    random = np.random.default_rng(0)

    def task(gain, offset):
        states = random.uniform(-1, 1, (32, 2)).astype(np.float32)
        return {"state": states}, {"action": gain * states + offset}

    tasks = {"a": task(1, -1), "b": task(1, 1), "validation": task(0.5, 30)}
    generator = TaskInputGenerator(
        None, None, 16, 16, 2, TaskSplit(validation=["validation"]), arrays=tasks
    )
    result = t2r.train_eval_model(
        offset_learner(0.0, create_optimizer_fn=lambda *_: keras.optimizers.Adam(0.025)),
        generator,
        copy.copy(generator),
        60,
        tmp_path,
        eval_every_steps=20,
        create_exporters_fn=lambda model: [BestExporter()],
        seed=0,
        jit_compile=False,
        model_summaries=False,
    )
    assert result.step == 60
    best = t2r.load_predictor(tmp_path / "export/best")
    assert best.global_step == 20
    metrics = run_folder.read_metrics(str(tmp_path), "eval", 20)
    assert metrics["loss"] < 0.01  # Before adapting it is about 900.
