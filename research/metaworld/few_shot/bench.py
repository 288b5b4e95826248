"""The demonstrations and layouts on which every method is tried, and the trials' results."""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tensor2robot._internal import fs
from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning.evaluation.scoring import try_adapting
from tensor2robot.meta_learning.experiments import runs, trials
from tensor2robot.research.metaworld.acting import create_policy
from tensor2robot.research.metaworld.few_shot import scene
from tensor2robot.research.metaworld.few_shot.methods import Adapt
from tensor2robot.research.metaworld.few_shot.scene import Episode
from tensor2robot.research.shifts import Late
from tensor2robot.rollouts import summarize
from tensor2robot.specs.keys import NOVELTY

_REPLAN_EVERY = 2
_EARLY_STEPS = 50  # These end before almost any success.
_DEMOS, _TRIALS, _CANDIDATES = range(3)  # Streams of layouts.

# From a type and a draw to the demonstrations that a method gets.
DrawDemos = Callable[[str, int], list[Episode]]


@dataclasses.dataclass
class Outcome:
    """What a method's trials gave.

    Attributes:
      success: [types, draws, trials].
      early_novelty: For each trial, the mean over its first steps. 0 for a method that has none.
      adapt_seconds: [types, draws].
    """

    success: Any
    early_novelty: Any
    adapt_seconds: Any


class _NoveltyLog:
    """Notes a policy's novelty in each step's `debug`."""

    def __init__(self, policy: Any) -> None:
        self._policy, self.reset = policy, policy.reset

    def sample_action(self, observation: Any, explore_prob: Any = None) -> tuple[Any, Any]:
        action, _ = self._policy.sample_action(observation)
        return action, {NOVELTY: self._policy.novelty or 0.0}


class Bench:
    """Some task types, each with several draws of demonstrations and new layouts for each."""

    def __init__(
        self,
        task_types: Sequence[str],
        seed: int,
        subset: str,
        num_draws: int,
        horizon: int,
    ) -> None:
        self.task_types, self.num_draws = list(task_types), num_draws
        self.envs = {task_type: scene.FewShotEnv(task_type, horizon) for task_type in task_types}
        self._experts = {
            task_type: scene.FewShotEnv(task_type, scene.HORIZON) for task_type in task_types
        }
        self._seed, self._subset = seed, subset
        self._numbers = {
            task_type: scene.list_task_types().index(task_type) for task_type in task_types
        }
        self._demo = functools.cache(self._demonstrate)

    def _demonstrate(self, task_type: str, draw: int, index: int) -> Episode:
        key = self._numbers[task_type], _DEMOS, draw, index
        return scene.demonstrate_until_success(
            self._experts[task_type], self._seed, self._subset, *key
        )

    def demos(self, task_type: str, draw: int, count: int) -> list[Episode]:
        """A draw's first `count` demonstrations."""
        return [self._demo(task_type, draw, index) for index in range(count)]

    def first(self, count: int) -> DrawDemos:
        """Gives each draw's first `count` demonstrations."""
        return functools.partial(self.demos, count=count)

    def wrong(self, count: int) -> DrawDemos:
        """Gives as many of another type."""

        def draw_demos(task_type: str, draw: int) -> list[Episode]:
            other = self.task_types.index(task_type) + 1 + draw % (len(self.task_types) - 1)
            return self.demos(self.task_types[other % len(self.task_types)], draw, count)

        return draw_demos

    def layout(self, task_type: str, draw: int, trial: int, stream: int = _TRIALS) -> int:
        """The seed of a layout that no demonstration of `demos` has."""
        return runs.derive_seed(
            self._seed, self._subset, self._numbers[task_type], stream, draw, trial
        )

    def demo_where_unsure(self, predictor: Any, task_type: str, draw: int, count: int) -> Episode:
        """A successful demonstration from the most novel of `count` new starts."""
        env = self._experts[task_type]
        seeds = [self.layout(task_type, draw, n, _CANDIDATES) for n in range(count)]
        starts = np.array([env.reset(seed=seed)[0]["state"] for seed in seeds])
        order = np.argsort(-predictor.predict({"state": starts})[NOVELTY])
        attempts = (scene.demonstrate(env, seeds[index]) for index in order)
        return next((demo for demo, success in attempts if success), self._demo(task_type, draw, 1))

    def run(
        self,
        adapt: Adapt,
        draw_demos: DrawDemos,
        num_trials: int,
        title: str,
        is_late: bool = False,
    ) -> Outcome:
        """Adapts to `draw_demos(type, draw)` and plays `num_trials`, for every type and draw."""
        shape = len(self.task_types), self.num_draws, num_trials
        outcome = Outcome(np.zeros(shape, bool), np.zeros(shape), np.zeros(shape[:2]))
        for number in runs.progress(math.prod(shape[:2]), title):
            row, draw = divmod(number, self.num_draws)
            task_type = self.task_types[row]
            demos, start = draw_demos(task_type, draw), time.perf_counter()
            predictor, has_diverged = try_adapting(adapt, demos)
            outcome.adapt_seconds[row, draw] = time.perf_counter() - start
            if has_diverged:
                continue  # There is no policy, so its trials fail.
            policy: Any = _NoveltyLog(create_policy(predictor, _REPLAN_EVERY))
            if is_late:
                policy = Late(policy)
            env = self.envs[task_type]
            for trial in range(num_trials):
                rollout = trials.play(env, policy, self.layout(task_type, draw, trial))
                early = [step.debug[NOVELTY] for step in rollout.steps[:_EARLY_STEPS]]
                outcome.success[row, draw, trial] = rollout.success
                outcome.early_novelty[row, draw, trial] = np.mean(early[::_REPLAN_EVERY])
        return outcome


