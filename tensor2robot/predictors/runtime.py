"""What a predictor asks of TensorFlow or LiteRT."""

import abc
from collections.abc import Callable, Mapping

import numpy as np

from tensor2robot.export.manifest import Manifest
from tensor2robot.predictors.checks import Arrays

Runner = Callable[[Arrays], Arrays]


class Runtime(abc.ABC):
    """One loaded export. Its weights never change.

    Attributes:
      initial_state: The state to act from when the export has no `serving_default`.
    """

    format: str
    manifest: Manifest
    initial_state: Arrays | None = None

    @abc.abstractmethod
    def runner(self, signature: str, state: Mapping[str, np.ndarray] | None = None) -> Runner:
        """A function from a checked batch to outputs. With `state`, features have no prefix."""

    @abc.abstractmethod
    def save(self, path: str, format: str, manifest: Manifest, state: Arrays | None) -> str:
        """Writes the export again, or with `state` one task's policy."""
