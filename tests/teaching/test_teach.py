import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tensor2robot as t2r
from tensor2robot.bin.t2r import run
from tensor2robot.errors import ConfigError, DataError, ExportError
from tensor2robot.layers import ColorParts
from tensor2robot.policies import RegressionPolicy
from tensor2robot.teaching import fitting
from tensor2robot.teaching.streams import Streams, find_streams
from tests.support.scenes import GOALS, demonstrate, look


def miss(task, goal, light=1.0):
    policy, hand = RegressionPolicy(task), np.zeros(2)
    for _ in range(30):
        hand = (hand + policy.SelectAction({"wrist": look(goal - hand, light), "hand": hand})) / 2
    return np.linalg.norm(goal - hand)


def record(folder, episodes, task="reach", **options):
    with t2r.EpisodeWriter(folder, **options) as writer:
        for episode in episodes:
            writer.start_episode(task)
            writer.add_steps(episode)
            writer.end_episode()


def test_five_demonstrations_teach_a_task_that_looks_and_takes_more(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record("demos", map(demonstrate, GOALS))
    assert run(["teach", "demos", "--out", "task.tflite"]) == 0
    said = capsys.readouterr().out
    assert "Camera 'wrist', 120×90" in said and "Not used: timestamp" in said
    assert "a target for 'hand'" in said and "as changes from the present pose" in said
    taught, _, _, blind, swapped = map(float, said.split("action[0]")[1].split()[:5])
    assert taught < 0.7 * min(blind, swapped)
    assert Image.open("task.tflite.png").size == (960, 320)
    task = t2r.load_predictor("task.tflite")
    for goal in ([35, -20], [-30, 30]):
        assert max(miss(task, np.array(goal), light) for light in (1, 0.75, [1.15, 1, 0.85])) < 10
    record("new", map(demonstrate, -0.6 * GOALS[:3]))
    assert run(["eval", "task.tflite", "--data", "new", "--out", "."]) == 0
    errors = json.loads(Path("reports/recorded_gs0.json").read_text())["by_column"]["action[0]"]
    assert (
        0.01 < errors["no_demos/0"] < 0.5 * min(errors["no_camera/0"], errors["other_pictures/0"])
    )
    assert "The episodes are held out" in capsys.readouterr().out
    record("copies", map(demonstrate, GOALS[:2]), image_format="png")
    assert run(["eval", "task.tflite", "--data", "copies"]) == 1
    assert "the task was taught from" in capsys.readouterr().err
    record("more", [demonstrate(np.array([100, 0]))])
    assert run(["teach", "more", "--add_to", "task.tflite"]) == 0
    assert len(t2r.load_predictor("task.tflite").demonstrations) == 6
    with pytest.raises(ExportError, match="would discard"):
        t2r.teach("more", "task.tflite")


def test_it_says_when_cameras_do_not_help_and_when_a_demonstration_disagrees(capsys):
    episodes = []
    for number, goal in enumerate(GOALS):
        way = (goal + 200) * 0.8 ** np.arange(25)[:, None]
        action = way / (-5 if number == 3 else 5) + np.sin(np.arange(25))[:, None] / 50
        episodes.append({"to_goal": way, "eye": np.stack([look([0, 0])] * 25), "action": action})
    t2r.teach(episodes)
    said = capsys.readouterr().out
    assert "The cameras do not help" in said and "episode 3 disagrees" in said


def test_one_demonstration_with_no_camera_is_replayed_and_holds_as_it_is_told(capsys):
    episode = {"joints": np.linspace(0, 1, 15)[:, None], "action": np.linspace(1, 2, 15)[:, None]}
    policy = RegressionPolicy(t2r.teach(episode, actions="relative"))
    assert "cannot be checked" in capsys.readouterr().out
    assert policy.SelectAction([0.5]) == pytest.approx(1.5, abs=0.05)
    assert (policy.SelectAction([500]), policy.status) == (0, "unsure")


@pytest.mark.slow
def test_it_reads_another_format_and_saves_onnx(tmp_path):
    h5py = pytest.importorskip("h5py")
    pytest.importorskip("tf2onnx")
    with h5py.File(tmp_path / "reach.hdf5", "w") as file:
        for number, episode in enumerate(map(demonstrate, GOALS)):
            for key, name in {
                "wrist": "obs/wrist",
                "hand": "obs/hand",
                "action": "actions",
            }.items():
                file[f"data/demo_{number}/{name}"] = episode[key]
    task = t2r.teach(tmp_path / "reach.hdf5", tmp_path / "task.onnx")
    assert (
        max(
            miss(own, np.array([35, -20]))
            for own in (task, t2r.load_predictor(tmp_path / "task.onnx"))
        )
        < 10
    )


def test_streams_are_found_and_mistakes_are_named():
    frames, vector = np.zeros((2, 8, 8, 3), np.uint8), np.zeros((2, 3))
    steps = dict.fromkeys(
        ["observation.state", "action", "next.done", "frame_index", "states"], vector
    )
    steps |= {"observation.images.top": frames, "next/image": frames}
    assert find_streams(steps, None, None, None) == Streams(
        ["observation.images.top"], ["observation.state"], ["action"]
    )
    with pytest.raises(ConfigError, match="Name it with --action"):
        find_streams({"joints": vector}, None, None, None)
    with pytest.raises(ConfigError, match=r"Did you mean 'observation\.images\.top'"):
        find_streams(steps, ["observation.image.top"], None, None)
    with pytest.raises(DataError, match="one task's episodes"):
        t2r.teach([{"x": vector, "action": vector, "task": name} for name in "ab"])


def test_leaving_out_equals_fitting_without_and_scales_find_what_matters():
    random = np.random.default_rng(0)
    inputs, episodes = random.normal(size=(90, 3)), np.repeat(np.arange(3), 30)
    targets, rest = np.sin(2 * inputs[:, :1]), episodes != 1
    distances = np.linalg.norm(inputs[:, None] - inputs[rest], axis=-1)
    kernel, mean = (1 + distances) * np.exp(-distances), targets[rest].mean()
    weights = np.linalg.solve(kernel[rest] + fitting.RIDGE * np.eye(60), targets[rest] - mean)
    plain = fitting.Kernel(np.ones((2, 3)), np.zeros((4, 2)))
    found = fitting.LeftOut(plain, inputs, episodes).predict(targets)
    np.testing.assert_allclose(found[~rest], mean + kernel[~rest] @ weights, atol=1e-6)
    scales = fitting.fit_kernel(inputs, targets, episodes, np.arange(3)).scales
    assert (scales[:, 0] > 3 * scales[:, 1:].max(1)).all()


def test_each_phase_finds_what_matters_in_it():
    random, time = np.random.default_rng(0), np.tile(np.linspace(-1, 1, 60), 4)
    inputs = np.c_[time, random.normal(0, 0.5, (240, 2))]
    targets = np.where(time < 0, inputs[:, 1], inputs[:, 2])[:, None] * 2
    kernel = fitting.fit_kernel(inputs, targets, np.repeat(np.arange(4), 60), np.arange(3))
    first, last = kernel.scales[[0, -1]]
    assert first[1] > 1.25 * first[2] and last[2] > 1.25 * last[1]
    assert kernel.find_phases(inputs[[0, -1]]).argmax(1).tolist() == [0, 3]


def test_color_parts_meta_train_through_a_kernel():
    base = t2r.GeneralRegressionModel(
        {"eye": {"shape": [8, 8, 3], "data_format": "png"}},
        {"action": {"shape": [1]}},
        [],
        image_encoder=ColorParts(4, 1),
    )
    assert base.prefers_xla({}) == (False, "the network has ColorParts ops")
    learner = t2r.meta_learning.KernelLearner(4, 2, use_prior=False, gated=True)
    model = t2r.meta_learning.TaskModel(base, learner)
    random = np.random.default_rng(0)
    frames, actions = (
        np.float32(random.random((2, 1, 5, 8, 8, 3))),
        np.float32(random.random((2, 1, 5, 1))),
    )
    features = {
        "condition/features/eye": frames[0],
        "condition/labels/action": actions[0],
        "inference/features/eye": frames[1],
    }
    found = model.compute_gradients(features, {"action": actions[1]})
    (colors,) = [gradient for gradient in found.gradients if gradient.shape == (1, 4, 3)]
    assert np.isfinite(colors).all() and np.any(colors)
    assert np.any(
        dict(zip(model.named_trainable_variables, found.gradients, strict=True))["kernel/gate"]
    )


def test_a_task_turns_the_way_that_a_bar_leans():
    y, x = np.mgrid[-1:1:64j, -1:1:64j]

    def see(angle):
        along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
        is_bar = (abs(along) < 0.6) & (abs(across) < 0.1)
        return np.uint8(np.where(is_bar[..., None], [200, 20, 20], [120, 110, 90]))

    ways = [start * 0.85 ** np.arange(20) for start in (-0.9, -0.5, 0.3, 0.6, 1.0)]
    episodes = [{"eye": np.array([*map(see, way)]), "action": way[:, None] * 0.15} for way in ways]
    task = t2r.teach(episodes, verbose=False)
    turns = task.predict({"eye": np.array([see(-0.7), see(0.7)])})["action"][:, 0, 0]
    np.testing.assert_allclose(turns, [-0.105, 0.105], atol=0.02)
