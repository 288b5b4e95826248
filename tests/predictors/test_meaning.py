"""What the data means reaches the robot, and odd demonstrations spoil no task."""

import dataclasses

import keras
import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.errors import DataError, NonFiniteError, SpecError
from tensor2robot.export.manifest import Manifest
from tensor2robot.meta_learning import KernelLearner, TaskModel
from tensor2robot.predictors import Demonstration
from tensor2robot.predictors.checks import InputChecker
from tensor2robot.predictors.samples import prepare_samples
from tensor2robot.specs import ArraySpec, Camera, Description, Part

VECTOR = {"shape": [2]}
MANIFEST = Manifest(
    {}, {}, sample_feature_spec={"state": VECTOR}, sample_label_spec={"action": VECTOR}
)


def episode(states, actions, **description):
    arrays = {"features/state": np.float32(states), "labels/action": np.float32(actions)}
    return Demonstration("demo", "", True, arrays, Description(**description))


def walk(start, steps=20, before=0, after=0, **description):
    moves = np.array([[0, 0]] * before + [[0.1, 0.05]] * steps + [[0, 0]] * after)
    return episode(start + np.cumsum(moves, 0) - moves, moves, **description)


def actions_of(*demonstrations, manifest=MANIFEST):
    return prepare_samples(demonstrations, manifest)[0]["labels/action"]


def test_a_wait_at_the_start_is_left_out_and_one_step_of_a_stop_stays():
    assert actions_of(walk(0, before=7, after=9)).any(1).tolist() == [True] * 20 + [False]


def test_a_stop_where_another_episode_starts_is_left_out():
    assert actions_of(walk(0, after=5), walk(np.array([2, 1]))).any(1).all()


def test_a_recording_that_the_task_has_already_changes_nothing():
    np.testing.assert_array_equal(actions_of(walk(0), walk(0)), actions_of(walk(0)))


@pytest.mark.parametrize("key", ["features/state", "labels/action"])
def test_one_wild_reading_is_left_out_with_the_samples_that_hold_it(key, caplog):
    arrays = {name: np.array(value) for name, value in walk(0).arrays.items()}
    arrays[key][9, 0] = 65535
    windowed = {"shape": [3, 2]}
    manifest = Manifest(
        {}, {}, 0, "", t2r.EpisodeWindow(3, 3), {"state": windowed}, {"action": windowed}
    )
    samples, description, *_ = prepare_samples([Demonstration("demo", "", True, arrays)], manifest)
    assert len(samples[key]) == 17 and samples[key].max() < 3 and "steps [9]" in caplog.text
    assert max(max(known.high) for known in description.ranges.values()) < 3


def test_a_rare_gripper_command_is_no_wild_reading():
    arrays = {name: np.array(value) for name, value in walk(0, 60).arrays.items()}
    arrays["labels/action"][-1, 1] = 50
    assert actions_of(Demonstration("demo", "", True, arrays)).max() == 50


def test_thinning_keeps_a_short_correction_and_a_rare_stretch():
    line = np.linspace(1, 0, 600)[:, None]
    demonstrations = [episode(n * line * [1, 2], line * [1, 1]) for n in range(1, 9)]
    actions = line * [1, 1]
    actions[300:303] = 3
    demonstrations += [
        episode(line * [2, 1], actions),
        episode([[4, 4], [4, 3], [4, 2]], [[-2, -1], [-2, -2], [-2, -3]]),
    ]
    kept = actions_of(*demonstrations, manifest=dataclasses.replace(MANIFEST, max_samples=100))
    assert (len(kept), np.sum(kept[:, 0] == -2)) == (100, 3) and (kept[:, 0] == 3).any()


def test_columns_are_put_in_one_order_and_other_rates_are_refused():
    first = walk(0, fps=30, columns={"action": ["pan", "lift"]})
    arrays = walk(5).arrays
    swapped = episode(
        arrays["features/state"],
        arrays["labels/action"][:, ::-1],
        columns={"action": ["lift", "pan"]},
    )
    np.testing.assert_allclose(actions_of(first, swapped), [[0.1, 0.05]] * 40)
    with pytest.raises(DataError, match="rate of 30"):
        actions_of(first, walk(5, fps=10))


