"""Recordings become adapted policies by commands alone, and the manual's importer runs."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import tensor2robot
from tensor2robot import data
from tensor2robot.data.importers import import_episodes
from tests.support.docs import code_blocks, run_command, split_commands

POLICY = """
GeneralRegressionModel.feature_spec = {'state': {'shape': [%STATE]}}
GeneralRegressionModel.label_spec = {'action': {'shape': [%ACTION]}}
GeneralRegressionModel.preprocessor_cls = @NormalizingPreprocessor
TaskModel.base_model = @GeneralRegressionModel()
TaskModel.learner = @KernelLearner()

TaskInputGenerator.file_patterns = %DATA
TaskInputGenerator.num_condition_samples_per_task = 2
TaskInputGenerator.num_inference_samples_per_task = 1
TaskInputGenerator.max_steps_per_episode = 32
TaskInputGenerator.batch_size = 2

train_eval_model.t2r_model = @TaskModel()
train_eval_model.input_generator_train = @TaskInputGenerator()
train_eval_model.max_train_steps = 100
"""
HDF5 = r"""t2r inspect lift.hdf5 --plot lift.png
t2r import hdf5 lift.hdf5 --out data/lift --rename obs/robot0_eef_pos=state actions=action
t2r import hdf5 can.hdf5 --out data/can --rename obs/robot0_eef_pos=state actions=action
t2r train --gin_configs policy.gin --model_dir runs/lift \
    --gin_bindings "DATA = 'data/lift:train'" "STATE = 3" "ACTION = 7"
t2r export --model_dir runs/lift --out exports/lift
t2r adapt exports/lift data/can:valid --out can.tflite
"""
BAGS = r"""t2r inspect cut_1 --plot cut_1.png
t2r import rosbag cut_1 --out data/cut_1 --fps 10 \
    --rename j2n6s300_driver/out/tool_pose=state j2n6s300_driver/in/cartesian_velocity=action
t2r import rosbag cut_5 --out data/cut_5 --fps 10 \
    --rename j2n6s300_driver/out/tool_pose=state j2n6s300_driver/in/cartesian_velocity=action
t2r train --gin_configs policy.gin --model_dir runs/cut \
    --gin_bindings "DATA = 'data/cut_1'" "STATE = 7" "ACTION = 6"
t2r export --model_dir runs/cut --out exports/cut
t2r adapt exports/cut data/cut_5 --out cut_5.tflite
"""
_, FRANKA = code_blocks("importing.md", "console")
(IMPORTER,) = code_blocks("importing.md", "python")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("policy.gin").write_text(POLICY)
    Path("franka.py").write_text(IMPORTER)
    yield
    sys.modules.pop("franka", None)


def run(block):
    for words in split_commands(block):
        run_command(words)


def unexplained(policy, episodes):
    """The policy's squared error on some episodes, as a share of their actions' variance."""
    steps = [episode.steps for episode in data.load_episodes(episodes)]
    # A task rightly does not wait at the start, as the person did.
    spans = [slice(*np.flatnonzero(s["action"].any(1))[[0, -1]]) for s in steps]
    states, actions = (
        np.concatenate([s[key][span] for s, span in zip(steps, spans, strict=True)])
        for key in ("state", "action")
    )
    predicted = tensor2robot.load_predictor(policy).predict({"state": states})["action"]
    return np.square(predicted - actions).mean() / actions.var(0).mean()


@pytest.mark.slow
def test_hdf5_files_become_a_policy_for_the_new_task():
    h5py, random = pytest.importorskip("h5py"), np.random.default_rng(0)
    for name in ("lift", "can"):
        gains = random.normal(size=(3, 7))
        with h5py.File(f"{name}.hdf5", "w") as file:
            for number in range(8):
                states = random.uniform(-1, 1, (32, 3))
                file[f"data/demo_{number}/obs/robot0_eef_pos"] = states
                file[f"data/demo_{number}/actions"] = states @ gains
            names = np.array(list(file["data"]), "S")
            file["mask/train"], file["mask/valid"] = names[:5], names[5:]
    run(HDF5)
    assert unexplained("can.tflite", "data/can:train") < 0.3  # It has not seen these episodes.


@pytest.mark.slow
def test_ros_bags_become_a_policy_that_follows_its_demonstrations(samples):
    pytest.importorskip("rosbags")
    for name in ("cut_1", "cut_5"):
        Path(name).symlink_to(samples / "ros1_kinova" / name)
    run(BAGS)
    assert unexplained("cut_5.tflite", "data/cut_5") < 0.7


def test_the_franka_importer_is_short_and_finds_every_episode(samples):
    assert len(IMPORTER.splitlines()) < 30
    import_episodes("franka:read_episodes", samples / "franka_cameras", "out", keys=["state"])
    episodes = list(data.load_episodes("out"))
    assert len(episodes) == 45 and len({episode.task for episode in episodes}) == 7
    states = episodes[0].steps["state"]
    assert episodes[0].task == "drawer" and states.shape == (124, 7)
    assert states[:, 0].sum(dtype=float) == pytest.approx(64.408558, abs=1e-5)


@pytest.mark.slow
def test_franka_videos_come_in_with_actions(samples, capsys):
    pytest.importorskip("av")
    path = samples / "franka_cameras/laptop/annotation/val/0004.json"  # It has an extra frame.
    fields = json.loads(path.read_bytes())
    task = Path("franka_cameras", path.parents[2].name)
    (task / "annotation/val").mkdir(parents=True)
    (task / "annotation/val" / path.name).symlink_to(path)
    (task / "videos").symlink_to(path.parents[2] / "videos")
    run(FRANKA)
    assert "left out the last 1 of a video's frames" in capsys.readouterr().err
    (episode,) = data.load_episodes("data/franka")
    states, actions = np.array(fields["states"]), episode.steps["action"]
    for camera in ("first", "second", "wrist"):
        assert episode.steps[camera].shape == (len(states) - 1, 96, 160, 3)
    np.testing.assert_allclose(actions[:, :3], np.diff(states[:, :3], axis=0), atol=1e-6)
    assert np.abs(actions[:, 3:6]).max() < 1
    np.testing.assert_allclose(actions[:, 6], states[1:, 6], atol=1e-6)
