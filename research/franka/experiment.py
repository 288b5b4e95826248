"""Leave each task out in turn, and predict its episodes from three others."""

import collections
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np

from tensor2robot.errors import check_choice
from tensor2robot.layers import PretrainedEncoder
from tensor2robot.research import experiment
from tensor2robot.research.franka import episodes, methods
from tensor2robot.research.franka.episodes import NUM_CAMERAS, NUM_DEMONSTRATIONS, Arrays, Episode
from tensor2robot.rollouts import summarize


@gin.configurable
def run_franka(
    out: Path,
    seed: int,
    folder: str | None = None,
    left_out: Sequence[str] | None = None,
    view_size: int = 4,
) -> experiment.Metrics:
    """Trains without each task, and predicts each of its episodes from three others.

    Args:
      out: The run's folder. Training resumes from what it holds.
      seed: Fixes the training, and which episodes are shown.
      folder: Has a folder for each task. None: `franka_cameras` in `$T2R_SAMPLES`.
      left_out: The tasks to leave out, one at a time. None: all of them.
      view_size: How many principal components of the cameras' features the models get.

    Returns:
      For each method, the mean distance in centimetres from the hand's position four steps on.

    Raises:
      DataError: If the recordings are missing or too few.
      ConfigError: If a task to leave out is unknown.
    """
    default = Path(os.environ.get("T2R_SAMPLES", ""), "franka_cameras")
    tasks = episodes.read_tasks(Path(folder or default).expanduser())
    names = [check_choice("run_franka.left_out", name, tasks) for name in left_out or tasks]
    views = _views(tasks)
    errors: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    pictured = {}
    for name in names:
        seen = [view for task in tasks if task != name for view in views[task]]
        project = episodes.principal_components(seen, view_size)
        samples = {
            task: [
                episode.state | {"view": project(view), "move": episode.move}
                for episode, view in zip(tasks[task], views[task], strict=True)
            ]
            for task in tasks
        }
        rng = np.random.default_rng([seed, list(tasks).index(name)])
        own = samples.pop(name)
        predictions = _predictions(own, list(samples.values()), rng, out / name, seed)
        for metric, moves in predictions.items():
            errors[metric] += map(methods.errors, moves, own)
        pictured[name] = tasks[name][0], predictions["error"][0]
    _draw(pictured, out)
    return {metric: _over_steps(values) for metric, values in errors.items()}


def _views(tasks: Mapping[str, Sequence[Episode]]) -> dict[str, list[np.ndarray]]:
    """The frozen encoder's features of all cameras, which every fold shares."""
    encoder, views = PretrainedEncoder(), collections.defaultdict(list)
    recordings = [(name, episode) for name in tasks for episode in tasks[name]]
    for number in experiment.progress(len(recordings), "Encoding the videos"):
        name, episode = recordings[number]
        features = [encoder(episode.frames(camera)) for camera in range(NUM_CAMERAS)]
        views[name].append(np.concatenate(features, -1))
    return views


def _predictions(
    own: Sequence[Arrays], others: methods.Tasks, rng: np.random.Generator, out: Path, seed: int
) -> dict[str, list[np.ndarray]]:
    """By metric, the predicted moves of each episode in `own`."""

    def three(choices: Sequence[Arrays]) -> list[Arrays]:
        return [choices[n] for n in rng.permutation(len(choices))[:NUM_DEMONSTRATIONS]]

    learner = methods.meta_learned(others, out / "learner", seed, gin.REQUIRED, gin.REQUIRED)
    tuned = methods.fine_tuned(others, out / "pretrained", seed, gin.REQUIRED, gin.REQUIRED)

    def misled(_: Sequence[Arrays], asked: Arrays) -> np.ndarray:
        return learner(three(others[int(rng.integers(len(others)))]), asked)

    by_metric: dict[str, methods.Method] = {
        "error": learner,
        "error_still": methods.still,
        "error_constant_velocity": methods.constant_velocity,
        "error_nearest_neighbor": methods.nearest_neighbor,
        "error_fine_tuned": tuned,
        "error_wrong_demos": misled,
    }
    trials = [(three([e for e in own if e is not asked]), methods.split(asked)[0]) for asked in own]
    return {metric: [method(*trial) for trial in trials] for metric, method in by_metric.items()}


def _over_steps(errors: Sequence[np.ndarray]) -> dict[str, Any]:
    """The mean over all steps. Its interval is over episodes, since their steps are alike."""
    mean, length = np.concatenate(errors).mean(), np.mean([len(steps) for steps in errors])
    return summarize(mean + (steps - mean).sum() / length for steps in errors)


def _draw(pictured: Mapping[str, tuple[Episode, np.ndarray]], out: Path) -> None:
    figure = experiment.new_figure(14, 0.5 + 2.1 * len(pictured))
    rows = figure.subplots(len(pictured), NUM_CAMERAS + 2, squeeze=False)
    for row, (name, (episode, moves)) in zip(rows, pictured.items(), strict=True):
        now, hand = len(moves) // 2, episode.hand
        for camera, plot in enumerate(row[:NUM_CAMERAS]):
            plot.imshow(episode.frames(camera)[now])
            plot.set(xticks=[], yticks=[])
        row[0].set_ylabel(name, parse_math=False)
        starts = slice(0, len(moves), episodes.HORIZON)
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
