"""The experiments on the pushing task, and their hand-written baseline."""

import functools
from collections.abc import Callable, Iterator, Sequence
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
from tensor2robot.meta_learning.experiments import run_imitation, runs, trials
from tensor2robot.meta_learning.experiments.imitation import (
    make_meta_record,
    to_sample,
)
from tensor2robot.research.regions.finding import COLOR, OUTLINE, PLACE, SIZE, region_finder
from tensor2robot.research.shifts import InDimLight
from tensor2robot.research.simulation.things import HEIGHT
from tensor2robot.research.vrgripper.embedding import VRGripperEnvVisionTrialModel
from tensor2robot.research.vrgripper.environment import (
    REACH,
    BlockedPushEnv,
    steer_paddle,
)
from tensor2robot.rollouts import DemonstrationPolicy

_NEAREST = -0.125  # No object starts nearer than this, and no tool further.
_DARK = 0.08  # The paddle is darker.
_TRACKING = 10.0  # A metre's move counts as much as this change of colour.


@gin.configurable
class MatchingRule:
    """Finds the region that the demonstration moved, and pushes the one that is most like it.

    It steers as the expert does, by where it sees the object and the paddle.

    Args:
      env_cls: The environment's class, whose average camera it knows.
      outline_weight: Of a difference in outline and size, beside one in colour. 0: colour alone.
      centring: The weight of how far from the centre a belt would leave the object.
    """

    def __init__(
        self, env_cls: Callable[[], Any], outline_weight: float = 0.0, centring: float = 0.0
    ) -> None:
        self._camera, self._weight = env_cls().view, outline_weight
        self._wanted: np.ndarray | None = None
        self._carry, self._aim = 0.0, centring
        self.reset()

    def adapt(self, episodes: Sequence[Sequence[Any]]) -> None:
        """Takes `episodes`: a demonstration's steps and, on a belt, an attempt's."""
        first, last = (self._see(episodes[0][n].obs) for n in (0, -1))
        things = _select_beyond(first, _NEAREST)
        moves = [_measure_gaps(last, thing).min() for thing in things]
        self._wanted, self._carry = things[np.argmax(moves)], 0.0
        for *_, step in episodes[1:]:
            x, y = self._see(step.obs)[:, PLACE].T
            self._carry = x[y.argmax()] - REACH * step.obs["gripper_pose"][0]

    def reset(self) -> None:
        """Starts an episode."""
        self._target: Any = None
        self._offset = np.zeros(2)  # Of where the paddle is seen, from where it is.

    def sample_action(self, observation: Any, explore_prob: Any = None) -> tuple[Any, Any]:
        """Returns the action for `observation`, and None. `explore_prob` plays no part."""
        seen, pose = self._see(observation), REACH * observation["gripper_pose"]
        if self._target is None:
            self._target = self._choose(_select_beyond(seen, _NEAREST))
        self._target = seen[_measure_gaps(seen, self._target).argmin()]
        offsets = seen[seen[:, COLOR].max(1) < _DARK, PLACE] - pose
        near = offsets[np.abs(offsets - self._offset).max(1) < 0.07]
        self._offset = near[0] if len(near) else self._offset
        return steer_paddle(pose, self._target[PLACE] - self._offset), None

    def _choose(self, things: np.ndarray) -> np.ndarray:
        assert self._wanted is not None
        gaps = np.square(things - self._wanted)
        shapes = gaps[:, OUTLINE].sum(1) + 0.1 * gaps[:, SIZE].sum(1)
        costs = gaps[:, COLOR].sum(1) + self._weight * shapes
        costs += self._aim * np.abs(things[:, PLACE][:, 0] + self._carry)
        return things[costs.argmin()]

    def _see(self, observation: Any) -> np.ndarray:
        """The regions, with their places in metres on the table."""
        regions = region_finder(6)(observation["image"])
        regions[:, PLACE] = self._camera.locate(regions[:, PLACE], HEIGHT)
        return regions


def _select_beyond(regions: np.ndarray, line: float) -> np.ndarray:
    """Those beyond that line, or all if there are none."""
    beyond = regions[regions[:, PLACE][:, 1] > line]
    return beyond if len(beyond) else regions


def _measure_gaps(regions: np.ndarray, other: np.ndarray) -> np.ndarray:
    gaps = np.abs(regions - other)
    return _TRACKING * gaps[:, PLACE].sum(1) + gaps[:, COLOR].sum(1)


