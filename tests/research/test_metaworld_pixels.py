import json
import sys

import numpy as np
import pytest
from PIL import Image

from tensor2robot.bin.t2r import run
from tensor2robot.errors import MissingExtraError
from tensor2robot.research.metaworld.few_shot.scene import demonstrate
from tensor2robot.research.metaworld.pixels import camera, eyes, scene

TINY = [
    "STEPS = 2",
    "PRETRAINING_STEPS = 2",
    "EYES_STEPS = 2",
    "piecewise_linear.boundaries = [0, 1, 2]",
    "pretrained/piecewise_linear.boundaries = [0, 1, 2]",
    "eyes/piecewise_linear.boundaries = [0, 1, 2]",
    "train_eyes.width = 4",
    "record_task_types.demos = 9",
    "record_task_types.noisy = 1",
    "pretrained/fine_tuned.num_steps = 2",
    "run_metaworld_pixels.training_types = ['reach']",
    "run_metaworld_pixels.num_demos = 1",
    "run_metaworld_pixels.num_draws = 1",
    "run_metaworld_pixels.trials_per_draw = 1",
    "run_metaworld_pixels.wrong_trials_per_draw = 1",
    "run_metaworld_pixels.horizon = 6",
]


@pytest.mark.metaworld
def test_a_tiny_run_reports_the_learner_beside_every_control(tmp_path):
    assert run(["run", "metaworld_pixels", "--out", str(tmp_path), "--gin_bindings", *TINY]) == 0
    metrics = json.loads((tmp_path / "report.json").read_text())["metrics"]
    for name in (
        "success",
        "success_blind",
        "success_fine_tuned",
        "success_wrong_demos",
        "success_late",
    ):
        assert (metrics[name]["n"], metrics[name]["mean"]) == (5, 0)  # Six steps are too few.
    assert np.asarray(Image.open(tmp_path / "metaworld_pixels.gif").convert("RGB")).std() > 20


@pytest.mark.metaworld
def test_the_goal_is_drawn_where_it_projects_from_an_episodes_first_picture():
    env, other = (
        scene.FilmedEnv(task_type, horizon=1) for task_type in ("pick-place", "door-open")
    )
    for seed in range(3):
        other.reset(seed=seed)  # Cameras share one GL context.
        episode, _ = demonstrate(env, seed)
        red, green, blue = np.moveaxis(env.frames[0].astype(int), -1, 0)
        rows, columns = np.nonzero(blue > red + green + 30)
        goal = scene.true_pixels(episode.states)[0, 1]
        np.testing.assert_allclose([columns.mean(), rows.mean()], goal, atol=0.6)


@pytest.mark.metaworld
def test_training_sees_what_a_trial_sees_and_neither_is_told_of_the_objects():
    def brightest(frames):
        return np.moveaxis(frames[:, ::4, ::4, 1:], -1, 1).reshape(len(frames), 2, -1) / 8

    filmed = scene.FilmedEnv("push", horizon=10)
    episode, _ = demonstrate(filmed, 0)
    frames = np.array(filmed.frames)
    for env, used in (
        (scene.SeeingEnv("push", 10, eyes=brightest), brightest),
        (scene.BlindEnv("push", 10), None),
    ):
        expected = scene.as_seen(episode, frames, used).states
        np.testing.assert_allclose(demonstrate(env, 0)[0].states, expected, atol=1e-4)
    fixed = scene.SeeingEnv("push", eyes=lambda frames: np.eye(2, len(eyes.CELLS))[None])
    first, second = (fixed.reset(seed=seed)[0]["state"] for seed in (1, 2))
    np.testing.assert_allclose(first, second, atol=1e-5)


def test_a_place_on_the_table_comes_back_from_its_pixel():
    places = np.c_[np.random.default_rng(0).uniform([-0.3, 0.4], [0.3, 0.9], (9, 2)), [0.02] * 9]
    np.testing.assert_allclose(camera.on_table(camera.project(places)), places, atol=1e-9)


def test_of_two_peaks_the_higher_is_the_object_and_the_steadier_is_the_goal():
    maps, tracker = np.zeros((3, 2, 28, 40), np.float32), eyes.Tracker()
    maps[:, :, 5, 10:12], maps[-1, :, 20, 30] = 20, 25
    *_, last = map(tracker.see, maps.reshape(3, 2, -1))
    np.testing.assert_allclose(last, [[121.5, 81.5], [43.5, 21.5]], atol=1e-3)


def test_the_eyes_turn_to_the_thing_on_which_the_hand_closed():
    class Encoder:
        """A picture is the cells of three things, and the second looks most like an object."""

        def predict(self, features):
            found = np.eye(len(eyes.CELLS), dtype=np.float32)[features["image"]]
            logits = np.float32([[5, 8, 0], [0, 0, 8]]) @ found
            return {"inference_output": logits, "features": 4 * found.swapaxes(1, 2)}

    def found():
        return eyes.Tracker().see(seeing(np.array([[420, 500, 700]]))[0])

    def demo(cell):
        place = camera.on_table(eyes.CELLS[[cell] * 3 + [700]]) + np.array([0, 0, 0.045])
        return place, np.array([1, 0.4, 0.4, 0.4]), np.array([[cell, 900, 700]] * 4)

    seeing = eyes.Eyes(Encoder())
    np.testing.assert_allclose(found(), eyes.CELLS[[500, 700]], atol=0.1)
    seeing.adapt([demo(300), demo(610)])
    np.testing.assert_allclose(found(), eyes.CELLS[[420, 700]], atol=0.1)


def test_without_the_gl_library_it_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco.osmesa", None)
    with pytest.raises(MissingExtraError, match="apt-get install libosmesa6"):
        camera._context.__wrapped__()
