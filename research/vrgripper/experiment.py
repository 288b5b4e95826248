"""One-shot imitation: collect demonstrations, meta-train, export, and test on unseen objects."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot.meta_learning import FixedLengthSequentialRegressionPolicy, TaskInputGenerator
from tensor2robot.research import experiment, trials
from tensor2robot.research.vrgripper.environment import PushEnv
from tensor2robot.research.vrgripper.episodes import make_fixed_length
from tensor2robot.rollouts import summarize
from tensor2robot.specs import ExtendedTensorSpec


def as_sample(
    episode: trials.Played, specs: dict[str, Any], random: np.random.Generator | None = None
) -> dict[str, np.ndarray]:
    """An episode in those specs. A step's action is the expert's `label`, if it has one."""
    steps = make_fixed_length(episode.steps, specs["action"].shape[0], random)
    values = {key: [step.obs[key] for step in steps] for key in steps[0].obs}
    values["action"] = [step.debug.get("label", step.action) for step in steps]
    values["success"] = [[float(episode.success)]] * len(steps)
    return {key: np.array(values[key]) for key in specs}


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
    """Records the noisy expert on training tasks."""
    specs = experiment.record_specs(model.sample_preprocessor)

    def episodes(task: int) -> Iterator[dict[str, Any]]:
        env.reset_task(experiment.seed_of(seed, "train", task))
        for number in range(episodes_per_task):
            key = experiment.seed_of(seed, "train", task, 1 + number)
            played = trials.play(env, trials.NoisyExpert(env, noise, key), key)
            yield as_sample(played, specs, np.random.default_rng([key, 2])) | {"task": task}

    record = specs | {"task": ExtendedTensorSpec((), tf.int64)}
    return experiment.collect(folder, record, num_tasks, episodes)


@gin.configurable
def run_one_shot(
    name: str,
    out: Path,
    seed: int,
    model: Any = gin.REQUIRED,
    num_trials: int = 200,
    subset: str = "test",
) -> experiment.Metrics:
    """Returns the success rate of `model` on `PushEnv`, beside its controls.

    Each trial is a task of its own. To tune settings, use the `subset` "validation".
    """
    records = collect_tasks(out / "demonstrations", PushEnv("train"), model, seed)
    experiment.train(model, TaskInputGenerator(records), out, seed)
    policy = FixedLengthSequentialRegressionPolicy(experiment.exported(model, out))
    results, filmed = trials.one_shot_trials(PushEnv(subset), policy, seed, subset, num_trials)
    trials.save_gif(out / f"{name}.gif", filmed)
    return {metric: summarize(values) for metric, values in results.items()}


def run_mil(out: Path, seed: int) -> experiment.Metrics:
    """`run_one_shot`, as `configs/mil.gin` sets it up."""
    return run_one_shot("mil", out, seed)


def run_daml(out: Path, seed: int) -> experiment.Metrics:
    """`run_one_shot`, as `configs/daml.gin` sets it up."""
    return run_one_shot("daml", out, seed)


def run_tec(out: Path, seed: int) -> experiment.Metrics:
    """`run_one_shot`, as `configs/tec.gin` sets it up."""
    return run_one_shot("tec", out, seed)
