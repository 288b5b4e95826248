"""From `lerobot-record` through `t2r teach` to `lerobot-rollout`, by the commands' entry points."""

import importlib.util
import os
import shutil
import subprocess
import sys
import types
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from lerobot.datasets import LeRobotDataset
from lerobot.scripts import lerobot_eval, lerobot_record, lerobot_rollout
from lerobot_policy_t2r import handover, writing
from lerobot_policy_t2r.modeling_t2r import T2RPolicy
from stand_in import HOME, Arm, ArmConfig, world

from tensor2robot import EpisodeWriter, load_predictor
from tensor2robot.data import load_episodes, read_description
from tensor2robot.data.importers import import_episodes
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


def count_demonstrations(folder):
    return len(load_predictor(folder / "task.tflite").demonstrations)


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


@pytest.mark.parametrize("has_motors", [False, True])
def test_it_hands_over_when_unsure_learns_and_hands_back(folder, tmp_path, monkeypatch, has_motors):
    folder, far, send = shutil.copytree(folder, tmp_path / "copy"), (32, -32), Arm.send_action
    keyboard, said = types.SimpleNamespace(stop=lambda: None), []

    def listen(press, **_):
        keyboard.press = press
        return keyboard

    def answer(words, _):
        said.append(words)
        keyboard.press("space" if len(said) == 1 else "esc")

    def watch(arm, action):
        if np.linalg.norm(world.ball - world.joints) < 0.5 and keyboard.todo:
            keyboard.press(keyboard.todo.pop(0))
        return send(arm, action)

    def run(*keys):
        keyboard.todo = [*keys, *["no key"] * 5, "esc"]
        said.clear()
        flags = (
            "--strategy.type=t2r",
            "--teleop.type=stand_in",
            "--teleop.starts_near=true",
            "--duration=60",
        )
        return roll_out(folder, far, *flags, f"--teleop.has_motors={has_motors}")

    monkeypatch.setattr(handover, "create_key_listener", listen)
    monkeypatch.setattr(handover, "log_say", answer)
    monkeypatch.setattr(Arm, "send_action", watch)
    run("space", "backspace")
    assert "unsure" in said[0] and count_demonstrations(folder) == 5
    assert run("space") < 1 and len(said) == 1 and count_demonstrations(folder) == 6
    assert np.abs(np.diff(world.sent, axis=0)).max() < 10  # The ball was 32 away.
    assert roll_out(folder, far) < 3


def test_episodes_go_to_lerobot_and_come_back_as_they_were(tmp_path):
    random, columns = np.random.default_rng(0), {"action": ("pan.pos", "lift.pos")}
    with EpisodeWriter(
        tmp_path / "a", image_format="png", description={"fps": 15, "columns": columns}
    ) as writer:
        for task, steps in {"lift the cup": 3, "wipe": 4}.items():
            writer.start_episode(task)
            frames = random.integers(256, size=(steps, 8, 12, 3), dtype=np.uint8)
            action = random.normal(size=(steps, 2)).astype(np.float32)
            writer.add_steps(
                {"top": frames, "action": action, "ticks": np.arange(steps), "word": ["é"] * steps}
            )
            writer.end_episode()
    writing.main([str(tmp_path / "a"), "me/round_trip"])
    assert LeRobotDataset("me/round_trip")[3]["task"] == "wipe"
    import_episodes("lerobot", "me/round_trip", tmp_path / "b", image_format="png")
    for sent, back in zip(*(load_episodes(tmp_path / name) for name in "ab"), strict=True):
        assert back.task == sent.task
        for key, steps in sent.steps.items():
            np.testing.assert_array_equal(back.steps[key].reshape(steps.shape), steps)
    found = read_description(tmp_path / "b")
    assert (found.fps, found.columns) == (15, columns)
    with pytest.raises(SystemExit, match="exists"):
        writing.main([str(tmp_path / "a"), "me/round_trip"])


def test_lerobot_eval_scores_a_task_in_a_batch_of_simulators(tmp_path):
    """The agent is shown going to one corner, wherever it starts."""
    env, corner = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos"), 40
    with EpisodeWriter(tmp_path / "demos", description={"fps": 10}) as writer:
        for seed in range(5):
            seen = env.reset(seed=seed)[0]
            writer.start_episode("go")
            for _ in range(20):
                state = seen["agent_pos"].astype(np.float32)
                action = state + 0.3 * (corner - state)
                writer.add_step(
                    {
                        "observation.image": seen["pixels"],
                        "observation.state": state,
                        "action": action,
                    }
                )
                seen = env.step(action)[0]
            writer.end_episode()
    teach(tmp_path / "demos", "--out", tmp_path / "task", "--lerobot")
    flags = [
        "--env.type=pusht",
        "--env.episode_length=25",
        "--eval.n_episodes=2",
        "--eval.batch_size=2",
    ]
    flags += [f"--policy.path={tmp_path / 'task'}", f"--output_dir={tmp_path}/out", "--seed=0"]
    actions, select = [], T2RPolicy.select_action
    with (
        mock.patch.object(sys, "argv", ["eval", *flags, "--eval.use_async_envs=false"]),
        mock.patch.object(
            T2RPolicy, "select_action", lambda *a: actions.append(select(*a)) or actions[-1]
        ),
    ):
        lerobot_eval.main()
    assert (tmp_path / "out" / "eval_info.json").exists()
    assert not np.allclose(*actions[0], atol=5)
    np.testing.assert_allclose(actions[-1], np.full((2, 2), corner), atol=15)


def test_a_correction_reaches_where_it_was_unsure(folder):
    far = (32, -32)
    assert roll_out(folder, far) == pytest.approx(np.hypot(*far))
    record("me/more", [far])
    teach("me/more", "--add_to", folder)
    assert roll_out(folder, far) < 3
