"""Leave each of a real Franka's tasks out in turn, and predict its episodes from three others."""

import collections
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot._internal import fs
from tensor2robot.data import GeneratorInputGenerator
from tensor2robot.data.importers import read_video
from tensor2robot.errors import DataError, check_choice
from tensor2robot.layers import PretrainedEncoder
from tensor2robot.meta_learning import FineTuner, FunctionTaskInputGenerator, TaskModel
from tensor2robot.meta_learning.experiments import runs
from tensor2robot.models import GeneralRegressionModel, weighted_mean
from tensor2robot.rollouts import summarize

Arrays = dict[str, np.ndarray]

HORIZON = 4
NUM_CAMERAS = 3
NUM_DEMONSTRATIONS = 3
_PAST = 4


@dataclasses.dataclass(frozen=True)
class Episode:
    """One recording. Its samples are the steps that have `HORIZON` more after them."""

    videos: Path
    hand: np.ndarray  # [steps, 3], in centimetres.
    gripper: np.ndarray

    def frames(self, camera: int) -> np.ndarray:
        """The picture of each sample. Some videos run a frame past the states."""
        return np.array(list(read_video(self.videos / f"{camera}.mp4"))[: len(self.hand) - HORIZON])

    @property
    def move(self) -> np.ndarray:
        """The label: where the hand is after each of the next steps, from where it is now."""
        now = np.arange(len(self.hand) - HORIZON)[:, None]
        return self.hand[now + np.arange(1, HORIZON + 1)] - self.hand[now]

    @property
    def state(self) -> Arrays:
        """The features that need no camera. `velocity` ends with the latest step's."""
        now = np.arange(len(self.hand) - HORIZON)
        past = np.maximum(now[:, None] + np.arange(-_PAST, 1), 0)
        grip = self.gripper[past]
        return {
            "hand": self.hand[now],
            "velocity": np.diff(self.hand[past], axis=1),
            "gripper": np.stack([grip[:, -1], grip[:, -1] - grip[:, 0]], -1),
        }


def read_tasks(folder: Path) -> dict[str, list[Episode]]:
    """Each task's episodes."""
    tasks: dict[str, list[Episode]] = {}
    for file in sorted(folder.glob("*/annotation/*/*.json")):
        task = file.parents[2]
        states = np.array(fs.read_json(file, DataError).get("states", []), np.float32)
        if states.shape[1:] != (7,) or len(states) <= HORIZON:
            raise DataError(
                f"{file}: expected over {HORIZON} 'states' of 7 numbers, found {list(states.shape)}"
            )
        videos = task / "videos" / file.parent.name / file.stem
        tasks.setdefault(task.name, []).append(Episode(videos, 100 * states[:, :3], states[:, 6]))
    counts = {name: len(episodes) for name, episodes in tasks.items()}
    if len(counts) < 2 or min(counts.values()) <= NUM_DEMONSTRATIONS:
        raise DataError(
            f"{folder}: expected two or more tasks of over {NUM_DEMONSTRATIONS} episodes, each as "
            f"TASK/annotation/val/0000.json and TASK/videos/val/0000/0.mp4; found {counts}. Set "
            "run_franka.folder to Ctrl-World's recordings."
        )
    return tasks


def join_samples(samples: Iterable[Arrays]) -> Arrays:
    """Several episodes' samples, end to end."""
    samples = list(samples)
    return {key: np.concatenate([arrays[key] for arrays in samples]) for key in samples[0]}


def fit_projection(episodes: Sequence[np.ndarray], size: int) -> Callable[[np.ndarray], np.ndarray]:
    """The projection on the `size` directions along which rows vary most within an episode.

    Between episodes they vary mostly with the scene, which says little about the next move.
    """
    centred = np.concatenate([rows - rows.mean(0) for rows in episodes])
    directions = np.linalg.eigh(centred.T @ centred)[1][:, ::-1][:, :size]
    return lambda rows: rows @ directions


# An episode's samples have the features, and the label `move`.
Tasks = Sequence[Sequence[Arrays]]
# Takes demonstrations and an episode's features, and returns its moves.
Method = Callable[[Sequence[Arrays], Arrays], np.ndarray]


def split(samples: Arrays) -> tuple[Arrays, Arrays]:
    """The features and the labels."""
    return {key: x for key, x in samples.items() if key != "move"}, {"move": samples["move"]}


def measure_errors(predicted: np.ndarray, samples: Arrays) -> np.ndarray:
    """How far each sample's prediction is from where the hand ends up."""
    return np.linalg.norm(predicted[:, -1] - samples["move"][:, -1], axis=-1)


def still(_: Sequence[Arrays], queries: Arrays) -> np.ndarray:
    return np.zeros([len(queries["hand"]), HORIZON, 3])


def constant_velocity(_: Sequence[Arrays], queries: Arrays) -> np.ndarray:
    return queries["velocity"][:, -1:] * np.arange(1, HORIZON + 1)[:, None]


