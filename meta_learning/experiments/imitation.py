"""An imitation experiment: record an expert, meta-train, export, and try new tasks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import gin
import gymnasium
import numpy as np
import tensorflow as tf

from tensor2robot.data import EpisodeWriter
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.meta_learning import MAMLRegressionPolicy, MetaLearningPolicy, TaskInputGenerator
from tensor2robot.meta_learning.experiments import runs, trials
from tensor2robot.models import AdaptiveT2RModel
from tensor2robot.specs import ExtendedTensorSpec

_Step = TypeVar("_Step")


def make_fixed_length(
    input_list: Sequence[_Step], fixed_length: int, random: np.random.Generator | None = None
) -> list[_Step]:
    """Picks steps in order, with both ends: evenly, or one from each stretch if given `random`.

    >>> make_fixed_length("abcdefg", 4), make_fixed_length("ab", 4)
    (['a', 'c', 'e', 'g'], ['a', 'a', 'b', 'b'])
    """
    if not len(input_list):
        raise DataError("make_fixed_length: expected an episode of 1 or more steps, found none")
    places = np.linspace(0, 1, fixed_length)
    if random is not None and fixed_length > 2:
        inner = fixed_length - 2
        places[1:-1] = (np.arange(inner) + random.random(inner)) / inner
    return [input_list[round(place * (len(input_list) - 1))] for place in places]


def _group_by_key(steps: Sequence[Any]) -> dict[str, list[Any]]:
    """A step's action is the expert's `label`, if it has one."""
    values = {key: [step.obs[key] for step in steps] for key in steps[0].obs}
    return values | {"action": [step.debug.get("label", step.action) for step in steps]}


def to_sample(
    episode: trials.Rollout, specs: dict[str, Any], random: np.random.Generator | None = None
) -> dict[str, np.ndarray]:
    """An episode of the length, and with the keys, that those specs have."""
    steps = make_fixed_length(episode.steps, specs["action"].shape[0], random)
    values = _group_by_key(steps) | {"success": [[float(episode.success)]] * len(steps)}
    return {key: np.array(values[key]) for key in specs}


def _demonstrate(
    env: Any, seed: int, task: int, count: int, noise: float, first: int = 0
) -> Iterator[tuple[int, trials.Rollout]]:
    """Yields the noisy expert's episodes of one training task, each after its seed."""
    env.reset_task(runs.derive_seed(seed, "train", task))
    for number in range(first, first + count):
        key = runs.derive_seed(seed, "train", task, 1 + number)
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
    specs = runs.get_record_specs(model.sample_preprocessor)

    def samples(task: int) -> Iterator[dict[str, Any]]:
        for key, played in _demonstrate(env, seed, task, episodes_per_task, noise):
            yield to_sample(played, specs, np.random.default_rng([key, 2])) | {"task": task}

    record = specs | {"task": ExtendedTensorSpec((), tf.int64)}
    return runs.collect(folder, record, num_tasks, samples)


