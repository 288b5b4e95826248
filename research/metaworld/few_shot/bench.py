"""The demonstrations and layouts on which every method is tried, and the trials' statistics."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tensor2robot.research import experiment, trials
from tensor2robot.research.metaworld.few_shot import scene
from tensor2robot.research.metaworld.few_shot.methods import Adapt, Predict
from tensor2robot.research.metaworld.few_shot.scene import Episode
from tensor2robot.research.shifts import Late
from tensor2robot.rollouts import summarize
from tensor2robot.specs.keys import NOVELTY

_REPLAN_EVERY = 2
_EARLY_CALLS = 25  # Those of a trial's first 50 steps, which end before almost any success.
_DEMOS, _TRIALS, _CANDIDATES = range(3)  # Streams of layouts.

# From a kind and a draw to the demonstrations that a method gets.
Shown = Callable[[str, int], list[Episode]]


@dataclasses.dataclass
class Outcome:
    """What a method's trials gave.

    Attributes:
      success: [kinds, draws, trials].
      early_novelty: Likewise: the mean over a trial's first steps. 0 for a method that has none.
      adapt_seconds: [kinds, draws].
    """

    success: Any
    early_novelty: Any
    adapt_seconds: Any


class ChunkPolicy:
    """Plays the first steps of each chunk, and notes the novelty that came with it."""

    def __init__(self, predict: Predict) -> None:
        self._predict = predict
        self.reset()

    def reset(self) -> None:
        self._actions: list[np.ndarray] = []
        self.novelties: list[float] = []

    def sample_action(self, observation: Any, explore_prob: Any = None) -> tuple[Any, Any]:
        if not self._actions:
            outputs = self._predict({"state": observation["state"][None]})
            self._actions = list(outputs["action"][0, :_REPLAN_EVERY])
            self.novelties.append(float(outputs.get(NOVELTY, [0])[0]))
        return self._actions.pop(0), None


class Bench:
    """Some kinds of task, each with several draws of demonstrations and new layouts for each."""

    def __init__(
        self,
        kinds: Sequence[str],
        seed: int,
        subset: str,
        num_draws: int,
        horizon: int,
        make_env: Callable[[str, int], scene.FewShotEnv] = scene.FewShotEnv,
    ) -> None:
        self.kinds, self.num_draws = list(kinds), num_draws
        self.envs = {kind: make_env(kind, horizon) for kind in kinds}
        self._experts = {kind: make_env(kind, scene.HORIZON) for kind in kinds}
        self._seed, self._subset = seed, subset
        self._numbers = {kind: scene.all_kinds().index(kind) for kind in kinds}
        self._demo = functools.cache(self._demonstrate)

    def _demonstrate(self, kind: str, draw: int, index: int) -> Episode:
        key = self._numbers[kind], _DEMOS, draw, index
        return scene.successful(self._experts[kind], self._seed, self._subset, *key)

    def demos(self, kind: str, draw: int, count: int) -> list[Episode]:
        """A draw's first `count` demonstrations."""
        return [self._demo(kind, draw, index) for index in range(count)]

    def first(self, count: int) -> Shown:
        """Shows each draw's first `count` demonstrations."""
        return functools.partial(self.demos, count=count)

    def wrong(self, count: int) -> Shown:
        """Shows as many of another kind."""

        def shown(kind: str, draw: int) -> list[Episode]:
            other = self.kinds.index(kind) + 1 + draw % (len(self.kinds) - 1)
            return self.demos(self.kinds[other % len(self.kinds)], draw, count)

        return shown

    def layout(self, kind: str, draw: int, trial: int, stream: int = _TRIALS) -> int:
        """The seed of a layout that no demonstration of `demos` has."""
        return experiment.seed_of(
            self._seed, self._subset, self._numbers[kind], stream, draw, trial
        )

    def demo_where_unsure(self, predict: Predict, kind: str, draw: int, count: int) -> Episode:
        """A successful demonstration from the most novel of `count` new starts."""
        env = self._experts[kind]
        seeds = [self.layout(kind, draw, n, _CANDIDATES) for n in range(count)]
        starts = np.array([env.reset(seed=seed)[0]["state"] for seed in seeds])
        order = np.argsort(-predict({"state": starts})[NOVELTY])
        attempts = (scene.demonstrate(env, seeds[index]) for index in order)
        return next((demo for demo, success in attempts if success), self._demo(kind, draw, 1))

    def run(
        self, adapt: Adapt, shown: Shown, num_trials: int, title: str, is_late: bool = False
    ) -> Outcome:
        """Adapts to `shown(kind, draw)` and plays `num_trials`, for every kind and draw."""
        shape = len(self.kinds), self.num_draws, num_trials
        outcome = Outcome(np.zeros(shape, bool), np.zeros(shape), np.zeros(shape[:2]))
        for number in experiment.progress(math.prod(shape[:2]), title):
            row, draw = divmod(number, self.num_draws)
            kind = self.kinds[row]
            samples, start = scene.samples_of(shown(kind, draw)), time.perf_counter()
            policy = ChunkPolicy(adapt(*samples))
            outcome.adapt_seconds[row, draw] = time.perf_counter() - start
            acting = Late(policy) if is_late else policy
            for trial in range(num_trials):
                played = trials.play(self.envs[kind], acting, self.layout(kind, draw, trial))
                outcome.success[row, draw, trial] = played.success
                outcome.early_novelty[row, draw, trial] = np.mean(policy.novelties[:_EARLY_CALLS])
        return outcome


def summarize_trials(values: np.ndarray) -> dict[str, Any]:
    """The mean of [kinds, draws, trials] results, with an interval for these kinds.

    Trials that share demonstrations are not independent, so the interval comes from the spread of
    the draws within each kind. It is never narrower than that of independent trials.
    """
    summary, means = summarize(values.ravel()), values.mean(2)
    kinds, draws = means.shape
    if draws > 1:
        spread = summarize((means - means.mean(1, keepdims=True)).ravel())["ci95"]
        clustered = spread * math.sqrt((means.size - 1) / (means.size - kinds))
        summary["ci95"] = max(summary["ci95"], clustered)
    return summary


def placements(high: ArrayLike, low: ArrayLike) -> np.ndarray:
    """For each of `high`, the share of `low` that it exceeds. Their mean is the AUROC."""
    return (np.sign(np.subtract.outer(high, low)).mean(1) + 1) / 2


def novelty_metrics(bench: Bench, adapt: Adapt, num_demos: int) -> Mapping[str, list[float]]:
    """For each kind and draw, how well novelty tells new episodes of that kind from the others'.

    The new episodes are the next draw's demonstrations.
    """
    found: dict[str, list[float]] = {}
    for kind in bench.kinds:
        for draw in range(bench.num_draws):
            predict = adapt(*scene.samples_of(bench.demos(kind, draw, num_demos)))
            own: list[np.ndarray] = []
            others: list[np.ndarray] = []
            for other in bench.kinds:
                for demo in bench.demos(other, (draw + 1) % max(2, bench.num_draws), num_demos):
                    (own if other == kind else others).append(
                        predict({"state": demo.states})[NOVELTY]
                    )
            episodes = [[novelty.mean() for novelty in side] for side in (others, own)]
            steps = [np.concatenate(side) for side in (others, own)]
            for name, value in {
                "novelty_auroc": placements(*episodes),
                "novelty_auroc_steps": placements(*steps),
                "novel_steps_other_kinds": steps[0] > 1,
                "novel_steps_same_kind": steps[1] > 1,
            }.items():
                found.setdefault(name, []).append(float(value.mean()))
    return found
