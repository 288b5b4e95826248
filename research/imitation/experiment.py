"""Collect demonstrations, meta-train, export, and test on new tasks beside the controls."""

from collections.abc import Callable, Mapping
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
    rules: Mapping[str, Any] | None = None,
    shifts: Mapping[str, Callable[[Any], Any]] | None = None,
    variants: Mapping[str, Callable[[str], gymnasium.Env]] | None = None,
    demonstrator_cls: Callable[[str], gymnasium.Env] | None = None,
    generator_cls: Callable[[Path], Any] = TaskInputGenerator,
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
      rules: More controls by name, each with `adapt(episodes)` and `sample_action`.
      shifts: By name, functions that wrap the policy, to change what it senses in trials.
      variants: By name, other environments to try the policy and the rules in.
      demonstrator_cls: Makes the environment of the trials' demonstrations, if that is another.
      generator_cls: Given the records, makes the input generator.

    Returns:
      The rate `success`, and those of three controls in the same trials: `success_wrong_demo`,
      `success_replay` and `success_expert`. Each rule, shift and variant adds `success_<name>`, and
      a rule in a variant `success_<variant>_<rule>`.

    Raises:
      ConfigError: If the environment lacks one of those parts.
    """
    experiment.stream(subset)
    records = collect_fn(out / "demonstrations", _checked(env_cls("train")), model, seed)
    policy = policy_cls(experiment.learn(model, generator_cls(records), out, seed))
    demonstrator = demonstrator_cls(subset) if demonstrator_cls else None

    def test(env: Any, controls: bool, rivals: Any) -> tuple[dict[str, list[bool]], list[Any]]:
        return trials.one_shot_trials(
            env, policy, seed, subset, num_trials, controls, rivals, demonstrator
        )

    shifted = {key: shift(policy) for key, shift in (shifts or {}).items()}
    results, filmed = test(env_cls(subset), True, {**(rules or {}), **shifted})
    for variant, create in (variants or {}).items():
        found = test(create(subset), False, rules)[0]
        results |= {key.replace("success", f"success_{variant}", 1): v for key, v in found.items()}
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
