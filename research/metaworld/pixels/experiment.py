"""Meta-train on 45 task types from a camera, and adapt to five others."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import gin
import numpy as np

from tensor2robot.meta_learning.experiments import runs
from tensor2robot.research.metaworld.few_shot.bench import MAIN, Bench, Scores, film
from tensor2robot.research.metaworld.few_shot.methods import Adapt, Lab
from tensor2robot.research.metaworld.few_shot.scene import HORIZON, Episode, split_task_types
from tensor2robot.research.metaworld.few_shot.training_data import (
    FewShotTrainingData,
    Recording,
    record_task_types,
)
from tensor2robot.research.metaworld.pixels import scene
from tensor2robot.research.metaworld.pixels.encoder import train_eyes
from tensor2robot.research.metaworld.pixels.eyes import Eyes

_Methods = Mapping[str, Callable[[Lab], Adapt]]


@gin.configurable
def run_metaworld_pixels(
    out: Path,
    seed: int,
    methods: _Methods = gin.REQUIRED,
    blind_methods: _Methods = gin.REQUIRED,
    subset: str = "test",
    num_demos: int = 5,
    num_draws: int = 5,
    trials_per_draw: int = 10,
    wrong_trials_per_draw: int = 2,
    training_types: Sequence[str] | None = None,
    horizon: int = HORIZON,
    demonstrations_dir: str | None = None,
) -> runs.Metrics:
    """Tries a learner and its baselines on new task types, with no object's position as input.

    Args:
      out: The run's folder.
      seed: Of training, of the new types' demonstrations, and of the trials' layouts.
      methods: By the name of its metric. The one named `success` also gets wrong demonstrations
        and late observations, and is filmed.
      blind_methods: Likewise, those that train and act with no camera.
      subset: "test", or "validation" to compare settings on five of the 45, which do not train.
      num_demos: Of a new type.
      num_draws: How many sets of demonstrations each type gets.
      trials_per_draw: How many trials share each set.
      wrong_trials_per_draw: Likewise, with wrong demonstrations or late observations.
      training_types: Limits training to these. None: all that are not held out.
      horizon: The most steps in a trial.
      demonstrations_dir: Keeps the training types' recordings, 2 GB, so that runs can share them.

    Returns:
      The success rates, overall and by type.

    Raises:
      ConfigError: If a type that is held out would train.
      MissingExtraError: If the system has no OSMesa library.
    """
    training, task_types = split_task_types(subset, training_types)
    folder = Path(demonstrations_dir or out / "demonstrations")
    recorded = record_task_types(training, folder, scene.FilmedEnv)
    with gin.config_scope("eyes"):
        eyes = train_eyes(recorded, out / "eyes", seed)
    scores = Scores(out / "trials")

    def compare(methods: _Methods, eyes: Eyes | None) -> None:
        seen = [_as_seen(task_type, eyes) for task_type in recorded]
        lab = Lab(FewShotTrainingData(seen, misread), out, seed)
        plan = task_types, seed, subset, num_draws, horizon
        bench = SeeingBench(*plan, eyes) if eyes else Bench(*plan, scene.BlindEnv)
        prepared = functools.cache(lambda name: methods[name](lab))
        for name in sorted(methods):
            adapt = functools.partial(prepared, name)
            scores.measure(name, bench, adapt, bench.first(num_demos), trials_per_draw)
            if name == MAIN:
                scores.measure_hardships(bench, adapt, num_demos, wrong_trials_per_draw)
                film(out / "metaworld_pixels.gif", bench, adapt(), num_demos)

    compare(methods, eyes)
    compare(blind_methods, None)
    return scores.metrics | scores.by_type(task_types)


class SeeingBench(Bench):
    """Whenever it hands out demonstrations, it first adapts the eyes to them, for every method."""

    def __init__(
        self,
        task_types: Sequence[str],
        seed: int,
        subset: str,
        num_draws: int,
        horizon: int,
        eyes: Eyes,
    ) -> None:
        make_env = functools.partial(scene.SeeingEnv, eyes=eyes)
        super().__init__(task_types, seed, subset, num_draws, horizon, make_env)
        self._experts = {task_type: scene.FilmedEnv(task_type) for task_type in self.task_types}
        self._eyes, self._films = eyes, dict[tuple[str, int, int], np.ndarray]()

    def _demonstrate(self, task_type: str, draw: int, index: int) -> Episode:
        episode = super()._demonstrate(task_type, draw, index)
        self._films[task_type, draw, index] = np.array(self._experts[task_type].frames)
        return episode

    def demos(self, task_type: str, draw: int, count: int) -> list[Episode]:
        episodes = super().demos(task_type, draw, count)
        filmed = [(episode, self._films[task_type, draw, n]) for n, episode in enumerate(episodes)]
        self._eyes.adapt([scene.own_view(*demo) for demo in filmed])
        return [scene.as_seen(*demo, self._eyes) for demo in filmed]


def _as_seen(task_type: Recording, eyes: Eyes | None) -> Recording:
    episodes = zip((*task_type.demos, *task_type.noisy), task_type.frames, strict=True)
    seen = [scene.as_seen(episode, frames, eyes) for episode, frames in episodes]
    return Recording(seen[: len(task_type.demos)], seen[len(task_type.demos) :], [])


@gin.configurable
def misread(
    rng: np.random.Generator,
    state: np.ndarray,
    action: np.ndarray,
    offset: float = 3.0,
    jitter: float = 0.5,
    lost_share: float = 0.1,
) -> tuple[np.ndarray, np.ndarray]:
    """Gives a training task the errors that the encoder makes on a type that it never saw.

    Args:
      rng: Draws them.
      state: The task's samples.
      action: Their labels.
      offset: The deviation, in pixels, of a point's error that all the samples share.
      jitter: That of each sample's own.
      lost_share: How often a point is anywhere at all.

    Returns:
      The new states, and the same labels.
    """
    hand, grip, pixels = scene.decode_state(state)
    spread = np.where(rng.random((len(state), 2, 1)) < lost_share * rng.random((2, 1)), 25, jitter)
    errors = offset * rng.normal(size=(2, 2)) + spread * rng.normal(size=pixels.shape)
    return scene.encode_state(hand, grip, pixels + errors), action
