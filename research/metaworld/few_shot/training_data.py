"""The expert's episodes of the training types, and the tasks that are made from them."""

import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gin
import numpy as np
import tensorflow as tf

from tensor2robot._internal import fs
from tensor2robot.data import AbstractInputGenerator
from tensor2robot.meta_learning.experiments import runs
from tensor2robot.research.metaworld.acting import Arrays
from tensor2robot.research.metaworld.few_shot import scene
from tensor2robot.research.metaworld.few_shot.scene import Episode, FewShotEnv
from tensor2robot.specs import TensorSpecStruct

_HIGH_NOISE = 0.5
_HORIZON = 250  # The expert rarely recovers later than this.
_FORMAT_VERSION = 1


class Recording(NamedTuple):
    """One type's episodes.

    Attributes:
      demos: Successful, and recorded as those of a new type are.
      noisy: With far more noise. They show the states that a policy reaches by its own mistakes.
    """

    demos: list[Episode]
    noisy: list[Episode]


@gin.configurable
def record_task_types(
    task_types: Sequence[str],
    folder: Path,
    demos: int = 20,
    noisy: int = 12,
) -> list[Recording]:
    """Reads each type's recording, or makes it. The same ones serve every training seed.

    Each has `demos` demonstrations and `noisy` episodes with far more noise.
    """
    folder.mkdir(parents=True, exist_ok=True)
    found = []
    for index in runs.progress(len(task_types), "Collecting demonstrations"):
        if not (path := folder / f"{task_types[index]}-{demos}-{noisy}.npz").exists():
            _record(path, FewShotEnv(task_types[index], _HORIZON), task_types[index], demos, noisy)
        with np.load(path) as file:
            arrays = [file[name] for name in Episode._fields]
            spans = itertools.pairwise([0, *file["ends"]])
            episodes = [Episode(*(a[start:end] for a in arrays)) for start, end in spans]
        found.append(Recording(episodes[:demos], episodes[demos:]))
    return found


def _record(path: Path, env: FewShotEnv, task_type: str, demos: int, noisy: int) -> None:
    number, episodes = scene.list_task_types().index(task_type), []
    for n in range(demos + noisy):
        if n < demos:
            episodes.append(scene.demonstrate_until_success(env, 0, "train", number, 0, n))
        else:
            seed = runs.derive_seed(0, "train", number, 1, n - demos)
            episodes.append(scene.demonstrate(env, seed, _HIGH_NOISE)[0])
    ends, file = np.cumsum([len(episode.states) for episode in episodes]), io.BytesIO()
    arrays = scene.join_episodes(episodes)._asdict()
    np.savez(file, format_version=_FORMAT_VERSION, ends=ends, **arrays)
    fs.write_bytes(path, file.getvalue())


Augmentation = Callable[[np.random.Generator, np.ndarray, np.ndarray], tuple[Any, Any]]

_NUM_DEMOS, _NUM_QUERIES = 5, 4  # Episodes on each side of a task.
_SHIFT = (0.08, 0.08, 0.02)


class FewShotTrainingData:
    """Makes tasks from the training types' recordings, which each need 9 demonstrations.

    `augmentation` turns one task's states and actions into another's.
    """

    def __init__(self, task_types: Sequence[Recording], augmentation: Augmentation) -> None:
        self._demos = [task_type.demos for task_type in task_types]
        self._noisy = [scene.join_episodes(task_type.noisy) for task_type in task_types]
        self._augmentation = augmentation
        self.state_size = self._noisy[0].states.shape[1]

    def draw_task(
        self,
        rng: np.random.Generator,
        num_condition: int,
        num_inference: int,
        noisy_share: float,
        augment: bool,
    ) -> tuple[Arrays, Arrays]:
        """One type's samples: some from five demonstrations, and then some from other episodes."""
        task_type = rng.integers(len(self._demos))
        episodes = [self._demos[task_type][n] for n in rng.permutation(len(self._demos[task_type]))]
        demos, others = (
            scene.join_episodes(episodes[:_NUM_DEMOS]),
            episodes[_NUM_DEMOS:][:_NUM_QUERIES],
        )
        rows = np.resize(rng.permutation(len(demos.states)), num_condition)
        states, actions = [demos.states[rows]], [demos.actions[rows]]
        num_noisy = round(num_inference * noisy_share)
        clean = scene.join_episodes(others)
        for source, count in (
            (clean, num_inference - num_noisy),
            (self._noisy[task_type], num_noisy),
        ):
            rows = rng.integers(len(source.states), size=count)
            states.append(source.states[rows])
            actions.append(source.intended[rows])
        order = np.r_[:num_condition, num_condition + rng.permutation(num_inference)]
        state, action = np.concatenate(states)[order], np.concatenate(actions)[order]
        if augment:
            state, action = self._augmentation(rng, state, action)
        return {"state": state}, {"action": action}


@gin.configurable
class MixedTypes(AbstractInputGenerator):
    """Batches of samples from all the training types, with nothing to tell the types apart."""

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

        shapes = [
            x.shape[1:] for side in self._task(np.random.default_rng(0)) for x in side.values()
        ]
        specs = tuple(tf.TensorSpec([None, request.batch_size, *shape]) for shape in shapes)
        batches = tf.data.Dataset.from_generator(blocks, output_signature=specs).unbatch()
        return batches.map(lambda x, y: (TensorSpecStruct(state=x), TensorSpecStruct(action=y)))


def move_scene(rng: np.random.Generator, state: np.ndarray, action: np.ndarray) -> tuple[Any, Any]:
    """A new task type: the scene mirrored, turned and shifted, and each object's mark moved."""
    angle = rng.uniform(-0.5, 0.5)
    cos, sin = np.cos(angle), np.sin(angle)
    turn = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]) * [rng.choice([-1, 1]), 1, 1]
    points, grip, has_second = scene.decode_state(state)
    points = points @ turn.T + rng.normal(size=3) * _SHIFT
    points[:, 1:] += rng.normal(size=(3, 3)) * 0.01
    moves = (action[..., :3].reshape(-1, 3) @ turn.T).reshape(action[..., :3].shape)
    action = np.concatenate([moves, action[..., 3:]], -1, dtype=np.float32)
    return scene.encode_state(points, grip, has_second), action
