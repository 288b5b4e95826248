"""What an export format is given to write, and what it gives back. Needs no TensorFlow."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tensor2robot.errors import ExportError, NonFiniteError
from tensor2robot.export.arrays import Arrays
from tensor2robot.export.manifest import ACT, ADAPT, SERVING, STATE, SYSTEM, Manifest

if TYPE_CHECKING:
    from tensor2robot.export.signatures import Signature


class CannotAdaptError(ExportError):
    """A format can hold a model's predictions, but not its `adapt`."""


@dataclasses.dataclass(frozen=True)
class Export:
    """What a format's `write` is given.

    Args:
      signatures: TensorFlow functions by name. `serving_default` is always there. Only a format
        that declares `ADAPTS` is given `adapt` and `act`.
      manifest: To be stored, and given back by `load`.
      arrays: Likewise. They are a saved task's state and demonstrations.
      options: Settings that only some formats know, such as `warmup_batch_sizes`.
    """

    signatures: Mapping[str, "Signature"]
    manifest: Manifest
    arrays: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class Runtime(abc.ABC):
    """One loaded export, as a format's `load` returns it. Its weights never change.

    Args:
      manifest: The manifest that was written.
      arrays: The arrays that were written. If they hold a state, predictors call `act` with it in
        place of `serving_default`.

    Attributes:
      signatures: The TensorFlow functions, if there are any, for other formats to convert.
    """

    signatures: Mapping[str, "Signature"] | None = None

    def __init__(self, manifest: Manifest, arrays: Mapping[str, np.ndarray] | None = None) -> None:
        self.manifest, self.arrays = manifest, dict(arrays or {})

    @abc.abstractmethod
    def run(self, signature: str, inputs: Arrays) -> Arrays:
        """Returns a signature's outputs by name. Several threads may call it at once.

        Args:
          inputs: A checked batch of any size, with an array for each of the signature's inputs.
        """

    def bind(self, signature: str, state: Arrays) -> Callable[[Arrays], Arrays]:
        """Returns a function that runs a batch. Override it to prepare `state` only once.

        Args:
          state: The inputs that are the same in every call. They have no batch axis.
        """
        return lambda batch: self.run(signature, batch | state)

    def rewrite(self, path: str, manifest: Manifest, arrays: Arrays) -> None:
        """Writes the same model again without TensorFlow. A format that adapts must override it.

        Args:
          manifest: Takes the place of the model's own.
          arrays: Likewise.
        """
        raise ExportError("This format cannot be saved again. Copy it, or save its SavedModel.")

    @property
    def state(self) -> Arrays:
        """Those of `arrays` that `act` takes."""
        return state_of(self.arrays)

    @property
    def signature_names(self) -> list[str]:
        """The signatures that can be run."""
        if self.signatures is not None:
            return sorted(self.signatures)
        return [ACT if self.state else SERVING] + ([ADAPT] if self.manifest.learner else [])


def state_of(arrays: Mapping[str, np.ndarray]) -> Arrays:
    """The `state/...` entries, under their whole keys."""
    return {key: value for key, value in arrays.items() if key.startswith(STATE)}


def unknowns(keys: Iterable[str]) -> dict[str, str]:
    """Maps the key of each state entry that solves a system to the prefix of that system."""
    systems = {key.rpartition("/")[0] for key in keys if key.startswith(SYSTEM)}
    return {STATE + system.removeprefix(SYSTEM): system for system in systems}


def solved(adapted: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The outputs of `adapt`, with each system replaced by the state entry that solves it."""
    result = {key: value for key, value in adapted.items() if not key.startswith(SYSTEM)}
    for key, system in unknowns(adapted).items():
        matrix, rhs = adapted[f"{system}/matrix"], adapted[f"{system}/rhs"]
        try:
            result[key] = np.linalg.solve(matrix, rhs.astype(np.float64)).astype(rhs.dtype)
        except np.linalg.LinAlgError as error:
            raise NonFiniteError(
                f"Adapting has no solution for {key!r} ({error}). Check the demonstrations and "
                "their units."
            ) from error
    return result