def make_meta_record(episodes: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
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
    specs = runs.get_record_specs(model.sample_preprocessor)
    demonstrator = demonstrator_cls("train")

    def pairs(task: int) -> Iterator[dict[str, Any]]:
        count = episodes_per_task
        demos = [
            to_sample(e, specs) for _, e in _demonstrate(demonstrator, seed, task, count, 0, count)
        ]
        for key, played in _demonstrate(env, seed, task, count, noise):
            sample = to_sample(played, specs, np.random.default_rng([key, 2]))
            yield from (
                make_meta_record({"condition_ep0": x, "inference_ep0": sample}) for x in demos
            )

    record = make_meta_record({"condition_ep0": specs, "inference_ep0": specs})
    return runs.collect(folder, record, num_tasks, pairs)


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

    The folder gets the episodes that it lacks: each key of the observations, and the expert's own
    `action`. `noise` is the deviation of what is added to the actions that are played.
    """
    with EpisodeWriter(folder) as writer:
        for task in runs.progress(num_tasks, f"Collecting {folder.name}"):
            if (done := writer.num_episodes - task * episodes_per_task) < episodes_per_task:
                episodes = list(_demonstrate(env, seed, task, episodes_per_task, noise))
                for _, played in episodes[done:]:
                    writer.start_episode(f"task {task}")
                    writer.add_steps(_group_by_key(played.steps))
                    writer.end_episode()
    return folder


@gin.configurable
def run_imitation(
    out: Path,
    seed: int,
    name: str = "imitation",
    env_cls: Callable[[str], gymnasium.Env] = gin.REQUIRED,
    model: AdaptiveT2RModel = gin.REQUIRED,
    num_trials: int = 200,
    subset: str = "test",
    collect_fn: Callable[[Path, Any, Any, int], Path] = collect_episodes,
    policy_cls: Callable[..., MetaLearningPolicy] = MAMLRegressionPolicy,
    rules: Mapping[str, Any] | None = None,
    shifts: Mapping[str, Callable[[Any], Any]] | None = None,
    variants: Mapping[str, Callable[[str], gymnasium.Env]] | None = None,
    demonstrator_cls: Callable[[str], gymnasium.Env] | None = None,
    generator_cls: Callable[[Path], Any] = TaskInputGenerator,
) -> runs.Metrics:
    """Meta-trains on an environment's expert, and tries new tasks after one demonstration each.

    Args:
      out: The run's folder. What it holds already is not made again.
      seed: Fixes the tasks, the episodes and training.
      name: Of the GIF.
      env_cls: Given "train" or `subset`, makes a Gymnasium environment with dict observations,
        `reset_task(seed)`, `get_demonstration()` for the expert's next action, and `success` in
        each step's `info`. If its `render_mode` is "rgb_array", some trials are filmed.
      model: Any model that adapts. Its features are keys of the observation, its label `action`.
      num_trials: Each is a task of its own.
      subset: "test", or "validation" to tune settings.
      collect_fn: Given a folder, the environment, the model and the seed, records the tasks.
      policy_cls: Given the export's predictor, makes the policy.
      rules: More baselines by name, each with `adapt(episodes)` and `sample_action`.
      shifts: By name, functions that wrap the policy, to change what it senses in trials.
      variants: By name, other environments to try the policy and those baselines in.
      demonstrator_cls: Makes the environment of the trials' demonstrations, if that is another.
      generator_cls: Given the records, makes the input generator.

    Returns:
      The rate `success`, and those of three baselines in the same trials: `success_wrong_demo`,
      `success_replay` and `success_expert`. Each of `rules`, `shifts` and `variants` adds
      `success_<name>`, and a baseline in a variant `success_<variant>_<name>`.
    """
    runs.get_stream(subset)
    records = collect_fn(out / "demonstrations", _check_env(env_cls("train")), model, seed)
    policy = policy_cls(runs.learn(model, generator_cls(records), out, seed))
    demonstrator = demonstrator_cls(subset) if demonstrator_cls else None

    def test(
        env: Any, with_baselines: bool, others: Any
    ) -> tuple[dict[str, list[bool]], list[Any]]:
        return trials.run_one_shot_trials(
            env, policy, seed, subset, num_trials, with_baselines, others, demonstrator
        )

    shifted = {key: shift(policy) for key, shift in (shifts or {}).items()}
    results, filmed = test(env_cls(subset), True, {**(rules or {}), **shifted})
    for variant, create in (variants or {}).items():
        found = test(create(subset), False, rules)[0]
        results |= {key.replace("success", f"success_{variant}", 1): v for key, v in found.items()}
    if filmed:
        trials.save_gif(out / f"{name}.gif", filmed)
    return runs.summarize_results(results)


def _check_env(env: Any) -> Any:
    """Finds before training what would spoil the trials after it."""
    where = f"run_imitation.env_cls: expected {type(env).__name__}"
    for method in ("reset_task", "get_demonstration"):
        if not hasattr(env, method):
            raise ConfigError(f"{where} to have the method {method}, found none")
    env.reset_task(0)
    env.reset(seed=0)
    observation, *_, info = env.step(env.get_demonstration())
    if not isinstance(observation, dict):
        raise ConfigError(f"{where} to observe a dict, found {type(observation).__name__}")
    if "success" not in info:
        raise ConfigError(f"{where} to put 'success' in each step's info, found {sorted(info)}")
    return env
