"""How an episode's steps become samples. Needs only NumPy, so the robot uses it too."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor2robot.errors import ConfigError

Arrays = dict[str, np.ndarray]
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

    def window_features(self, episode: Mapping[str, Any], steps: Any = None) -> Arrays:
        """Returns the [T, ...] arrays of `episode` as [T, history, ...], with `history_mask`.

        With `steps`, it returns the samples of those steps alone.
        """
        return _gather(episode, steps, self.history_offsets, HISTORY_MASK)

    def window_labels(self, episode: Mapping[str, Any], steps: Any = None) -> Arrays:
        """Returns the [T, ...] arrays of `episode` as [T, chunk, ...], with `chunk_mask`."""
        return _gather(episode, steps, self.chunk_offsets, CHUNK_MASK)


def _gather(
    episode: Mapping[str, Any], steps: Any, offsets: np.ndarray | None, mask_key: str
) -> Arrays:
    arrays = {key: np.asarray(value) for key, value in episode.items()}
    length = len(next(iter(arrays.values()), ()))
    if offsets is None or not arrays:
        is_whole = steps is None or len(steps) == length
        return arrays if is_whole else {key: array[steps] for key, array in arrays.items()}
    covered = (np.arange(length) if steps is None else steps)[:, None] + offsets
    clipped = np.clip(covered, 0, length - 1)
    windows = {key: array[clipped] for key, array in arrays.items()}
    return {**windows, mask_key: (covered == clipped).astype(np.float32)}