run_mil = functools.partial(run_imitation, name="mil")
run_daml = functools.partial(run_imitation, name="daml")
run_tec = functools.partial(run_imitation, name="tec")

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
) -> runs.Metrics:
    """Trains a trial and a retrial policy, and tests both in an environment with a secret.

    Args:
      num_train_tasks: For each of the two policies.
      noise: On the expert's actions.
      num_trials: Each is a task of its own.
      env_cls: `BlockedPushEnv` or `BeltPushEnv`.
      rule: A baseline that is given both episodes, if any: `success_rule`.

    Returns:
      The success rates of a trial, of a retrial in a new layout, and of the expert.
        `success_second_attempt` is the trial policy's in that new layout, not told of the first.
        `success_dim_light` is the retrial's, when the light falls after the trial.
    """
    first = _learn_wtl_policy(out / "trial", env_cls, None, seed, num_train_tasks, noise)
    second = _learn_wtl_policy(out / "retrial", env_cls, first, seed, num_train_tasks, noise)
    env, specs = env_cls(subset), runs.get_record_specs(_create_wtl_model(None).sample_preprocessor)
    results: dict[str, list[bool]] = {}
    expert, filmed = DemonstrationPolicy(env), []
    for task in runs.progress(num_trials, "Testing"):
        key = functools.partial(runs.derive_seed, seed, subset, task)
        film = task < trials.NUM_FILMED
        env.reset_task(key())
        demo = trials.play(env, expert, key(_DEMO), film, demonstration=True)
        first.adapt([to_sample(demo, specs)])
        trial = trials.play(env, first, key(_TRIAL), film)
        second.adapt([to_sample(demo, specs), to_sample(trial, specs)])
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
        if film:
            filmed.append(scene)
    trials.save_gif(out / "wtl.gif", filmed)
    return runs.summarize_results(results)


def _create_wtl_model(trial_dir: Path | None) -> Any:
    """The trial model or, given the folder of its run, the retrial model that starts from it."""
    is_retrial = trial_dir is not None
    records = functools.partial(
        FixedLenMetaExamplePreprocessor, num_condition_samples_per_task=2 if is_retrial else 1
    )
    start = functools.partial(
        default_init_from_checkpoint_fn, checkpoint=trial_dir, allow_partial_restore=True
    )
    return VRGripperEnvVisionTrialModel(
        retrial=is_retrial,
        meta_preprocessor_cls=records,
        init_from_checkpoint_fn=start if is_retrial else None,
    )


def _learn_wtl_policy(
    folder: Path, env_cls: Any, first: Any, seed: int, num_tasks: int, noise: float
) -> Any:
    """Records MetaExamples, and returns the trial policy or, given that, the retrial policy."""
    is_retrial = first is not None
    model = _create_wtl_model(folder.parent / "trial" / "model" if is_retrial else None)
    env, specs = env_cls("train"), runs.get_record_specs(model.sample_preprocessor)

    def task(number: int) -> Iterator[dict[str, np.ndarray]]:
        if is_retrial:
            number += num_tasks
        key = functools.partial(runs.derive_seed, seed, "train", number)
        env.reset_task(key())
        demo = trials.play(env, DemonstrationPolicy(env), key(_DEMO), demonstration=True)
        episodes = {"condition_ep0": to_sample(demo, specs)}
        if is_retrial:
            first.adapt(list(episodes.values()))
            episodes["condition_ep1"] = to_sample(trials.play(env, first, key(_TRIAL)), specs)
        expert = trials.NoisyExpert(env, noise, key(_RETRIAL))
        lesson = trials.play(env, expert, key(_RETRIAL), informed=is_retrial)
        episodes["inference_ep0"] = to_sample(lesson, specs, np.random.default_rng(key(4)))
        yield make_meta_record(episodes)

    names = ["condition_ep0", "inference_ep0"]
    if is_retrial:
        names.insert(1, "condition_ep1")
    record = make_meta_record(dict.fromkeys(names, specs))
    records = runs.collect(folder / "tasks", record, num_tasks, task)
    with gin.config_scope(folder.name):
        runs.train(model, DefaultRecordInputGenerator(records), folder, seed)
    return FixedLengthSequentialRegressionPolicy(runs.export(model, folder))
