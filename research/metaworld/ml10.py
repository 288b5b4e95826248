"""ML10: learn from ten task types, and adapt to five new types from five demonstrations each."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot.data import DefaultRecordInputGenerator
from tensor2robot.meta_learning import FineTuner, MAMLModel, TaskInputGenerator
from tensor2robot.meta_learning.evaluation.baselines import (
    NEAREST_NEIGHBOR,
    PLAIN_KERNEL,
    Lookup,
    flatten_features,
)
from tensor2robot.meta_learning.evaluation.scoring import try_adapting
from tensor2robot.meta_learning.experiments import runs, trials
from tensor2robot.models import GeneralRegressionModel
from tensor2robot.research.metaworld.acting import (
    Arrays,
    BaselinePredictor,
    Fit,
    Predict,
    create_policy,
)
from tensor2robot.research.metaworld.environment import MetaWorldEnv, benchmark
from tensor2robot.research.shifts import Late
from tensor2robot.rollouts import DemonstrationPolicy
from tensor2robot.specs import ExtendedTensorSpec

Adapt = Callable[[Arrays, Arrays], Any]  # From samples to a predictor.

# Task types that are in neither half of ML10.
_VALIDATION_TYPES = (
    "window-close-v3",
    "faucet-open-v3",
    "plate-slide-v3",
    "coffee-push-v3",
    "handle-pull-v3",
)
_FEATURES = {"gripper_pose": ExtendedTensorSpec((19,), tf.float32)}
_LABELS = {"action": ExtendedTensorSpec((4,), tf.float32)}

_log = logging.getLogger(__name__)


@gin.configurable
def run_metaworld_ml10(
    out: Path,
    seed: int,
    learners: Mapping[str, Sequence[int]] = gin.REQUIRED,
    episodes_per_type: int = 40,
    noise: float = 0.2,
    num_demos: int = 5,
    learning_rates: Sequence[float] = (3e-4, 3e-3),
    fine_tuning_steps: Sequence[int] = (30, 300, 1500),
    num_trials: int = 40,
    num_validation_trials: int = 10,
    trials_per_draw: int = 5,
    subset: str = "test",
) -> runs.Metrics:
    """Returns the success rates on new task types, of meta-learning and of its baselines.

    Each takes the setting that did best on the same trials of the validation types. `success_rule`
    is nearest neighbours or kernel regression, and `success_late` is `success` when observations
    are four steps old.

    Args:
      learners: The gin scope of each `MAMLModel`'s settings, and the inner steps that it may take.
      episodes_per_type: To train on.
      noise: Added to the expert's actions in those, though not to their labels.
      num_demos: Of a new type.
      learning_rates: That Adam may take in the baselines.
      fine_tuning_steps: The numbers of steps that it may take.
      num_trials: Of each test type.
      num_validation_trials: Of each validation type, for each setting.
      trials_per_draw: How many trials share one draw of demonstrations.
    """
    task_types = {name: list(names) for name, names in benchmark().env_dict.ML10_V3.items()}
    task_types["validation"] = list(_VALIDATION_TYPES)
    records = _collect(out / "demonstrations", task_types["train"], seed, episodes_per_type, noise)
    grid = list(itertools.product(learning_rates, fine_tuning_steps))
    candidates: dict[str, Mapping[str, Adapt]] = {
        "success": {
            f"{name}, {steps} steps": adapt
            for name, counts in learners.items()
            for steps, adapt in _meta_learn(name, records, out / name, seed, counts)
        },
        "success_finetuned": _pretrain(records, out / "pretrained", seed, grid),
        "success_scratch": _pretrain(records, out / "scratch", seed, grid, max_train_steps=0),
        "success_rule": {
            n: _wrap(functools.partial(_look_up, n)) for n in (NEAREST_NEIGHBOR, PLAIN_KERNEL)
        },
    }
    validation = _Trials(task_types["validation"], seed, "validation", num_demos, trials_per_draw)
    test = _Trials(task_types[subset], seed, subset, num_demos, trials_per_draw)
    metrics = {}
    for metric, settings in candidates.items():
        scores = {}
        for setting, adapt in settings.items():
            scores[setting] = _pool_successes(validation.run(adapt, num_validation_trials))
            _log.info("%s, %s: %.2f on validation", metric, setting, np.mean(scores[setting]))
        best = max(scores, key=lambda setting: sum(scores[setting]))
        played = test.run(settings[best], num_trials, film=metric == "success")
        metrics[metric], metrics[f"validation_{metric}"] = _pool_successes(played), scores[best]
        metrics |= {
            f"{metric}_{task_type[:-3]}": _pool_successes({task_type: e})
            for task_type, e in played.items()
        }
        if metric == "success":
            metrics["success_late"] = _pool_successes(
                test.run(settings[best], num_trials, is_late=True)
            )
            scenes = [
                {"demonstration": test.demos(k, 0)[0], k: e[0]}
                for k, e in played.items()
                if e[0].frames
            ]
            trials.save_gif(out / "metaworld_ml10.gif", scenes)
    return runs.summarize_results(metrics)


def _collect(folder: Path, task_types: list[str], seed: int, count: int, noise: float) -> Path:
    environment = functools.cache(MetaWorldEnv)

    def steps(number: int) -> Iterator[dict[str, Any]]:
        env, key = environment(task_types[number // count]), runs.derive_seed(seed, "train", number)
        for step in trials.play(env, trials.NoisyExpert(env, noise, key), key).steps:
            yield {**step.obs, "action": step.debug["label"], "task": number // count}

    specs = {**_FEATURES, **_LABELS, "task": ExtendedTensorSpec((), tf.int64)}
    return runs.collect(folder, specs, count * len(task_types), steps)


def _meta_learn(
    name: str, records: Path, folder: Path, seed: int, steps: Sequence[int]
) -> Iterator[tuple[int, Adapt]]:
    """Trains a learner, and exports it once for each number of inner steps."""

    def model(**options: Any) -> MAMLModel:
        return MAMLModel(GeneralRegressionModel(_FEATURES, _LABELS), **options)

    with runs.learner_scope(name):
        runs.train(model(), TaskInputGenerator(records), folder, seed)
        models = {count: model(num_test_inner_loop_steps=count) for count in steps}
        exports = {n: runs.export(m, folder, f"export_{n}") for n, m in models.items()}
    return ((count, export.adapt) for count, export in exports.items())


def _pretrain(
    records: Path, folder: Path, seed: int, grid: list[tuple[float, int]], **settings: Any
) -> dict[str, Adapt]:
    """Trains one policy on all the types, and returns each way to fine-tune it."""
    model = GeneralRegressionModel(_FEATURES, _LABELS)
    runs.train(model, DefaultRecordInputGenerator(records), folder, seed, **settings)
    tune = FineTuner(model).fine_tune
    return {
        f"{steps} steps at {rate}": _wrap(
            functools.partial(tune, learning_rate=rate, num_steps=steps)
        )
        for rate, steps in grid
    }


def _look_up(name: str, features: Arrays, labels: Arrays) -> Predict:
    lookup = Lookup(flatten_features(features), labels)
    return lambda queries: lookup.predict(flatten_features(queries))[name]


def _wrap(fit: Fit) -> Adapt:
    return functools.partial(BaselinePredictor, fit)


class _Trials:
    """The demonstrations and layouts of some task types, the same for every learner."""

    def __init__(
        self, task_types: list[str], seed: int, subset: str, demos: int, per_draw: int
    ) -> None:
        self._envs = {task_type: MetaWorldEnv(task_type) for task_type in task_types}
        self._key = functools.partial(runs.derive_seed, seed, subset)
        self._num_demos, self._per_draw = demos, per_draw
        self.demos = functools.cache(self._demonstrate)

    def _demonstrate(self, task_type: str, draw: int) -> list[trials.Rollout]:
        env, number = self._envs[task_type], list(self._envs).index(task_type)
        keys = [self._key(number, 1, draw, demo) for demo in range(self._num_demos)]
        expert = DemonstrationPolicy(env)
        return [trials.play(env, expert, key, not draw and key == keys[0]) for key in keys]

    def run(
        self, adapt: Adapt, count: int, film: bool = False, is_late: bool = False
    ) -> dict[str, list[trials.Rollout]]:
        played: dict[str, list[trials.Rollout]] = {task_type: [] for task_type in self._envs}
        for (number, task_type), trial in itertools.product(enumerate(self._envs), range(count)):
            if trial % self._per_draw == 0:
                steps = [s for d in self.demos(task_type, trial // self._per_draw) for s in d.steps]
                features = {"gripper_pose": np.array([s.obs["gripper_pose"] for s in steps])}
                labels = {"action": np.array([s.action for s in steps])}
                predictor, has_diverged = try_adapting(adapt, features, labels)
                policy = create_policy(predictor)
            if has_diverged:
                played[task_type].append(trials.Rollout([], []))  # With no policy, it fails.
                continue
            key = self._key(number, 2, trial)
            acting = Late(policy) if is_late else policy
            is_filmed = film and trial == 0
            played[task_type].append(trials.play(self._envs[task_type], acting, key, is_filmed))
        return played


def _pool_successes(played: Mapping[str, list[trials.Rollout]]) -> list[bool]:
    return [episode.success for episodes in played.values() for episode in episodes]
