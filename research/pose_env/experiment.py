"""Collect demonstrations, meta-train, export, and test the export on tasks that it never saw."""

from pathlib import Path
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot.data import RecordWriter
from tensor2robot.meta_learning import TaskInputGenerator
from tensor2robot.research import experiment
from tensor2robot.research.pose_env import rules
from tensor2robot.research.pose_env.environment import PoseToyEnv
from tensor2robot.research.pose_env.models import IMAGE, REWARD, PoseEnvRegressionModelMAML
from tensor2robot.research.pose_env.picture import draw
from tensor2robot.rollouts import summarize
from tensor2robot.specs import ExtendedTensorSpec

_DIM = 0.7
_RECORD = {
    "state": IMAGE,
    "target_pose": ExtendedTensorSpec((2,), tf.float32),
    "reward": REWARD,
    "task": ExtendedTensorSpec((), tf.int64),
}


def _demonstrate(env: PoseToyEnv, seed: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The images and right answers of `count` episodes of the task that `seed` names."""
    env.reset_task(seed)
    images, poses = zip(
        *((env.reset()[0], env.get_demonstration()) for _ in range(count)), strict=True
    )
    return np.array(images), np.array(poses)


def _collect(env: PoseToyEnv, path: Path, seed: int, tasks: int, per_task: int) -> None:
    with RecordWriter(path, _RECORD) as writer:
        for task in experiment.progress(tasks, "Collecting"):
            key = experiment.seed_of(seed, "train", task)
            for image, pose in zip(*_demonstrate(env, key, per_task), strict=True):
                writer.write({"state": image, "target_pose": pose, "reward": [0.0], "task": task})


@gin.configurable
def run_pose_env(
    out: Path,
    seed: int,
    num_train_tasks: int = 600,
    samples_per_task: int = 8,
    num_test_tasks: int = 200,
    num_demos: int = 4,
    num_trials: int = 8,
    subset: str = "test",
) -> experiment.Metrics:
    """Meta-trains the pose model, and tests its export on new cameras and frames.

    Args:
      out: The run's folder. What it holds already is not made again.
      seed: Fixes the data, the training and the trials.
      num_train_tasks: To record.
      samples_per_task: In each of those.
      num_test_tasks: Each counts once, as the mean of its scenes.
      num_demos: What each test task adapts on.
      num_trials: The scenes of each test task.
      subset: "test", or "validation" to tune settings.

    Returns:
      The mean distance, in metres, with no, the right, and another task's demonstrations; that of
      two rules; and the adapted policy's in light 30% dimmer than it ever saw.
    """
    env, records = PoseToyEnv(), out / "demonstrations.tfrecord"
    if not records.exists():
        _collect(env, records, seed, num_train_tasks, samples_per_task)
    predictor = experiment.learn(
        PoseEnvRegressionModelMAML(), TaskInputGenerator(records), out, seed
    )

    keys = [experiment.seed_of(seed, subset, task) for task in range(num_test_tasks)]

    def scenes(env: PoseToyEnv) -> tuple[np.ndarray, ...]:
        tasks = [_demonstrate(env, key, num_demos + num_trials) for key in keys]
        return tuple(np.array(part) for part in zip(*tasks, strict=True))

    images, poses = scenes(env)
    shown, truth = poses[:, :num_demos], poses[:, num_demos:]
    # The light dims after the demonstrations.
    dimmed = scenes(PoseToyEnv(light=_DIM))[0]

    def adapted(task: int) -> Any:
        labels = {"target_pose": shown[task], "reward": np.zeros((num_demos, 1))}
        return predictor.adapt({"state": images[task, :num_demos]}, labels)

    def answers(policies: list[Any], pictures: np.ndarray) -> np.ndarray:
        pairs = zip(policies, pictures, strict=True)
        return np.array([policy.predict({"state": x})["inference_output"] for policy, x in pairs])

    policies = [adapted(task) for task in range(num_test_tasks)]
    unadapted = answers([predictor.adapt()] * num_test_tasks, images)
    found = {
        "error_no_demos": unadapted[:, num_demos:],
        "error_adapted": answers(policies, images[:, num_demos:]),
        "error_wrong_demos": answers(policies[1:] + policies[:1], images[:, num_demos:]),
        "error_mean_residual": rules.with_mean_residual(unadapted, shown),
        "error_calibration_rule": rules.calibrated(images, shown),
        "error_dim_light": answers(policies, dimmed[:, num_demos:]),
    }
    draw(images[:, :num_demos], truth, found["error_no_demos"], found["error_adapted"], out)
    return {k: summarize(np.linalg.norm(v - truth, axis=-1).mean(1)) for k, v in found.items()}
