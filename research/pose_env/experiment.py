"""Collect demonstrations, meta-train, export, and test the export on tasks that it never saw."""

from pathlib import Path
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot.data import RecordWriter
from tensor2robot.meta_learning import TaskInputGenerator
from tensor2robot.meta_learning.experiments import runs
from tensor2robot.meta_learning.experiments.runs import create_figure
from tensor2robot.research.pose_env.environment import RADIUS, PoseToyEnv
from tensor2robot.research.pose_env.models import IMAGE, REWARD, PoseEnvRegressionModelMAML
from tensor2robot.research.simulation import RayCamera
from tensor2robot.rollouts import summarize
from tensor2robot.specs import ExtendedTensorSpec

_YELLOW = np.array([255, 217, 26])
_STRETCH_PENALTY = 0.01  # Chosen on validation tasks.


def add_mean_residual(answers: np.ndarray, demo_poses: np.ndarray) -> np.ndarray:
    """Shifts the [tasks, scenes, 2] `answers` after the demonstrations by their mean error."""
    count = demo_poses.shape[1]
    return answers[:, count:] + (demo_poses - answers[:, :count]).mean(1, keepdims=True)


def calibrate(images: np.ndarray, demo_poses: np.ndarray) -> np.ndarray:
    """Finds the ball by its colour, and fits a map from the table to the `demo_poses` answers.

    It knows the average camera. The map turns, scales and shifts, and a penalty keeps it from
    stretching further than the demonstrations bear out.
    """
    weights = (np.abs(images - _YELLOW).max(-1) < 20) + 1e-9
    table = RayCamera().on_plane(RADIUS) @ [1, 1j]
    places = (weights * table).sum((-2, -1)) / weights.sum((-2, -1))
    terms, count = np.stack([np.ones_like(places), places, places.conj()], -1), demo_poses.shape[1]
    across = terms[:, :count].conj().swapaxes(1, 2)
    gram = across @ terms[:, :count] + np.diag([0, 1e-9, _STRETCH_PENALTY])
    answers = terms[:, count:] @ np.linalg.solve(gram, across @ demo_poses @ [[1], [1j]])
    return np.concatenate([answers.real, answers.imag], -1)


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
        for task in runs.progress(tasks, "Collecting"):
            key = runs.derive_seed(seed, "train", task)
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
) -> runs.Metrics:
    """Meta-trains the pose model, and tests its export on new cameras and frames.

    Args:
      num_train_tasks: To record.
      samples_per_task: In each of those.
      num_test_tasks: Each counts once, as the mean of its scenes.
      num_demos: What each test task adapts on.
      num_trials: The scenes of each test task.
    """
    env, records = PoseToyEnv(), out / "demonstrations.tfrecord"
    if not records.exists():
        _collect(env, records, seed, num_train_tasks, samples_per_task)
    predictor = runs.learn(PoseEnvRegressionModelMAML(), TaskInputGenerator(records), out, seed)

    keys = [runs.derive_seed(seed, subset, task) for task in range(num_test_tasks)]

    def scenes(env: PoseToyEnv) -> tuple[np.ndarray, ...]:
        tasks = [_demonstrate(env, key, num_demos + num_trials) for key in keys]
        return tuple(np.array(part) for part in zip(*tasks, strict=True))

    images, poses = scenes(env)
    demo_poses, truth = poses[:, :num_demos], poses[:, num_demos:]
    # The light dims after the demonstrations.
    dimmed = scenes(PoseToyEnv(light=_DIM))[0]

    def adapted(task: int) -> Any:
        labels = {"target_pose": demo_poses[task], "reward": np.zeros((num_demos, 1))}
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
        "error_mean_residual": add_mean_residual(unadapted, demo_poses),
        "error_calibration_rule": calibrate(images, demo_poses),
        "error_dim_light": answers(policies, dimmed[:, num_demos:]),
    }
    _draw(images[:, :num_demos], truth, found["error_no_demos"], found["error_adapted"], out)
    return {k: summarize(np.linalg.norm(v - truth, axis=-1).mean(1)) for k, v in found.items()}


def _draw(
    demos: np.ndarray, truth: np.ndarray, before: np.ndarray, after: np.ndarray, out: Path
) -> None:
    """Shows the first test tasks: their demonstrations above, and the policy's answers below."""
    columns = min(3, len(truth))
    figure = create_figure(3.4 * columns, 3.9)
    axes = figure.subplots(2, columns, squeeze=False, height_ratios=[1, 2.8])
    for task, (strip, table) in enumerate(axes.T):
        strip.imshow(np.hstack(list(demos[task])), interpolation="nearest")
        strip.set_title(f"Unseen task {task + 1}: {len(demos[task])} demonstrations", fontsize=10)
        strip.set_axis_off()
        for start, end in zip(before[task], after[task], strict=True):
            table.plot(*np.transpose([start, end]), color="0.8", linewidth=1, zorder=0)
        table.scatter(*truth[task].T, 130, "gold", edgecolors="darkgoldenrod", label="target")
        table.scatter(*before[task].T, 30, "tab:red", marker="x", label="before adapting")
        table.scatter(*after[task].T, 18, "tab:blue", label="after adapting")
        table.set(xlim=(-1.2, 1.2), ylim=(-0.95, 0.95), aspect="equal", xlabel="x (m)")
        table.tick_params(labelsize=8, labelleft=task == 0)
    axes[1, 0].set_ylabel("y (m)")
    labelled = axes[1, 0].get_legend_handles_labels()
    figure.legend(*labelled, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(out / "pose_env.png")
