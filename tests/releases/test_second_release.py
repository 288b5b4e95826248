"""What commit a9a1b9c wrote still opens whole, and can be taught further."""

import json
import shutil
from pathlib import Path

import pytest

import tensor2robot as t2r
from tensor2robot.bin.t2r import run
from tests.releases import answers
from tests.releases.test_files import assert_same

RELEASE = Path(__file__).parents[2] / "test_data" / "release_a9a1b9c"
ANSWERS = json.loads((RELEASE / "answers.json").read_text())


@pytest.fixture(autouse=True)
def among_the_files(tmp_path, monkeypatch):
    shutil.unpack_archive(RELEASE / "files.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("path", ANSWERS)
def test_a_file_gives_the_answers_that_it_gave(path):
    ask = {"exports": answers.of_export, "tasks": answers.of_task}
    assert_same(ask.get(path.partition("/")[0], answers.of_episodes)(path), ANSWERS[path])


def test_an_import_keeps_its_rate_and_its_columns():
    description = t2r.data.read_description("imported")
    assert (description.fps, description.columns) == (30, {"joints": ("pan", "lift", "elbow")})


def test_a_checkpoint_exports_and_resumes():
    assert run(["export", "--model_dir", "runs/kernel", "--out", "again"]) == 0
    assert_same(answers.of_export("again"), ANSWERS["exports/kernel"])
    t2r.parse_gin_config("run.gin", "train_eval_model.max_train_steps = 5")
    assert t2r.train_eval_model().step == 5


@pytest.mark.parametrize("path", ["tasks/kept", "tasks/kept.tflite"])
def test_a_task_is_taught_further_and_saved_over_itself(path):
    task = t2r.load_predictor(path).add({"state": answers.STATES}, {"action": answers.ACTIONS})
    task.save(path)
    expected = {key: value for key, value in ANSWERS[path].items() if key != "action"}
    assert_same(answers.of_task(path), expected)
    assert len(t2r.load_predictor(path).demonstrations) == 3
