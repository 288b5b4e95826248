"""Meta-train on 45 kinds of task from a camera, and adapt to five others."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import gin
import numpy as np

from tensor2robot.research import experiment
from tensor2robot.research.metaworld.few_shot.bench import Bench
from tensor2robot.research.metaworld.few_shot.methods import Adapt, Lab
from tensor2robot.research.metaworld.few_shot.recordings import Recording, record_kinds
from tensor2robot.research.metaworld.few_shot.scene import HORIZON, Episode, split_kinds
from tensor2robot.research.metaworld.few_shot.scoring import MAIN, Scores, film
from tensor2robot.research.metaworld.few_shot.training_data import FewShotTrainingData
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
    training_kinds: Sequence[str] | None = None,
    horizon: int = HORIZON,
    demonstrations_dir: str | None = None,
) -> experiment.Metrics:
    """Tries a learner and its controls on new kinds of task, with no object's position as input.

    Args:
      out: The run's folder.
      seed: Of training, of the new kinds' demonstrations, and of the trials' layouts.
      methods: By the name of its metric. The one named `success` also gets wrong demonstrations
        and late observations, and is filmed.
      blind_methods: Likewise, those that train and act with no camera.
      subset: "test", or "validation" to compare settings on five of the 45, which do not train.
      num_demos: Of a new kind.
      num_draws: How many sets of demonstrations each kind gets.
      trials_per_draw: How many trials share each set.
      wrong_trials_per_draw: Likewise, with wrong demonstrations or late observations.
      training_kinds: Limits training to these. None: all that are not held out.
      horizon: The most steps in a trial.
      demonstrations_dir: Keeps the training kinds' recordings, 2 GB, so that runs can share them.

    Returns:
      The success rates, overall and by kind.

    Raises:
      ConfigError: If a kind that is held out would train.
      MissingExtraError: If the system has no OSMesa library.
    """
    training, kinds = split_kinds(subset, training_kinds)
    folder = Path(demonstrations_dir or out / "demonstrations")
    recorded = record_kinds(training, folder, scene.FilmedEnv)
    with gin.config_scope("eyes"):
        eyes = train_eyes(recorded, out / "eyes", seed)
    scores = Scores(out / "trials")

    def compare(methods: _Methods, eyes: Eyes | None) -> None:
        seen = [_as_seen(kind, eyes) for kind in recorded]
        lab = Lab(FewShotTrainingData(seen, misread), out, seed)
        plan = kinds, seed, subset, num_draws, horizon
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
    return scores.metrics | scores.by_kind(kinds)


class SeeingBench(Bench):
    """Whenever it hands out demonstrations, it first adapts the eyes to them, for every method."""

    def __init__(
        self, kinds: Sequence[str], seed: int, subset: str, num_draws: int, horizon: int, eyes: Eyes
    ) -> None:
        make_env = functools.partial(scene.SeeingEnv, eyes=eyes)
        super().__init__(kinds, seed, subset, num_draws, horizon, make_env)
        self._experts = {kind: scene.FilmedEnv(kind) for kind in self.kinds}
        self._eyes, self._films = eyes, dict[tuple[str, int, int], np.ndarray]()

    def _demonstrate(self, kind: str, draw: int, index: int) -> Episode:
        episode = super()._demonstrate(kind, draw, index)
        self._films[kind, draw, index] = np.array(self._experts[kind].frames)
        return episode

    def demos(self, kind: str, draw: int, count: int) -> list[Episode]:
        episodes = super().demos(kind, draw, count)
        filmed = [(episode, self._films[kind, draw, n]) for n, episode in enumerate(episodes)]
        self._eyes.adapt([scene.own_view(*demo) for demo in filmed])
        return [scene.as_seen(*demo, self._eyes) for demo in filmed]


def _as_seen(kind: Recording, eyes: Eyes | None) -> Recording:
    episodes = zip((*kind.demos, *kind.strays), kind.frames, strict=True)
    seen = [scene.as_seen(episode, frames, eyes) for episode, frames in episodes]
    return Recording(seen[: len(kind.demos)], seen[len(kind.demos) :], [])


@gin.configurable
def misread(
    rng: np.random.Generator,
    state: np.ndarray,
    action: np.ndarray,
    offset: float = 3.0,
    jitter: float = 0.5,
    lost_share: float = 0.1,
) -> tuple[np.ndarray, np.ndarray]:
    """Gives a training task the errors that the encoder makes on a kind that it never saw.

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
    hand, grip, pixels = scene.parts_of(state)
    spread = np.where(rng.random((len(state), 2, 1)) < lost_share * rng.random((2, 1)), 25, jitter)
    errors = offset * rng.normal(size=(2, 2)) + spread * rng.normal(size=pixels.shape)
    return scene.state_of(hand, grip, pixels + errors), action
