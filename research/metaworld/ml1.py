"""ML1: reach, push and pick-place, with a goal that only the demonstration shows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gin

from tensor2robot.meta_learning import FixedLengthSequentialRegressionPolicy, TaskInputGenerator
from tensor2robot.research import experiment, trials
from tensor2robot.research.demonstrations import collect_tasks
from tensor2robot.research.metaworld.environment import MetaWorldEnv, benchmark
from tensor2robot.research.metaworld.rules import GoalRule
from tensor2robot.research.shifts import Late
from tensor2robot.rollouts import summarize


@gin.configurable
def run_metaworld_ml1(
    out: Path,
    seed: int,
    learners: Mapping[str, Any] = gin.REQUIRED,
    kinds: Sequence[str] = ("reach-v3", "push-v3", "pick-place-v3"),
    num_trials: int = 70,
    num_validation_trials: int = 30,
    subset: str = "test",
) -> experiment.Metrics:
    """Returns each learner's success rates over all `kinds`, which each have a policy of their own.

    The metrics without a learner's name are those of the one that did best on validation goals.
    `success_goal_rule` is a hand-written controller's, and `success_late` the learner's when its
    observations are four steps old.

    Args:
      out: The run's folder.
      seed: Also the benchmark's, which draws 50 training and 50 test goals. The validation goals
        are the training goals of `seed` + 2, since those of `seed` + 1 are the test goals.
      learners: A function that makes a model, for each name.
      kinds: Of task.
      num_trials: For each kind.
      num_validation_trials: Likewise.
      subset: "test", or "validation" to tune settings.
    """
    results: dict[str, dict[str, list[bool]]] = {name: {} for name in learners}
    filmed: dict[str, list[Any]] = {name: [] for name in learners}
    validated: dict[str, list[bool]] = {name: [] for name in learners}
    for kind in kinds:
        envs = _environments(kind, seed)
        for name, create in learners.items():
            model, folder = create(), out / kind / name
            records = collect_tasks(out / kind / "demonstrations", envs["train"], model, seed)
            experiment.train(model, TaskInputGenerator(records), folder, seed)
            policy = FixedLengthSequentialRegressionPolicy(experiment.exported(model, folder))
            validated[name] += trials.one_shot_trials(
                envs["validation"], policy, seed, "validation", num_validation_trials, False
            )[0]["success"]
            rivals = {"goal_rule": GoalRule(), "late": Late(policy)}
            found, scenes = trials.one_shot_trials(
                envs[subset], policy, seed, subset, num_trials, rivals=rivals
            )
            filmed[name] += scenes[:2]
            for metric, values in (found | {f"success_{kind[:-3]}": found["success"]}).items():
                results[name].setdefault(metric, []).extend(values)
    best = max(learners, key=lambda name: sum(validated[name]))
    trials.save_gif(out / "metaworld_ml1.gif", filmed[best])
    metrics = dict(results[best])
    for name in learners:
        metrics |= {f"{metric}_{name}": values for metric, values in results[name].items()}
        metrics[f"validation_success_{name}"] = validated[name]
    return {metric: summarize(values) for metric, values in metrics.items()}


def _environments(kind: str, seed: int) -> dict[str, MetaWorldEnv]:
    ours, other = (benchmark().ML1(kind, seed=number) for number in (seed, seed + 2))
    goals = {"train": ours.train_tasks, "validation": other.train_tasks, "test": ours.test_tasks}
    return {subset: MetaWorldEnv(kind, tasks) for subset, tasks in goals.items()}
