"""Demonstrations of the training kinds, and the tasks that are made from them."""

import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot import _files
from tensor2robot.data import AbstractInputGenerator
from tensor2robot.research import experiment
from tensor2robot.research.metaworld.few_shot import scene
from tensor2robot.research.metaworld.few_shot.scene import Episode
from tensor2robot.specs import TensorSpecStruct

Arrays = dict[str, np.ndarray]

_NUM_DEMOS, _NUM_ASKED = 5, 4  # Episodes on each side of a task.
_STRAY_NOISE = 0.5
_HORIZON = 250  # The expert rarely recovers later than this.
_SHIFT = (0.08, 0.08, 0.02)
_FORMAT_VERSION = 1


@gin.configurable
class FewShotTrainingData:
    """Records the expert on each kind, once. The same recordings serve every training seed.

    Args:
      kinds: To train on.
      folder: Keeps the recordings.
      episodes_per_kind: Successful demonstrations, recorded as those of a new kind are. At least 9.
      strays_per_kind: Further episodes with far more noise, which show the states that a policy
        reaches by its own mistakes.
    """

    def __init__(
        self,
        kinds: Sequence[str],
        folder: Path,
        episodes_per_kind: int = 20,
        strays_per_kind: int = 12,
    ) -> None:
        self._demos: list[list[Episode]] = []
        self._strays: list[Episode] = []
        folder.mkdir(parents=True, exist_ok=True)
        for index in experiment.progress(len(kinds), "Collecting demonstrations"):
            path = folder / f"{kinds[index]}-{episodes_per_kind}-{strays_per_kind}.npz"
            if not path.exists():
                _save(path, _record(kinds[index], episodes_per_kind, strays_per_kind))
            episodes = _load(path)
            self._demos.append(episodes[:episodes_per_kind])
            self._strays.append(scene.joined(episodes[episodes_per_kind:]))

    def task(
        self, rng: np.random.Generator, shown: int, asked: int, stray_share: float, augment: bool
    ) -> tuple[Arrays, Arrays]:
        """One kind's samples: `shown` from five noisy demonstrations, then `asked` from others."""
        kind = rng.integers(len(self._demos))
        episodes = [self._demos[kind][n] for n in rng.permutation(len(self._demos[kind]))]
        demos, others = scene.joined(episodes[:_NUM_DEMOS]), episodes[_NUM_DEMOS:][:_NUM_ASKED]
        rows = np.resize(rng.permutation(len(demos.states)), shown)
        states, actions = [demos.states[rows]], [demos.actions[rows]]
        strays = round(asked * stray_share)
        for source, count in ((scene.joined(others), asked - strays), (self._strays[kind], strays)):
            rows = rng.integers(len(source.states), size=count)
            states.append(source.states[rows])
            actions.append(source.intended[rows])
        order = np.r_[:shown, shown + rng.permutation(asked)]
        state, action = np.concatenate(states)[order], np.concatenate(actions)[order]
        if augment:
            state, action = _moved(rng, state, action)
        return {"state": state}, {"action": action}


@gin.configurable
class MixedKinds(AbstractInputGenerator):
    """Batches of samples from all the training kinds, with nothing to tell the kinds apart.

    Args:
      task: Draws one kind's samples with the generator that it gets.
      batch_size: The number of samples.
    """

    def __init__(
        self, task: Callable[[np.random.Generator], tuple[Arrays, Arrays]], batch_size: int = 256
    ) -> None:
        super().__init__(batch_size)
        self._task = task

    def create_dataset(self, mode: str, params: Any = None) -> tf.data.Dataset:
        request = self.resolve_params(mode, params)

        def blocks() -> Iterator[tuple[np.ndarray, ...]]:
            for number in itertools.count(request.start_step):
                rng = np.random.default_rng([request.seed, number])
                tasks = [self._task(rng) for _ in range(request.batch_size)]
                # Each batch has one sample of every task.
                yield (
                    np.stack([features["state"] for features, _ in tasks], 1),
                    np.stack([labels["action"] for _, labels in tasks], 1),
                )

        shapes = [scene.STATE_SIZE], [scene.WINDOW.chunk, 4]
        specs = tuple(tf.TensorSpec([None, request.batch_size, *shape]) for shape in shapes)
        batches = tf.data.Dataset.from_generator(blocks, output_signature=specs).unbatch()
        return batches.map(lambda x, y: (TensorSpecStruct(state=x), TensorSpecStruct(action=y)))


def _moved(rng: np.random.Generator, state: np.ndarray, action: np.ndarray) -> tuple[Any, Any]:
    """A new kind of task: the scene mirrored, turned and shifted, and each object's mark moved."""
    angle = rng.uniform(-0.5, 0.5)
    cos, sin = np.cos(angle), np.sin(angle)
    turn = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]) * [rng.choice([-1, 1]), 1, 1]
    points, grip, has_second = scene.parts_of(state)
    points = points @ turn.T + rng.normal(size=3) * _SHIFT
    points[:, 1:] += rng.normal(size=(3, 3)) * 0.01
    moves = (action[..., :3].reshape(-1, 3) @ turn.T).reshape(action[..., :3].shape)
    action = np.concatenate([moves, action[..., 3:]], -1, dtype=np.float32)
    return scene.state_of(points, grip, has_second), action


def _record(kind: str, demos: int, strays: int) -> list[Episode]:
    env, number = scene.FewShotEnv(kind, _HORIZON), scene.all_kinds().index(kind)
    seeds = [experiment.seed_of(0, "train", number, 1, n) for n in range(strays)]
    return [scene.successful(env, 0, "train", number, 0, n) for n in range(demos)] + [
        scene.demonstrate(env, seed, _STRAY_NOISE)[0] for seed in seeds
    ]


def _save(path: Path, episodes: list[Episode]) -> None:
    ends = np.cumsum([len(episode.states) for episode in episodes])
    file = io.BytesIO()
    np.savez(file, format_version=_FORMAT_VERSION, ends=ends, **scene.joined(episodes)._asdict())
    _files.write_bytes(path, file.getvalue())


def _load(path: Path) -> list[Episode]:
    with np.load(path) as file:
        arrays, ends = [file[name] for name in Episode._fields], file["ends"]
    return [
        Episode(*(a[start:end] for a in arrays)) for start, end in itertools.pairwise([0, *ends])
    ]
