"""ML10: learn from ten kinds of task, and adapt to five new kinds from five demonstrations each."""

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
from tensor2robot.meta_learning.evaluation.lookup_controls import (
    NEAREST_NEIGHBOR,
    PLAIN_KERNEL,
    Lookup,
    comparable,
)
from tensor2robot.models import GeneralRegressionModel
from tensor2robot.research import experiment, trials
from tensor2robot.research.metaworld.environment import MetaWorldEnv, benchmark
from tensor2robot.research.shifts import Late
from tensor2robot.rollouts import DemonstrationPolicy, summarize
from tensor2robot.specs import ExtendedTensorSpec

Arrays = dict[str, np.ndarray]
Adapt = Callable[[Arrays, Arrays], Callable[[Arrays], Mapping[str, np.ndarray]]]

# Kinds of Meta-World's that are in neither half of ML10.
_VALIDATION_KINDS = (
    "window-close-v3",
    "faucet-open-v3",
    "plate-slide-v3",
    "coffee-push-v3",
    "handle-pull-v3",
)
_FEATURES = {"gripper_pose": ExtendedTensorSpec((19,), tf.float32)}
_LABELS = {"action": ExtendedTensorSpec((4,), tf.float32)}

_log = logging.getLogger("tensor2robot")


@gin.configurable
def run_metaworld_ml10(
    out: Path,
    seed: int,
    learners: Mapping[str, Sequence[int]] = gin.REQUIRED,
    episodes_per_kind: int = 40,
    noise: float = 0.2,
    num_demos: int = 5,
    learning_rates: Sequence[float] = (3e-4, 3e-3),
    fine_tuning_steps: Sequence[int] = (30, 300, 1500),
    num_trials: int = 40,
    num_validation_trials: int = 10,
    trials_per_draw: int = 5,
    subset: str = "test",
) -> experiment.Metrics:
    """Returns the success rates on new kinds of task, of meta-learning and of its controls.

    Each takes the setting that did best on the same trials of the validation kinds. `success_rule`
    is nearest neighbours or kernel regression, and `success_late` is `success` when observations
    are four steps old.

    Args:
      out: The run's folder.
      seed: Of everything.
      learners: The gin scope of each `MAMLModel`'s settings, and the inner steps that it may take.
      episodes_per_kind: To train on.
      noise: Added to the expert's actions in those, though not to their labels.
      num_demos: Of a new kind.
      learning_rates: That Adam may take in the controls.
      fine_tuning_steps: Likewise.
      num_trials: Of each test kind.
      num_validation_trials: Of each validation kind, for each setting.
      trials_per_draw: How many trials share one draw of demonstrations.
      subset: "test", or "validation" to tune other settings.
    """
    kinds = {name: list(names) for name, names in benchmark().env_dict.ML10_V3.items()}
    kinds["validation"] = list(_VALIDATION_KINDS)
    records = _collect(out / "demonstrations", kinds["train"], seed, episodes_per_kind, noise)
    grid = list(itertools.product(learning_rates, fine_tuning_steps))
    candidates: dict[str, Mapping[str, Adapt]] = {
        "success": {
            f"{name}, {steps} steps": adapt
            for name, counts in learners.items()
            for steps, adapt in _meta_learn(name, records, out / name, seed, counts)
        },
        "success_finetuned": _fine_tuners(records, out / "pretrained", seed, grid),
        "success_scratch": _fine_tuners(records, out / "scratch", seed, grid, max_train_steps=0),
        "success_rule": {
            n: functools.partial(_look_up, n) for n in (NEAREST_NEIGHBOR, PLAIN_KERNEL)
        },
    }
    validation = _Trials(kinds["validation"], seed, "validation", num_demos, trials_per_draw)
    test = _Trials(kinds[subset], seed, subset, num_demos, trials_per_draw)
    metrics = {}
    for metric, settings in candidates.items():
        scores = {}
        for setting, adapt in settings.items():
            scores[setting] = _pooled(validation.run(adapt, num_validation_trials))
            _log.info("%s, %s: %.2f on validation", metric, setting, np.mean(scores[setting]))
        best = max(scores, key=lambda setting: sum(scores[setting]))
        played = test.run(settings[best], num_trials, film=metric == "success")
        metrics[metric], metrics[f"validation_{metric}"] = _pooled(played), scores[best]
        metrics |= {f"{metric}_{kind[:-3]}": _pooled({kind: e}) for kind, e in played.items()}
        if metric == "success":
            metrics["success_late"] = _pooled(test.run(settings[best], num_trials, is_late=True))
            scenes = [{"demonstration": test.demos(k, 0)[0], k: e[0]} for k, e in played.items()]
            trials.save_gif(out / "metaworld_ml10.gif", scenes)
    return {metric: summarize(values) for metric, values in metrics.items()}


