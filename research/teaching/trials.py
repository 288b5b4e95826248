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

Episode = dict[str, np.ndarray]
# A move of the hand, and then the grip, which holds still by staying as it was.
HAND_AND_GRIP = Description(
    parts={"action": [Part(3, control="change"), Part(1, control="target")]}
)


def demonstrate(env: Any, seeds: Iterable[int], count: int, noise: float) -> list[Episode]:
    """The first `count` successes of the expert, with noise on the recorded actions."""
    episodes = []
    for seed in seeds:
        played = trials.play(env, trials.NoisyExpert(env, noise, seed), seed)
        if played.success:
            rows = [{**step.obs, "action": np.clip(step.action, -1, 1)} for step in played.steps]
            episodes.append({key: np.array([row[key] for row in rows]) for key in rows[0]})
        if len(episodes) == count:
            return episodes
    raise DataError(f"The expert of {env} succeeded {len(episodes)} times, and not {count}")


def record(folder: Path, episodes: Sequence[Episode], task: str = "") -> Path:
    """Adds episodes to a folder, as a robot's own loop would."""
    with EpisodeWriter(folder, image_format="png", description=HAND_AND_GRIP) as writer:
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


def clone(episodes: Sequence[Episode], chunk: int, seed: int) -> Any:
    """The predictor of a policy that is trained on these alone, as gin's `cloned/` says."""
    with tempfile.TemporaryDirectory() as name, gin.config_scope("cloned"):
        folder = Path(name)
        data = DefaultRecordInputGenerator(str(record(folder / "episodes", episodes)))
        return runs.learn(create_model(episodes[0], chunk), data, folder, seed)


def try_out(
    env: Any, predictor: Any, seeds: Iterable[int], num_filmed: int = 0
) -> Iterator[trials.Rollout]:
    """Runs the default policy in each layout."""
    policy = RegressionPolicy(predictor)
    for number, seed in enumerate(seeds):
        yield trials.play(env, policy, seed, film=number < num_filmed)