def test_holes_in_depth_are_filled_but_a_dead_camera_is_refused():
    check, depth = (
        InputChecker({"depth": ArraySpec((8, 8, 1), "float32")}, "The features"),
        np.ones((8, 8, 1)),
    )
    depth[0, :2, 0] = np.nan, np.inf
    assert check({"depth": depth})[0]["depth"].sum() == 62
    with pytest.raises(NonFiniteError):
        check({"depth": depth * np.nan})
    model = t2r.GeneralRegressionModel({"depth": {"shape": [8, 8, 1]}}, {"action": VECTOR})
    features, _ = model.preprocessor.preprocess({"depth": np.float32([depth])}, None, "train")
    assert np.sum(features["depth"]) == 62


@pytest.fixture(scope="module")
def learner(tmp_path_factory):
    """Its pose is an angle and a quaternion, and its camera was turned and shrunk."""
    keras.utils.set_random_seed(0)
    base = t2r.GeneralRegressionModel(
        {"pose": {"shape": [5]}, "eye": {"shape": [8, 8, 3], "data_format": "png"}},
        {"action": VECTOR},
        [4],
        conv_filters=[2],
        action_parts={
            "action": [
                {"size": 1, "kind": "angle", "relative_to": "pose", "relative_start": 0},
                {"kind": "binary"},
            ]
        },
    )
    model, (features, labels) = TaskModel(base, KernelLearner(ridge=0.002)), demonstrate(closed=0)
    features["eye"] = Camera((16, 24), 180).prepare(features["eye"], (8, 8))
    base.preprocessor.fit([(features, labels)])
    parts = {"pose": [Part(1), Part(4, "quaternion_xyzw")]}
    model.description = Description(parts=parts, cameras={"eye": Camera((16, 24), 180)})
    return t2r.load_predictor(
        t2r.export_model(model, None, tmp_path_factory.mktemp("arm") / "a.tflite")
    )


def demonstrate(closed):
    angles = np.linspace(2.9, 3.4, 30)
    pose = np.c_[(angles + np.pi) % (2 * np.pi) - np.pi, np.tile([0, 0, 0.6, 0.8], (30, 1))]
    frames = np.zeros((30, 16, 24, 3), np.uint8)
    frames[:, :4] = 200
    action = np.c_[pose[:, 0] + 0.02 + angles / 1e3, np.where(angles > 3.25, 0.08, closed)]
    return {"pose": np.float32(pose), "eye": frames}, {"action": np.float32(action)}


def test_two_spellings_of_a_pose_give_one_action_near_that_pose(learner):
    features, labels = demonstrate(closed=0.05)
    task, frame = learner.adapt(features, labels), features["eye"][0]
    for pose in ([3.1, 0, 0, 0.6, 0.8], [3.1 - 2 * np.pi, 0, 0, -0.6, -0.8]):
        outputs = task.predict({"pose": pose, "eye": frame})
        assert outputs["action"] == pytest.approx([pose[0] + 0.023, 0.05], abs=2e-3)
        assert outputs["novelty"] < 1
    assert task.predict({"pose": features["pose"][-1], "eye": frame})["action"][1] == pytest.approx(
        0.08
    )
    with pytest.raises(SpecError, match="quaternions of length 1"):
        task.predict({"pose": [3.1, 0, 0, 0, 0], "eye": frame})


def test_a_cameras_own_frames_are_prepared_as_the_import_did(learner, tmp_path):
    features, labels = demonstrate(closed=0)
    with t2r.EpisodeWriter(tmp_path, image_format="png") as writer:
        writer.start_episode()
        writer.add_steps(features | labels)
        writer.end_episode()
    task = learner.adapt_to_episodes(tmp_path)
    small = task.demonstrations[0].arrays["features/eye"][0]
    assert small.shape == (8, 8, 3) and small[-1].min() > 150 and not small[0].any()
    pose, policy = features["pose"][3], t2r.policies.RegressionPolicy(task)
    expected = task.predict({"pose": pose, "eye": small})["action"]
    np.testing.assert_allclose(
        policy.SelectAction({"pose": pose, "eye": features["eye"][0]}), expected
    )
    with pytest.raises(SpecError, match=r"own frames of \[16, 24\]"):
        task.predict({"pose": pose, "eye": np.zeros((20, 20, 3), np.uint8)})
