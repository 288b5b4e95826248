"""Finding a new type's object and goal, from where the demonstrations' hand went."""

from collections.abc import Sequence
from typing import Any

import gin
import numpy as np

from tensor2robot.research.metaworld.pixels import camera

STRIDE = 4  # Pixels from one cell of a heat map to the next.
CELLS = (np.mgrid[: camera.SHAPE[0] : STRIDE, : camera.SHAPE[1] : STRIDE] + (STRIDE - 1) / 2)[::-1]
CELLS = CELLS.reshape(2, -1).T.astype(np.float32)

_WINDOW = 7.0
_FINGERTIPS = np.array([0, 0, -0.045])  # From the hand's own position.
_PICTURES_PER_DEMO = 8


@gin.configurable
class Eyes:
    """Gives a heat map of the object and one of the goal, and adapts them to a task type.

    In a scene that it never saw, the encoder cannot know which thing is the object. A demonstration
    tells: it is where the hand closes, and then in the hand, and the goal is near where the hand
    ends. Adapting adds a linear function of each cell's features that puts the maps' weight there.

    Args:
      encoder: A `PointFinder`'s predictor.
      num_steps: Of adapting. With 0, the maps stay the encoder's own.
      spreads: How many pixels from those places the object and the goal may be.
      penalty: On the function's squared weights.
    """

    def __init__(
        self,
        encoder: Any,
        num_steps: int = 40,
        spreads: Sequence[float] = (4.0, 10.0),
        penalty: float = 0.03,
    ) -> None:
        self._encoder, self._num_steps, self._penalty = encoder, num_steps, penalty
        self._spreads = np.array(spreads, np.float32)[:, None]
        self._weights: np.ndarray | None = None

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """The [pictures, 2, cells] logits."""
        outputs = self._encoder.predict({"image": frames})
        if self._weights is None:
            return outputs["inference_output"]
        return outputs["inference_output"] + self._weights @ outputs["features"].swapaxes(1, 2)

    def adapt(self, demos: Sequence[tuple[np.ndarray, ...]]) -> None:
        """Forgets the last task, and learns from each picture's (hand, opening, picture)."""
        frames, places = [], []
        for hand, opening, pictures in demos:
            closed = np.argmax(opening < (opening.max() + opening.min()) / 2)
            # Early pictures count most, since the hand has yet to find the object.
            chosen = (np.linspace(0, 1, _PICTURES_PER_DEMO) ** 1.5 * (len(hand) - 1)).astype(int)
            frames += [pictures[n] for n in chosen]
            places += [hand[[max(n, int(closed)), -1]] + _FINGERTIPS for n in chosen]
        outputs = self._encoder.predict({"image": np.array(frames)})
        features, pixels = outputs["features"], camera.project(np.array(places))
        nearness = -squares(pixels.astype(np.float32)) / (2 * self._spreads**2)
        weights, momentum = np.zeros((2, 2, features.shape[-1]), np.float32)
        for step in range(self._num_steps):
            maps = outputs["inference_output"] + weights @ features.swapaxes(1, 2)
            gradient = ((_softmax(maps) - _softmax(maps + nearness)) @ features).mean(0)
            gradient += self._penalty * weights
            momentum += 0.2 * (gradient / (gradient.std(1, keepdims=True) + 1e-6) - momentum)
            weights -= 0.15 * (1 - step / self._num_steps) * momentum
        self._weights = weights


class Tracker:
    """Turns one episode's heat maps into pixels. A goal stays still, so its maps are averaged."""

    def __init__(self) -> None:
        self._goal, self._count = np.zeros(len(CELLS), np.float32), 0

    def see(self, maps: np.ndarray) -> np.ndarray:
        """The [2, 2] mean of each map near its peak. A whole map's lies between two candidates."""
        self._goal, self._count = self._goal + maps[1], self._count + 1
        maps = np.stack([maps[0], self._goal / self._count])
        is_near = squares(CELLS[maps.argmax(-1)]) < _WINDOW**2
        return _softmax(np.where(is_near, maps, -np.inf)) @ CELLS


def squares(pixels: Any) -> Any:
    """The [..., cells] squared distances of [..., 2] pixels, as arrays or as tensors."""
    return (pixels[..., :1] - CELLS[:, 0]) ** 2 + (pixels[..., 1:] - CELLS[:, 1]) ** 2


def _softmax(logits: np.ndarray) -> np.ndarray:
    # The floor keeps away subnormal numbers, on which a CPU is very slow.
    weights = np.exp(np.maximum(logits - logits.max(-1, keepdims=True), -50))
    return weights / weights.sum(-1, keepdims=True)
