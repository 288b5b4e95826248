"""Watch-Try-Learn: train a trial policy, record its attempts, then train a retrial policy."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gin
import numpy as np

from tensor2robot.checkpoints import default_init_from_checkpoint_fn
from tensor2robot.data import DefaultRecordInputGenerator
from tensor2robot.meta_learning import (
    FixedLengthSequentialRegressionPolicy,
    FixedLenMetaExamplePreprocessor,
)
from tensor2robot.research import experiment, trials
from tensor2robot.research.demonstrations import as_sample, meta_example
from tensor2robot.research.shifts import InDimLight
from tensor2robot.research.vrgripper.environment import BlockedPushEnv
from tensor2robot.research.vrgripper.wtl import VRGripperEnvVisionTrialModel
from tensor2robot.rollouts import DemonstrationPolicy

_DEMO, _TRIAL, _RETRIAL = 1, 2, 3  # The layouts of a task.


@gin.configurable
def run_wtl(
    out: Path,
    seed: int,
    num_train_tasks: int = 2500,
    noise: float = 0.15,
    num_trials: int = 200,
    subset: str = "test",
    env_cls: Callable[[str], Any] = BlockedPushEnv,
    rule: Any = None,
) -> experiment.Metrics:
    """Trains a trial and a retrial policy, and tests both in an environment with a secret.

    Args:
      out: The run's folder. What it holds already is not made again.
      seed: Fixes the data, the training and the trials.
      num_train_tasks: For each of the two policies.
      noise: On the expert's actions.
      num_trials: Each is a task of its own.
      subset: "test", or "validation" to tune settings.
      env_cls: `BlockedPushEnv` or `BeltPushEnv`.
      rule: A control that is given both episodes, if any: `success_rule`.

    Returns:
      The success rates of a trial, of a retrial in a new layout, and of the expert.
        `success_second_attempt` is the trial policy's in that new layout, not told of the first.
        `success_dim_light` is the retrial's, when the light falls after the trial.
    """
    first = _learn(out / "trial", env_cls, None, seed, num_train_tasks, noise)
    second = _learn(out / "retrial", env_cls, first, seed, num_train_tasks, noise)
    env, specs = env_cls(subset), experiment.record_specs(_model(None).sample_preprocessor)
    results: dict[str, list[bool]] = {}
    expert, filmed = DemonstrationPolicy(env), []
    for task in experiment.progress(num_trials, "Testing"):
        key = functools.partial(experiment.seed_of, seed, subset, task)
        film = task < trials.NUM_FILMED
        env.reset_task(key())
        demo = trials.play(env, expert, key(_DEMO), film, demonstration=True)
        first.adapt([as_sample(demo, specs)])
        trial = trials.play(env, first, key(_TRIAL), film)
        second.adapt([as_sample(demo, specs), as_sample(trial, specs)])
        played = {
            "success_trial": trial,
            "success_retrial": trials.play(env, second, key(_RETRIAL), film),
            "success_second_attempt": trials.play(env, first, key(_RETRIAL)),
            "success_expert": trials.play(env, expert, key(_RETRIAL)),
            "success_dim_light": trials.play(env, InDimLight(second), key(_RETRIAL)),
        }
        if rule is not None:
            rule.adapt([demo.steps])
            rule.adapt([demo.steps, trials.play(env, rule, key(_TRIAL)).steps])
            played["success_rule"] = trials.play(env, rule, key(_RETRIAL))
        trials.note_results(results, played)
        tried = f"trial ({'success' if trial.success else 'failure'})"
        scene = {"demonstration": demo, tried: trial, "retrial": played["success_retrial"]}
        filmed += [scene] * film
    trials.save_gif(out / "wtl.gif", filmed)
    return experiment.summarized(results)


def _model(trial_dir: Path | None) -> Any:
    """The trial model or, given the folder of its run, the retrial model that starts from it."""
    is_retrial = trial_dir is not None
    records = functools.partial(
        FixedLenMetaExamplePreprocessor, num_condition_samples_per_task=1 + is_retrial
    )
    start = functools.partial(
        default_init_from_checkpoint_fn, checkpoint=trial_dir, allow_partial_restore=True
    )
    return VRGripperEnvVisionTrialModel(
        retrial=is_retrial,
        meta_preprocessor_cls=records,
        init_from_checkpoint_fn=start if is_retrial else None,
    )


def _learn(folder: Path, env_cls: Any, first: Any, seed: int, num_tasks: int, noise: float) -> Any:
    """Records MetaExamples, and returns the trial policy or, given that, the retrial policy."""
    is_retrial = first is not None
    model = _model(folder.parent / "trial" / "model" if is_retrial else None)
    env, specs = env_cls("train"), experiment.record_specs(model.sample_preprocessor)

    def task(number: int) -> Iterator[dict[str, np.ndarray]]:
        key = functools.partial(experiment.seed_of, seed, "train", number + is_retrial * num_tasks)
        env.reset_task(key())
        demo = trials.play(env, DemonstrationPolicy(env), key(_DEMO), demonstration=True)
        episodes = {"condition_ep0": as_sample(demo, specs)}
        if is_retrial:
            first.adapt(list(episodes.values()))
            episodes["condition_ep1"] = as_sample(trials.play(env, first, key(_TRIAL)), specs)
        expert = trials.NoisyExpert(env, noise, key(_RETRIAL))
        lesson = trials.play(env, expert, key(_RETRIAL), informed=is_retrial)
        episodes["inference_ep0"] = as_sample(lesson, specs, np.random.default_rng(key(4)))
        yield meta_example(episodes)

    names = ["condition_ep0", *["condition_ep1"] * is_retrial, "inference_ep0"]
    record = meta_example(dict.fromkeys(names, specs))
    records = experiment.collect(folder / "tasks", record, num_tasks, task)
    with gin.config_scope(folder.name):
        experiment.train(model, DefaultRecordInputGenerator(records), folder, seed)
    return FixedLengthSequentialRegressionPolicy(experiment.exported(model, folder))
