"""Collect demonstrations, meta-train, export, and test on new tasks beside the controls."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gin
import gymnasium

from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning import MAMLRegressionPolicy, MetaLearningPolicy, TaskInputGenerator
from tensor2robot.models import AdaptiveT2RModel
from tensor2robot.research import experiment, trials
from tensor2robot.research.demonstrations import collect_episodes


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
) -> experiment.Metrics:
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

    Returns:
      The rate `success`, and those of three controls in the same trials: `success_wrong_demo`,
      `success_replay` and `success_expert`.

    Raises:
      ConfigError: If the environment lacks one of those parts.
    """
    experiment.stream(subset)
    records = collect_fn(out / "demonstrations", _checked(env_cls("train")), model, seed)
    policy = policy_cls(experiment.learn(model, TaskInputGenerator(records), out, seed))
    results, filmed = trials.one_shot_trials(env_cls(subset), policy, seed, subset, num_trials)
    if filmed:
        trials.save_gif(out / f"{name}.gif", filmed)
    return experiment.summarized(results)


def _checked(env: Any) -> Any:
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