def nearest_neighbor(demonstrations: Sequence[Arrays], queries: Arrays) -> np.ndarray:
    """The move of the nearest demonstrated step. Each feature counts alike, whatever its size."""
    demos, squares = join_samples(demonstrations), 0.0
    for key, values in queries.items():
        known, rows = (x.reshape(len(x), -1) for x in (demos[key], values))
        squares += np.square(rows[:, None] - known).sum(-1) / (known.var(0).sum() + 1e-6)
    return demos["move"][np.argmin(squares, 1)]


@gin.configurable("franka_meta_learned")
def meta_learned(
    tasks: Tasks, folder: Path, seed: int, num_condition: int, num_inference: int
) -> Method:
    """Meta-trains on some steps of three episodes and some of another, and exports."""

    def task(rng: np.random.Generator, _: int) -> tuple[Arrays, Arrays]:
        episodes = tasks[int(rng.integers(len(tasks)))]
        other, *rest = (episodes[n] for n in rng.permutation(len(episodes)))
        sides = (
            _draw_samples(rng, rest[:NUM_DEMONSTRATIONS], num_condition),
            _draw_samples(rng, [other], num_inference),
        )
        return split(_rotate_task(rng, join_samples(sides)))

    model = TaskModel(_create_network(tasks), gin.REQUIRED)
    data = FunctionTaskInputGenerator(task, num_condition, num_inference)
    predictor = runs.learn(model, data, folder, seed)
    return lambda demos, queries: predictor.adapt(*split(join_samples(demos))).predict(queries)[
        "move"
    ]


@gin.configurable("franka_fine_tuned")
def fine_tuned(
    tasks: Tasks, folder: Path, seed: int, learning_rate: float, steps: Sequence[int]
) -> Method:
    """Trains one network on all tasks, and fine-tunes it for one of `steps`.

    That is the number which does best on the third demonstration, after tuning on the other two.
    """

    def samples(seed: int) -> Iterator[tuple[Arrays, Arrays]]:
        rng = np.random.default_rng(seed)
        for episodes in itertools.cycle(tasks):
            drawn = _rotate_task(rng, _draw_samples(rng, episodes, 16))
            yield from (split({key: x[n] for key, x in drawn.items()}) for n in range(16))

    model, rng = _create_network(tasks), np.random.default_rng(seed)
    # Whole episodes, since a thousand batches of single samples would take longer than training.
    model.preprocessor.fit(split(_rotate_task(rng, episode)) for task in tasks for episode in task)
    runs.train(model, GeneratorInputGenerator(samples), folder, seed)
    tuner = FineTuner(model)

    def predict(demos: Sequence[Arrays], queries: Arrays, count: int) -> np.ndarray:
        return tuner.fine_tune(*split(join_samples(demos)), learning_rate, count)(queries)["move"]

    def method(demos: Sequence[Arrays], queries: Arrays) -> np.ndarray:
        *others, last = demos
        best = min(
            steps, key=lambda n: measure_errors(predict(others, split(last)[0], n), last).mean()
        )
        return predict(demos, queries, best)

    return method


def _create_network(tasks: Tasks) -> GeneralRegressionModel:
    features, labels = (
        {k: {"shape": x.shape[1:]} for k, x in s.items()} for s in split(tasks[0][0])
    )
    return GeneralRegressionModel(features, labels, loss_function=_distance)


def _distance(labels: tf.Tensor, predictions: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
    squares = tf.reduce_sum(tf.square(predictions - labels), -1)
    return weighted_mean(tf.sqrt(squares + 1e-3), weights)


def _draw_samples(rng: np.random.Generator, episodes: Sequence[Arrays], count: int) -> Arrays:
    samples = join_samples(episodes)
    size = len(samples["move"])
    rows = rng.choice(size, count, replace=size < count)
    return {key: x[rows] for key, x in samples.items()}


def _rotate_task(rng: np.random.Generator, samples: Arrays) -> Arrays:
    """The task turned about the robot's base, and maybe mirrored, since six tasks are few."""
    angle = rng.uniform(-0.5, 0.5)
    cos, sin = np.cos(angle), np.sin(angle)
    turn = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]) * [1, rng.choice([-1, 1]), 1]
    return samples | {k: samples[k] @ turn.astype(np.float32) for k in ("hand", "velocity", "move")}


