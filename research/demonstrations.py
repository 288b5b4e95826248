"""Recording an environment's expert on training tasks, a step or an episode to a sample."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import gin
import numpy as np
import tensorflow as tf

from tensor2robot.data import EpisodeWriter
from tensor2robot.errors import DataError
from tensor2robot.research import experiment, trials
from tensor2robot.specs import ExtendedTensorSpec

_Step = TypeVar("_Step")


def make_fixed_length(
    input_list: Sequence[_Step], fixed_length: int, random: np.random.Generator | None = None
) -> list[_Step]:
    """Picks steps in order, with both ends: evenly, or one from each stretch if given `random`.

    >>> make_fixed_length("abcdefg", 4), make_fixed_length("ab", 4)
    (['a', 'c', 'e', 'g'], ['a', 'a', 'b', 'b'])

    Args:
      input_list: An episode's steps.
      fixed_length: How many to pick. A short episode's steps repeat.
      random: Draws the steps between the ends.

    Returns:
      The steps.

    Raises:
      DataError: If there are none.
    """
    if not len(input_list):
        raise DataError("make_fixed_length: expected an episode of 1 or more steps, found none")
    places = np.linspace(0, 1, fixed_length)
    if random is not None and fixed_length > 2:
        inner = fixed_length - 2
        places[1:-1] = (np.arange(inner) + random.random(inner)) / inner
    return [input_list[round(place * (len(input_list) - 1))] for place in places]


def _steps_by_key(steps: Sequence[Any]) -> dict[str, list[Any]]:
    """A step's action is the expert's `label`, if it has one."""
    values = {key: [step.obs[key] for step in steps] for key in steps[0].obs}
    return values | {"action": [step.debug.get("label", step.action) for step in steps]}


def as_sample(
    episode: trials.Played, specs: dict[str, Any], random: np.random.Generator | None = None
) -> dict[str, np.ndarray]:
    """An episode of the length, and with the keys, that those specs have."""
    steps = make_fixed_length(episode.steps, specs["action"].shape[0], random)
    values = _steps_by_key(steps) | {"success": [[float(episode.success)]] * len(steps)}
    return {key: np.array(values[key]) for key in specs}


def _demonstrate(
    env: Any, seed: int, task: int, count: int, noise: float, first: int = 0
) -> Iterator[tuple[int, trials.Played]]:
    """Yields the noisy expert's episodes of one training task, each after its seed."""
    env.reset_task(experiment.seed_of(seed, "train", task))
    for number in range(first, first + count):
        key = experiment.seed_of(seed, "train", task, 1 + number)
        yield key, trials.play(env, trials.NoisyExpert(env, noise, key), key)


@gin.configurable
def collect_tasks(
    folder: Path,
    env: Any,
    model: Any,
    seed: int,
    num_tasks: int = 1500,
    episodes_per_task: int = 3,
    noise: float = 0.15,
) -> Path:
    """Records the noisy expert, for a model whose sample is an episode of a fixed length."""
    specs = experiment.record_specs(model.sample_preprocessor)

    def samples(task: int) -> Iterator[dict[str, Any]]:
        for key, played in _demonstrate(env, seed, task, episodes_per_task, noise):
            yield as_sample(played, specs, np.random.default_rng([key, 2])) | {"task": task}

    record = specs | {"task": ExtendedTensorSpec((), tf.int64)}
    return experiment.collect(folder, record, num_tasks, samples)


def meta_example(episodes: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """One record of samples, or of their specs, that are named like "condition_ep0"."""
    return {
        f"{name}/{key}": x.replace(name=f"{name}/{x.name}")
        if isinstance(x, ExtendedTensorSpec)
        else x
        for name, sample in episodes.items()
        for key, x in sample.items()
    }


@gin.configurable
def collect_pairs(
    folder: Path,
    env: Any,
    model: Any,
    seed: int,
    demonstrator_cls: Callable[[str], Any] = gin.REQUIRED,
    num_tasks: int = 1500,
    episodes_per_task: int = 2,
    noise: float = 0.15,
) -> Path:
    """Records MetaExamples that pair each of a demonstrator's episodes with each of the robot's."""
    specs, demonstrator = (
        experiment.record_specs(model.sample_preprocessor),
        demonstrator_cls("train"),
    )

    def pairs(task: int) -> Iterator[dict[str, Any]]:
        count = episodes_per_task
        shown = [
            as_sample(e, specs) for _, e in _demonstrate(demonstrator, seed, task, count, 0, count)
        ]
        for key, played in _demonstrate(env, seed, task, count, noise):
            sample = as_sample(played, specs, np.random.default_rng([key, 2]))
            yield from (meta_example({"condition_ep0": x, "inference_ep0": sample}) for x in shown)

    record = meta_example({"condition_ep0": specs, "inference_ep0": specs})
    return experiment.collect(folder, record, num_tasks, pairs)


@gin.configurable
def collect_episodes(
    folder: Path,
    env: Any,
    model: Any,
    seed: int,
    num_tasks: int = 200,
    episodes_per_task: int = 3,
    noise: float = 0.15,
) -> Path:
    """Records the noisy expert's whole episodes, for a model whose sample is a step.

    Args:
      folder: Gets the episodes that it does not hold yet.
      env: Each key of its observations is recorded, and the expert's action as `action`.
      model: Plays no part, since any model reads episodes.
      seed: The run's.
      num_tasks: How many tasks to draw.
      episodes_per_task: Each starts anew.
      noise: The deviation of what is added to the actions taken. The recorded ones are clean.

    Returns:
      The folder.
    """
    with EpisodeWriter(folder) as writer:
        for task in experiment.progress(num_tasks, f"Collecting {folder.name}"):
            if (done := writer.num_episodes - task * episodes_per_task) < episodes_per_task:
                episodes = list(_demonstrate(env, seed, task, episodes_per_task, noise))
                for _, played in episodes[done:]:
                    writer.start_episode(f"task {task}")
                    writer.add_steps(_steps_by_key(played.steps))
                    writer.end_episode()
    return folder
