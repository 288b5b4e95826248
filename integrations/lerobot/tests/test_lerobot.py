"""From `lerobot-record` through `t2r teach` to `lerobot-rollout`, by the commands' entry points."""

import importlib.util
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from lerobot.scripts import lerobot_record, lerobot_rollout
from lerobot_policy_t2r.modeling_t2r import T2RPolicy
from stand_in import HOME, Arm, ArmConfig, world

from tensor2robot import load_predictor
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.serving import PolicyServer

ROBOT = ["--robot.type=stand_in", "--play_sounds=false"]


def call(command, *flags):
    with mock.patch.object(sys, "argv", [command.__name__, *ROBOT, *flags]):
        command.main()


def record(name, balls):
    for number, ball in enumerate(balls):
        world.ball = HOME + ball
        call(
            lerobot_record,
            *("--teleop.type=stand_in", f"--dataset.repo_id={name}", "--dataset.no_stamp=true"),
            *("--dataset.single_task=reach", "--dataset.push_to_hub=false"),
            *("--dataset.num_episodes=1", "--dataset.episode_time_s=1"),
            *(f"--dataset.root={os.environ['HF_LEROBOT_HOME']}/{name}", f"--resume={bool(number)}"),
        )


def teach(*words):
    command = [os.environ["T2R_DEFAULT_PYTHON"], "-m", "tensor2robot.bin.t2r", "teach", *words]
    subprocess.run(command, check=True)


def roll_out(folder, ball, *flags):
    """How far from the ball the arm ends."""
    world.ball = HOME + ball
    stay = "--return_to_initial_position=false"
    call(lerobot_rollout, f"--policy.path={folder}", "--task=reach", "--duration=2", stay, *flags)
    return np.linalg.norm(world.ball - world.joints)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task") / "ball"
    record("me/ball", [(16, 4), (-12, 12), (-12, -12), (4, -16), (4, 16)])
    teach("me/ball", "--out", folder, "--lerobot")
    return folder


def test_a_recorded_task_rolls_out_with_no_tensorflow_whatever_the_joints_order(folder):
    assert not importlib.util.find_spec("tensorflow")
    assert roll_out(folder, (12, -8)) < 2
    assert roll_out(folder, (-8, 3), "--robot.joints=[lift, pan]") < 2


def test_a_served_task_rolls_out(folder):
    with PolicyServer(load_predictor(folder / "task.tflite"), port=0) as server:
        assert roll_out(folder, (12, -8), f"--policy.source={server.url}") < 2


def test_a_covered_camera_holds_the_pose(folder, monkeypatch):
    monkeypatch.setattr(world, "is_covered", True)
    roll_out(folder, (12, -8))
    assert len(world.sent) > 5
    np.testing.assert_allclose(world.sent, np.tile(HOME, (len(world.sent), 1)))


@pytest.mark.parametrize(
    ("flag", "error", "message"),
    [
        ("--fps=10", DataError, "30 steps a second"),
        ("--robot.joints=[roll, lift]", ConfigError, "pan.pos"),
        ("--robot.camera=top", ValueError, "observation.images.wrist"),
    ],
)
def test_another_robot_is_refused_before_it_moves(folder, flag, error, message):
    with pytest.raises(error, match=message):
        roll_out(folder, (12, -8), flag)
    assert not world.sent


def test_each_environment_of_a_batch_has_its_own_plan(folder):
    def observe(ball):
        arm, world.ball = Arm(ArmConfig()), HOME + ball
        frame = torch.from_numpy(arm.get_observation()["wrist"]).permute(2, 0, 1) / 255
        return {"observation.images.wrist": frame, "observation.state": torch.tensor(HOME)}

    rows, policy = [observe((12, 0)), observe((-12, 0))], T2RPolicy.from_pretrained(folder)
    batch = {key: torch.stack([row[key] for row in rows]) for key in rows[0]}
    for _ in range(2):
        right, left = policy.select_action(batch)[:, 0]
        assert left < HOME[0] < right


def test_a_correction_reaches_where_it_was_unsure(folder):
    far = (32, -32)
    assert roll_out(folder, far) == pytest.approx(np.hypot(*far))
    record("me/more", [far])
    teach("me/more", "--add_to", folder)
    assert roll_out(folder, far) < 3
