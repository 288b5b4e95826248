"""What experiments on `t2r.teach` share: recording demonstrations, cloning them, and scoring."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np

from tensor2robot.data import DefaultRecordInputGenerator, EpisodeWriter
from tensor2robot.errors import DataError
from tensor2robot.meta_learning.experiments import runs, trials
from tensor2robot.models import GeneralRegressionModel
from tensor2robot.policies import RegressionPolicy
from tensor2robot.specs import Description, EpisodeWindow, Part

_PATIENCE = 10
Episode = dict[str, np.ndarray]
# A move of the hand, and then the grip, which holds still by staying as it was.
HAND_AND_GRIP = Description(
    parts={"action": [Part(3, control="change"), Part(1, control="target")]}
)


def demonstrate(env: Any, seeds: Iterable[int], count: int, noise: float) -> list[Episode]:
    """The first `count` successes of the expert, with noise on the recorded actions.

    If the environment tells the `target` that each action set, they have that too.
    """
    episodes = []
    for seed in seeds:
        played = trials.play(env, trials.NoisyExpert(env, noise, seed), seed)
        if played.success:
            rows = [
                {**step.obs, "action": np.clip(step.action, -1, 1)}
                | {key: step.debug[key] for key in step.debug.keys() & {"target"}}
                for step in played.steps
            ]
            episodes.append({key: np.array([row[key] for row in rows]) for key in rows[0]})
        if len(episodes) == count:
            return episodes
    raise DataError(f"The expert of {env} succeeded {len(episodes)} times, and not {count}")


def pick_action(episodes: Sequence[Episode], key: str = "action") -> list[Episode]:
    """The episodes with their "action" or their "target" as the only action."""
    return [
        {k: steps for k, steps in episode.items() if k != "target"} | {"action": episode[key]}
        for episode in episodes
    ]


def record(
    folder: Path,
    episodes: Sequence[Episode],
    task: str = "",
    description: Description = HAND_AND_GRIP,
) -> Path:
    """Adds episodes to a folder, as a robot's own loop would."""
    with EpisodeWriter(folder, image_format="png", description=description) as writer:
        for episode in episodes:
            writer.start_episode(task)
            writer.add_steps(episode)
            writer.end_episode()
    return folder


def create_model(episode: Episode, chunk: int) -> GeneralRegressionModel:
    """A convolutional policy for such episodes. Its other settings come from gin."""
    features = {
        key: {"shape": list(steps.shape[1:]), "data_format": "png" if steps.ndim == 4 else None}
        for key, steps in episode.items()
        if key != "action"
    }
    labels = {"action": {"shape": [chunk, episode["action"].shape[1]]}}
    return GeneralRegressionModel(features, labels, episode_window=EpisodeWindow(chunk=chunk))


@gin.configurable(allowlist=["unused"])
def clone(
    episodes: Sequence[Episode],
    chunk: int,
    seed: int,
    description: Description = HAND_AND_GRIP,
    unused: Sequence[str] = (),
) -> Any:
    """The predictor of a policy that is trained on these alone, as gin's `cloned/` says.

    It does not see the `unused` streams.
    """
    episodes = [{k: steps for k, steps in own.items() if k not in unused} for own in episodes]
    with tempfile.TemporaryDirectory() as name, gin.config_scope("cloned"):
        folder = Path(name)
        data = DefaultRecordInputGenerator(
            str(record(folder / "episodes", episodes, "", description))
        )
        return runs.learn(create_model(episodes[0], chunk), data, folder, seed)


class Watched:
    """Notes how sure a policy is at each step. It gives up once that has long held still."""

    def __init__(self, policy: RegressionPolicy) -> None:
        self._policy, self._waited = policy, 0

    def reset(self) -> None:
        self._policy.reset()
        self._waited = 0

    def sample_action(self, observation: Any, explore_prob: Any = None) -> tuple[Any, Any]:
        action, is_unsure = self._policy.SelectAction(observation), self._policy.status == "unsure"
        self._waited = self._waited + 1 if is_unsure else 0
        notes = {"is_unsure": is_unsure, "novelty": self._policy.novelty or 0.0}
        return None if self._waited > _PATIENCE else action, notes


def try_out(
    env: Any, predictor: Any, seeds: Iterable[int], num_filmed: int = 0, **settings: Any
) -> Iterator[trials.Rollout]:
    """Runs the default policy in each layout, or one with other `settings`."""
    policy = Watched(RegressionPolicy(predictor, **settings))
    for number, seed in enumerate(seeds):
        yield trials.play(env, policy, seed, film=number < num_filmed)