@gin.configurable
def run_franka(
    out: Path,
    seed: int,
    folder: str | None = None,
    left_out: Sequence[str] | None = None,
    view_size: int = 4,
) -> runs.Metrics:
    """Trains without each task, and predicts each of its episodes from three others.

    Args:
      folder: Has a folder for each task. None: `franka_cameras` in `$T2R_SAMPLES`.
      left_out: The tasks to leave out, one at a time. None: all of them.
      view_size: How many principal components of the cameras' features the models get.
    """
    default = Path(os.environ.get("T2R_SAMPLES", ""), "franka_cameras")
    tasks = read_tasks(Path(folder or default).expanduser())
    names = [check_choice("run_franka.left_out", name, tasks) for name in left_out or tasks]
    views = _encode_views(tasks)
    errors: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    pictured = {}
    for name in names:
        seen = [view for task in tasks if task != name for view in views[task]]
        project = fit_projection(seen, view_size)
        samples = {
            task: [
                episode.state | {"view": project(view), "move": episode.move}
                for episode, view in zip(tasks[task], views[task], strict=True)
            ]
            for task in tasks
        }
        rng = np.random.default_rng([seed, list(tasks).index(name)])
        own = samples.pop(name)
        predictions = _predict_moves(own, list(samples.values()), rng, out / name, seed)
        for metric, moves in predictions.items():
            errors[metric] += map(measure_errors, moves, own)
        pictured[name] = tasks[name][0], predictions["error"][0]
    _draw(pictured, out)
    return {metric: _summarize_over_steps(values) for metric, values in errors.items()}


def _encode_views(tasks: Mapping[str, Sequence[Episode]]) -> dict[str, list[np.ndarray]]:
    """The frozen encoder's features of all cameras, which every fold shares."""
    encoder, views = PretrainedEncoder(), collections.defaultdict(list)
    recordings = [(name, episode) for name in tasks for episode in tasks[name]]
    for number in runs.progress(len(recordings), "Encoding the videos"):
        name, episode = recordings[number]
        features = [encoder(episode.frames(camera)) for camera in range(NUM_CAMERAS)]
        views[name].append(np.concatenate(features, -1))
    return views


def _predict_moves(
    own: Sequence[Arrays], others: Tasks, rng: np.random.Generator, out: Path, seed: int
) -> dict[str, list[np.ndarray]]:
    """By metric, the predicted moves of each episode in `own`."""

    def draw_demos(choices: Sequence[Arrays]) -> list[Arrays]:
        return [choices[n] for n in rng.permutation(len(choices))[:NUM_DEMONSTRATIONS]]

    learner = meta_learned(others, out / "learner", seed, gin.REQUIRED, gin.REQUIRED)
    tuned = fine_tuned(others, out / "pretrained", seed, gin.REQUIRED, gin.REQUIRED)

    def adapt_to_wrong_task(_: Sequence[Arrays], queries: Arrays) -> np.ndarray:
        return learner(draw_demos(others[int(rng.integers(len(others)))]), queries)

    by_metric: dict[str, Method] = {
        "error": learner,
        "error_still": still,
        "error_constant_velocity": constant_velocity,
        "error_nearest_neighbor": nearest_neighbor,
        "error_fine_tuned": tuned,
        "error_wrong_demos": adapt_to_wrong_task,
    }
    trials = [
        (draw_demos([e for e in own if e is not queries]), split(queries)[0]) for queries in own
    ]
    return {metric: [method(*trial) for trial in trials] for metric, method in by_metric.items()}


def _summarize_over_steps(errors: Sequence[np.ndarray]) -> dict[str, Any]:
    """The mean over all steps. Its interval is over episodes, since their steps are alike."""
    mean, length = np.concatenate(errors).mean(), np.mean([len(steps) for steps in errors])
    return summarize(mean + (steps - mean).sum() / length for steps in errors)


def _draw(pictured: Mapping[str, tuple[Episode, np.ndarray]], out: Path) -> None:
    figure = runs.create_figure(14, 0.5 + 2.1 * len(pictured))
    rows = figure.subplots(len(pictured), NUM_CAMERAS + 2, squeeze=False)
    for row, (name, (episode, moves)) in zip(rows, pictured.items(), strict=True):
        now, hand = len(moves) // 2, episode.hand
        for camera, plot in enumerate(row[:NUM_CAMERAS]):
            plot.imshow(episode.frames(camera)[now])
            plot.set(xticks=[], yticks=[])
        row[0].set_ylabel(name, parse_math=False)
        starts = slice(0, len(moves), HORIZON)
        paths = hand[starts, None] + np.pad(moves[starts], [(0, 0), (1, 0), (0, 0)])
        for plot, up in zip(row[NUM_CAMERAS:], (0, 2), strict=True):
            plot.plot(hand[:, 1], hand[:, up], color="0.75", linewidth=3, label="the true path")
            lines = plot.plot(paths[..., 1].T, paths[..., up].T, color="C3", linewidth=1)
            lines[0].set_label("the next four steps, predicted from every fourth")
            plot.plot(hand[now, 1], hand[now, up], "ko", label="the moment of the frames")
            plot.set(xlabel="y (cm)", ylabel=f"{'xyz'[up]} (cm)")
            plot.set_aspect("equal", "datalim")
    labelled = rows[0, -1].get_legend_handles_labels()
    figure.legend(*labelled, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(out / "franka.png")
