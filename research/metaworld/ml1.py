"""ML1: reach, push and pick-place, with a goal that only the demonstration shows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np

from tensor2robot.meta_learning import FixedLengthSequentialRegressionPolicy, TaskInputGenerator
from tensor2robot.meta_learning.experiments import runs, trials
from tensor2robot.meta_learning.experiments.imitation import collect_tasks
from tensor2robot.research.metaworld.acting import hold_still
from tensor2robot.research.metaworld.environment import MetaWorldEnv, benchmark
from tensor2robot.research.shifts import Late

_HAND, _OBJECT = slice(0, 3), slice(4, 7)
_SHORT = 0.45  # A demonstration ends about this many decimetres short of its goal.


class GoalBaseline:
    """Takes the hand, or the object if that moved, a little past where it ended before."""

    def adapt(self, episodes: Sequence[Sequence[Any]]) -> None:
        """Takes one demonstration's steps."""
        states = np.array([step.next_obs["gripper_pose"] for step in episodes[0]])
        self._carries = np.linalg.norm(states[-1, _OBJECT] - states[0, _OBJECT]) > 0.4
        path = states[-4:, _OBJECT if self._carries else _HAND]
        heading = path[-1] - path[0]
        self._goal = path[-1] + _SHORT * heading / (np.linalg.norm(heading) + 1e-9)

    def reset(self) -> None:
        self._steps_closed = 0

    def sample_action(self, observation: Any, explore_prob: Any = None) -> tuple[Any, Any]:
        hand, thing = (observation["gripper_pose"][part] for part in (_HAND, _OBJECT))
        way = thing + np.array([-0.05, 0, 0]) - hand
        if not self._carries:
            way = self._goal - hand
        elif self._steps_closed or np.linalg.norm(way) < 0.4:
            self._steps_closed += 1
            way = self._goal - thing if self._steps_closed > 10 else way
        elif np.linalg.norm(way[:2]) > 0.2:
            way[2] += 1
        return np.r_[np.clip(way, -1, 1), float(self._steps_closed > 0)], None


@gin.configurable
def run_metaworld_ml1(
    out: Path,
    seed: int,
    learners: Mapping[str, Any] = gin.REQUIRED,
    task_types: Sequence[str] = ("reach-v3", "push-v3", "pick-place-v3"),
    num_trials: int = 70,
    num_validation_trials: int = 30,
    subset: str = "test",
) -> runs.Metrics:
    """Returns each learner's success rates over all `task_types`. Each type has its own policy.

    The metrics without a learner's name are those of the one that did best on validation goals.
    `success_goal_rule` is a hand-written controller's, and `success_late` the learner's when its
    observations are four steps old.

    Args:
      seed: Also the benchmark's, which draws 50 training and 50 test goals. The validation goals
        are the training goals of `seed` + 2, since those of `seed` + 1 are the test goals.
      learners: A function that makes a model, for each name.
      num_trials: For each type.
      num_validation_trials: For each type and learner.
    """
    results: dict[str, dict[str, list[bool]]] = {name: {} for name in learners}
    filmed: dict[str, list[Any]] = {name: [] for name in learners}
    validated: dict[str, list[bool]] = {name: [] for name in learners}
    for task_type in task_types:
        envs = _create_environments(task_type, seed)
        for name, create in learners.items():
            model, folder = create(), out / task_type / name
            records = collect_tasks(out / task_type / "demonstrations", envs["train"], model, seed)
            runs.train(model, TaskInputGenerator(records), folder, seed)
            policy = FixedLengthSequentialRegressionPolicy(
                runs.export(model, folder), hold=hold_still
            )
            validated[name] += trials.run_one_shot_trials(
                envs["validation"], policy, seed, "validation", num_validation_trials, False
            )[0]["success"]
            others = {"goal_rule": GoalBaseline(), "late": Late(policy)}
            found, scenes = trials.run_one_shot_trials(
                envs[subset], policy, seed, subset, num_trials, other_policies=others
            )
            filmed[name] += scenes[:2]
            for metric, values in (found | {f"success_{task_type[:-3]}": found["success"]}).items():
                results[name].setdefault(metric, []).extend(values)
    best = max(learners, key=lambda name: sum(validated[name]))
    trials.save_gif(out / "metaworld_ml1.gif", filmed[best])
    metrics = dict(results[best])
    for name in learners:
        metrics |= {f"{metric}_{name}": values for metric, values in results[name].items()}
        metrics[f"validation_success_{name}"] = validated[name]
    return runs.summarize_results(metrics)


def _create_environments(task_type: str, seed: int) -> dict[str, MetaWorldEnv]:
    ours, other = (benchmark().ML1(task_type, seed=number) for number in (seed, seed + 2))
    goals = {"train": ours.train_tasks, "validation": other.train_tasks, "test": ours.test_tasks}
    return {subset: MetaWorldEnv(task_type, tasks) for subset, tasks in goals.items()}
