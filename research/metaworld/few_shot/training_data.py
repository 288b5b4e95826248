"""The tasks that are made from the training kinds' recordings."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot.data import AbstractInputGenerator
from tensor2robot.research.metaworld.few_shot import scene
from tensor2robot.research.metaworld.few_shot.recordings import Recording
from tensor2robot.specs import TensorSpecStruct

Arrays = dict[str, np.ndarray]
Augmentation = Callable[[np.random.Generator, np.ndarray, np.ndarray], tuple[Any, Any]]

_NUM_DEMOS, _NUM_ASKED = 5, 4  # Episodes on each side of a task.
_SHIFT = (0.08, 0.08, 0.02)


class FewShotTrainingData:
    """Makes tasks from the training kinds' recordings.

    Args:
      kinds: Each needs 9 or more demonstrations.
      augmentation: Turns one task's states and actions into another's, with the given generator.
    """

    def __init__(self, kinds: Sequence[Recording], augmentation: Augmentation) -> None:
        self._demos = [kind.demos for kind in kinds]
        self._strays = [scene.joined(kind.strays) for kind in kinds]
        self._augmentation = augmentation
        self.state_size = self._strays[0].states.shape[1]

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
            state, action = self._augmentation(rng, state, action)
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

        shapes = [
            x.shape[1:] for side in self._task(np.random.default_rng(0)) for x in side.values()
        ]
        specs = tuple(tf.TensorSpec([None, request.batch_size, *shape]) for shape in shapes)
        batches = tf.data.Dataset.from_generator(blocks, output_signature=specs).unbatch()
        return batches.map(lambda x, y: (TensorSpecStruct(state=x), TensorSpecStruct(action=y)))


def moved(rng: np.random.Generator, state: np.ndarray, action: np.ndarray) -> tuple[Any, Any]:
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