def _collect(folder: Path, kinds: list[str], seed: int, count: int, noise: float) -> Path:
    environment = functools.cache(MetaWorldEnv)

    def steps(number: int) -> Iterator[dict[str, Any]]:
        env, key = environment(kinds[number // count]), experiment.seed_of(seed, "train", number)
        for step in trials.play(env, trials.NoisyExpert(env, noise, key), key).steps:
            yield {**step.obs, "action": step.debug["label"], "task": number // count}

    specs = {**_FEATURES, **_LABELS, "task": ExtendedTensorSpec((), tf.int64)}
    return experiment.collect(folder, specs, count * len(kinds), steps)


def _meta_learn(
    name: str, records: Path, folder: Path, seed: int, steps: Sequence[int]
) -> Iterator[tuple[int, Adapt]]:
    """Trains a learner, and exports it once for each number of inner steps."""

    def model(**options: Any) -> MAMLModel:
        return MAMLModel(GeneralRegressionModel(_FEATURES, _LABELS), **options)

    def adapt(predictor: Any, features: Arrays, labels: Arrays) -> Any:
        return predictor.adapt(features, labels).predict

    with experiment.learner_scope(name):
        experiment.train(model(), TaskInputGenerator(records), folder, seed)
        models = {count: model(num_test_inner_loop_steps=count) for count in steps}
        exports = {n: experiment.exported(m, folder, f"export_{n}") for n, m in models.items()}
    return ((count, functools.partial(adapt, export)) for count, export in exports.items())


def _fine_tuners(
    records: Path, folder: Path, seed: int, grid: list[tuple[float, int]], **settings: Any
) -> dict[str, Adapt]:
    """Trains one policy on all the kinds, and returns each way to fine-tune it."""
    model = GeneralRegressionModel(_FEATURES, _LABELS)
    experiment.train(model, DefaultRecordInputGenerator(records), folder, seed, **settings)
    tune = FineTuner(model).fine_tune
    return {
        f"{steps} steps at {rate}": functools.partial(tune, learning_rate=rate, num_steps=steps)
        for rate, steps in grid
    }


def _look_up(name: str, features: Arrays, labels: Arrays) -> Callable[[Arrays], Arrays]:
    lookup = Lookup(comparable(features), labels)
    return lambda asked: {"inference_output": lookup.predict(comparable(asked))[name]["action"]}


class _Trials:
    """The demonstrations and layouts of some kinds of task, the same for every learner."""

    def __init__(self, kinds: list[str], seed: int, subset: str, demos: int, per_draw: int) -> None:
        self._envs = {kind: MetaWorldEnv(kind) for kind in kinds}
        self._key = functools.partial(experiment.seed_of, seed, subset)
        self._num_demos, self._per_draw = demos, per_draw
        self.demos = functools.cache(self._demonstrate)

    def _demonstrate(self, kind: str, draw: int) -> list[trials.Played]:
        env, number = self._envs[kind], list(self._envs).index(kind)
        keys = [self._key(number, 1, draw, demo) for demo in range(self._num_demos)]
        expert = DemonstrationPolicy(env)
        return [trials.play(env, expert, key, not draw and key == keys[0]) for key in keys]

    def run(
        self, adapt: Adapt, count: int, film: bool = False, is_late: bool = False
    ) -> dict[str, list[trials.Played]]:
        played: dict[str, list[trials.Played]] = {kind: [] for kind in self._envs}
        for (number, kind), trial in itertools.product(enumerate(self._envs), range(count)):
            if trial % self._per_draw == 0:
                steps = [s for d in self.demos(kind, trial // self._per_draw) for s in d.steps]
                features = {"gripper_pose": np.array([s.obs["gripper_pose"] for s in steps])}
                policy = _Policy(adapt(features, {"action": np.array([s.action for s in steps])}))
            key = self._key(number, 2, trial)
            played[kind].append(
                trials.play(
                    self._envs[kind], Late(policy) if is_late else policy, key, film and not trial
                )
            )
        return played


class _Policy:
    def __init__(self, predict: Callable[[Arrays], Mapping[str, np.ndarray]]) -> None:
        self._predict = predict

    def sample_action(self, observation: Arrays, explore_prob: Any = None) -> tuple[Any, Any]:
        batch = {key: value[None] for key, value in observation.items()}
        return self._predict(batch)["inference_output"][0], None


def _pooled(played: Mapping[str, list[trials.Played]]) -> list[bool]:
    return [episode.success for episodes in played.values() for episode in episodes]
