"""How an episode's steps become samples. Needs only NumPy, so the robot uses it too."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor2robot.errors import ConfigError

HISTORY_MASK = "history_mask"
CHUNK_MASK = "chunk_mask"


@dataclasses.dataclass(frozen=True)
class EpisodeWindow:
    """Makes one sample of each step t of an episode.

    Steps before the start repeat the first step, and steps past the end repeat the last. A model
    that declares the feature `history_mask` [history] or the label `chunk_mask` [chunk] gets 1 for
    real steps and 0 for repeats.

    Attributes:
      history: Every feature spec starts with an axis of this size, holding steps
        t - history + 1 to t. None: features have no such axis.
      chunk: Every label spec starts with an axis of this size, holding steps t to t + chunk - 1.
        None: labels have no such axis.
    """

    history: int | None = None
    chunk: int | None = None

    def __post_init__(self) -> None:
        for name, size in dataclasses.asdict(self).items():
            if size is not None and (not isinstance(size, int) or size < 1):
                raise ConfigError(
                    f"EpisodeWindow.{name}: expected None or 1 or more, found {size!r}"
                )

    @property
    def history_offsets(self) -> np.ndarray | None:
        """The steps that a sample's features hold, relative to t."""
        return None if self.history is None else np.arange(1 - self.history, 1)

    @property
    def chunk_offsets(self) -> np.ndarray | None:
        """The steps that a sample's labels hold, relative to t."""
        return None if self.chunk is None else np.arange(self.chunk)

    def window_features(self, episode: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Returns the [T, ...] arrays of `episode` as [T, history, ...], with `history_mask`."""
        return _gather(episode, self.history_offsets, HISTORY_MASK)

    def window_labels(self, episode: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Returns the [T, ...] arrays of `episode` as [T, chunk, ...], with `chunk_mask`."""
        return _gather(episode, self.chunk_offsets, CHUNK_MASK)


def _gather(
    episode: Mapping[str, Any], offsets: np.ndarray | None, mask_key: str
) -> dict[str, np.ndarray]:
    arrays = {key: np.asarray(value) for key, value in episode.items()}
    if offsets is None or not arrays:
        return arrays
    length = len(next(iter(arrays.values())))
    steps = np.arange(length)[:, None] + offsets
    clipped = np.clip(steps, 0, length - 1)
    windows = {key: array[clipped] for key, array in arrays.items()}
    return {**windows, mask_key: (steps == clipped).astype(np.float32)}
