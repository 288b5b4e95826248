"""Statistics of a stream of values."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensor2robot.errors import NonFiniteError
from tensor2robot.specs.motion import FEW_LEVELS, find_idle_scales

METHODS = ("standard", "range")
# A spread this small, beside 1 or beside the value itself, is rounding and not motion.
_CONSTANT = 1e-6


class Affine(NamedTuple):
    """Normalises x to (x - offset) / scale."""

    offset: np.ndarray
    scale: np.ndarray

    def to_json(self) -> dict[str, Any]:
        return {"offset": self.offset.tolist(), "scale": self.scale.tolist()}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Affine":
        return cls(np.array(fields["offset"]), np.array(fields["scale"]))


class RunningStatistics:
    """The mean, deviation and range of each column of the rows that it has been given."""

    def __init__(self, columns: int) -> None:
        self.count = np.zeros(columns)
        self.mean = np.zeros(columns)
        self.minimum = np.full(columns, np.inf)
        self.maximum = np.full(columns, -np.inf)
        self._squares = np.zeros(columns)
        self._levels: list[set[float]] = [set() for _ in range(columns)]  # The first few values.

    def add(self, values: np.ndarray, is_real: np.ndarray) -> None:
        """Takes in the entries of float64 [rows, columns] `values` where `is_real` holds."""
        count = is_real.sum(0)
        mean = values.sum(0, where=is_real) / np.maximum(count, 1)
        squares = np.square(np.where(is_real, values, mean) - mean).sum(0)
        # Merging centred sums stays exact for a joint that moves little, far from zero.
        share, shift = count / np.maximum(self.count + count, 1), mean - self.mean
        self._squares += squares + np.square(shift) * self.count * share
        self.mean += shift * share
        self.count += count
        self.minimum = np.minimum(self.minimum, values.min(0, where=is_real, initial=np.inf))
        self.maximum = np.maximum(self.maximum, values.max(0, where=is_real, initial=-np.inf))
        for column, levels in enumerate(self._levels):
            if len(levels) <= FEW_LEVELS:
                levels.update(np.unique(values[is_real[:, column], column])[: FEW_LEVELS + 1])

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(self._squares / np.maximum(self.count, 1))

    def affine(self, method: str, shape: Sequence[int], is_sensor: bool = False) -> Affine:
        """The map to mean 0 and deviation 1 ("standard"), or onto [-1, 1] ("range")."""
        offset, scale = self.mean, self.deviation
        if method == "range":
            low, high = np.where(self.count, self.minimum, 0), np.where(self.count, self.maximum, 0)
            offset, scale = (high + low) / 2, (high - low) / 2
        if is_sensor:
            levels = np.array([len(levels) for levels in self._levels])
            scale = np.maximum(scale, find_idle_scales(self.mean, self.deviation, levels))
        scale = np.where(scale > _CONSTANT * np.maximum(1, np.abs(offset)), scale, 1.0)
        return Affine(offset.reshape(shape), scale.reshape(shape))


def real_rows(
    batch: Mapping[str, Any], key: str, mask_key: str, columns: int
) -> tuple[np.ndarray, np.ndarray]:
    """A tensor as [rows, columns], and which of its entries are not padding."""
    values = np.asarray(batch[key]).astype(np.float64)
    masks = [np.asarray(batch[mask_key]) != 0] if mask_key in batch else []
    if f"{key}_length" in batch and values.ndim >= 2:
        masks.append(np.arange(values.shape[1]) < np.asarray(batch[f"{key}_length"])[:, None])
    is_real = np.ones(values.shape, bool)
    for mask in masks:
        if mask.shape == values.shape[: mask.ndim]:
            is_real &= mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim))
    if not np.isfinite(values[is_real]).all():
        raise NonFiniteError(
            f"Cannot normalise {key!r}: the training data has NaN or infinite values of it. "
            "`t2r inspect` finds them."
        )
    return values.reshape(-1, columns), is_real.reshape(-1, columns)
