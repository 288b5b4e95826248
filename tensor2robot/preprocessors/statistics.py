"""Statistics of a stream of values."""

import numpy as np


class RunningStatistics:
    """The mean, deviation and range of each column of the rows that it has been given."""

    def __init__(self, columns: int) -> None:
        self.count = np.zeros(columns)
        self.mean = np.zeros(columns)
        self.minimum = np.full(columns, np.inf)
        self.maximum = np.full(columns, -np.inf)
        self._squares = np.zeros(columns)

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

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(self._squares / np.maximum(self.count, 1))