def summarize_trials(values: np.ndarray) -> dict[str, Any]:
    """The mean of [types, draws, trials] results, with an interval for these types.

    Trials that share demonstrations are not independent, so the interval comes from the spread of
    the draws within each type. It is never narrower than that of independent trials.
    """
    summary, means = summarize(values.ravel()), values.mean(2)
    task_types, draws = means.shape
    if draws > 1:
        spread = summarize((means - means.mean(1, keepdims=True)).ravel())["ci95"]
        clustered = spread * math.sqrt((means.size - 1) / (means.size - task_types))
        summary["ci95"] = max(summary["ci95"], clustered)
    return summary


def rank_against(high: ArrayLike, low: ArrayLike) -> np.ndarray:
    """For each of `high`, the share of `low` that it exceeds. Their mean is the AUROC."""
    return (np.sign(np.subtract.outer(high, low)).mean(1) + 1) / 2


def measure_novelty(bench: Bench, adapt: Adapt, num_demos: int) -> Mapping[str, list[float]]:
    """For each type and draw, how well novelty tells new episodes of that type from the others'.

    The new episodes are the next draw's demonstrations.
    """
    found: dict[str, list[float]] = {}
    for task_type in bench.task_types:
        for draw in range(bench.num_draws):
            predictor = adapt(bench.demos(task_type, draw, num_demos))
            own: list[np.ndarray] = []
            others: list[np.ndarray] = []
            for other in bench.task_types:
                for demo in bench.demos(other, (draw + 1) % max(2, bench.num_draws), num_demos):
                    side = own if other == task_type else others
                    side.append(predictor.predict({"state": demo.states})[NOVELTY])
            episodes = [[novelty.mean() for novelty in side] for side in (others, own)]
            steps = [np.concatenate(side) for side in (others, own)]
            for name, value in {
                "novelty_auroc": rank_against(*episodes),
                "novelty_auroc_steps": rank_against(*steps),
                "novel_steps_other_types": steps[0] > 1,
                "novel_steps_same_type": steps[1] > 1,
            }.items():
                found.setdefault(name, []).append(float(value.mean()))
    return found


MAIN = "success"

_FORMAT_VERSION = 1

_log = logging.getLogger(__name__)


class Scores:
    """Each metric's trials. They are kept in `folder`, so that a stopped run goes on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.outcomes: dict[str, Outcome] = {}
        self.metrics: runs.Metrics = {}

    def measure(
        self,
        metric: str,
        bench: Bench,
        prepare: Callable[[], Adapt],
        draw_demos: DrawDemos,
        count: int,
        is_late: bool = False,
    ) -> None:
        """Runs `count` trials a draw of the method that `prepare` trains, unless they are kept."""
        if not (path := self._folder / f"{metric}.json").exists():
            outcome = dataclasses.asdict(bench.run(prepare(), draw_demos, count, metric, is_late))
            self._folder.mkdir(parents=True, exist_ok=True)
            fs.write_json(path, {k: v.tolist() for k, v in outcome.items()}, _FORMAT_VERSION)
        stored = fs.read_json(path, ConfigError, _FORMAT_VERSION)
        fields = (np.array(stored[field.name]) for field in dataclasses.fields(Outcome))
        self.outcomes[metric] = Outcome(*fields)
        self.metrics[metric] = summarize_trials(self.outcomes[metric].success)
        _log.info("%s: %.3f", metric, self.metrics[metric]["mean"])

    def measure_hardships(
        self, bench: Bench, prepare: Callable[[], Adapt], num_demos: int, count: int
    ) -> None:
        """The main method on another type's demonstrations, and on observations four steps old."""
        self.measure(f"{MAIN}_wrong_demos", bench, prepare, bench.wrong(num_demos), count)
        self.measure(f"{MAIN}_late", bench, prepare, bench.first(num_demos), count, is_late=True)

    def by_type(self, task_types: Sequence[str]) -> runs.Metrics:
        """The metrics so far, for each type alone."""
        return {
            f"{metric}_{task_type}": summarize_trials(outcome.success[row : row + 1])
            for metric, outcome in self.outcomes.items()
            for row, task_type in enumerate(task_types)
        }


def film(path: Path, bench: Bench, adapt: Adapt, num_demos: int) -> None:
    """Each type's first trial, whatever its outcome."""
    scenes = []
    for task_type, env in bench.envs.items():
        policy = create_policy(adapt(bench.demos(task_type, 0, num_demos)), _REPLAN_EVERY)
        scenes.append(
            {task_type: trials.play(env, policy, bench.layout(task_type, 0, 0), film=True)}
        )
    trials.save_gif(path, scenes)
