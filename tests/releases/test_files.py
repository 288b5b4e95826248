"""What release 0.1.0 wrote still opens, resumes and gives the answers that it gave then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.bin.t2r import run
from tests.releases import answers

RELEASE = Path(__file__).parents[2] / "test_data" / "release_0.1.0"
ANSWERS = json.loads((RELEASE / "answers.json").read_text())


def under(folder):
    return [path for path in ANSWERS if path.startswith(folder)]


@pytest.fixture(autouse=True)
def among_the_files(tmp_path, monkeypatch):
    shutil.unpack_archive(RELEASE / "files.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def assert_same(found, expected, tolerance=1e-4):
    """Later releases may say more, but not less and nothing else."""
    assert expected and expected.keys() <= found.keys()
    for key, value in expected.items():
        assert np.shape(found[key]) == np.shape(value), key
        if np.asarray(value).dtype.kind == "f":
            np.testing.assert_allclose(found[key], value, tolerance, tolerance, err_msg=key)
        else:
            assert found[key] == value, key


@pytest.mark.both_engines
def test_episodes_and_records_read_the_same():
    assert_same(answers.of_episodes("episodes"), ANSWERS["episodes"])
    assert_same(answers.of_records("records.tfrecord"), ANSWERS["records.tfrecord"])


def test_a_recording_takes_more_episodes():
    first = next(iter(t2r.read_episodes("episodes")))
    with t2r.EpisodeWriter("episodes") as writer:
        writer.start_episode("new")
        writer.add_step({key: first[key][0] for key in ("joints", "camera", "depth", "action")})
        writer.end_episode()
    found = answers.of_episodes("episodes")
    assert_same(found, ANSWERS["episodes"])
    assert found["6/joints"] == found["0/joints"][:1]


@pytest.mark.both_engines
@pytest.mark.parametrize("path", under("runs/"))
def test_an_operative_config_and_its_checkpoint_give_the_same_model(path):
    found = answers.of_checkpoint(path)
    assert found.keys() == ANSWERS[path].keys()
    assert_same(found, ANSWERS[path])


@pytest.mark.parametrize(
    "engine",
    [
        pytest.param("default", marks=pytest.mark.onednn),
        pytest.param("estimator", marks=pytest.mark.estimator),
    ],
)
def test_a_run_resumes_to_the_same_weights(engine):
    assert_same(answers.after_resuming(f"runs/{engine}"), ANSWERS[f"resumed/{engine}"])


@pytest.mark.parametrize("engine", ["default", "estimator"])
def test_a_run_exports_with_its_normaliser_and_averaged_weights(engine):
    assert run(["export", "--model_dir", f"runs/{engine}", "--out", "again"]) == 0
    assert_same(answers.of_export("again"), ANSWERS[f"exports/{engine}"])


@pytest.mark.parametrize("path", under("exports/"))
def test_an_export_adapts_the_same(path):
    assert_same(answers.of_export(path), ANSWERS[path])


@pytest.mark.parametrize("path", under("tasks/"))
def test_a_saved_task_acts_the_same(path):
    assert_same(answers.of_policy(t2r.load_predictor(path)), ANSWERS[path])


@pytest.mark.parametrize("export", ["exports/default", "exports/anil.tflite"])
def test_an_export_adapts_and_saves_a_task_today(export):
    task = t2r.load_predictor(export).adapt({"state": answers.STATES}, {"action": answers.ACTIONS})
    found = answers.of_policy(t2r.load_predictor(task.save("task.tflite")))
    assert_same(found, {"action": ANSWERS[export]["adapted"]})


@pytest.mark.onednn
@pytest.mark.parametrize("path", under("camera"))
def test_a_plain_export_with_pictures_and_a_window_acts_the_same(path):
    assert_same(answers.of_camera_policy(path), ANSWERS[path])
    assert t2r.load_predictor(path).episode_window == t2r.EpisodeWindow(history=2, chunk=2)
