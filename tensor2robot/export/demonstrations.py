"""A task's demonstrations, and how files and messages hold them."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence

import numpy as np

from tensor2robot.errors import DataError
from tensor2robot.export.arrays import Arrays, batch_size
from tensor2robot.export.manifest import under
from tensor2robot.specs.description import Description

_PREFIX = "demonstrations/"
_INDEX = f"{_PREFIX}index"


@dataclasses.dataclass(frozen=True, eq=False)
class Demonstration:
    """One episode, or one batch of samples, that a task was adapted on.

    Args:
      name: Where it came from, such as a file and a record's number.
      task: The name of the task that it was recorded for, or "".
      is_episode: Whether its rows are steps in order, which are windowed as in training.
        Otherwise they are samples as the model takes them.
      arrays: Read-only arrays with one row each, as `features/<key>` and `labels/<key>`.
      description: What its recording says that its streams mean.
    """

    name: str
    task: str
    is_episode: bool
    arrays: Mapping[str, np.ndarray] = dataclasses.field(repr=False)
    description: Description = dataclasses.field(default_factory=Description, repr=False)

    def __post_init__(self) -> None:
        for array in self.arrays.values():
            array.flags.writeable = False

    @property
    def num_steps(self) -> int:
        """The number of steps or samples."""
        return batch_size(dict(self.arrays))

    @functools.cached_property
    def digest(self) -> str:
        """The same for two copies of one recording, whatever they are called."""
        digest = hashlib.sha256()
        for key, array in sorted(self.arrays.items()):
            digest.update(f"{key}{array.shape}".encode())
            digest.update(np.ascontiguousarray(_to_stored(array)).data)
        return digest.hexdigest()

    def __str__(self) -> str:
        rows = "step" if self.is_episode else "sample"
        text = f"{self.name}: {self.num_steps} {rows if self.num_steps == 1 else rows + 's'}"
        return f"{text} of {self.task!r}" if self.task else text


def pack(demonstrations: Sequence[Demonstration]) -> Arrays:
    """Flat arrays, none of objects, for a file or a message."""
    if not demonstrations:
        return {}
    arrays = {
        f"{_PREFIX}{number}/{key}": _to_stored(value)
        for number, demonstration in enumerate(demonstrations)
        for key, value in demonstration.arrays.items()
    }
    index = [[d.name, d.task, d.is_episode, d.description.to_json()] for d in demonstrations]
    return arrays | {_INDEX: np.frombuffer(json.dumps(index).encode(), np.uint8)}


def unpack(arrays: Mapping[str, np.ndarray]) -> tuple[Demonstration, ...]:
    """The inverse of `pack`. Other keys are ignored."""
    packed = under(_PREFIX, arrays)
    if not packed:
        return ()
    groups: dict[str, Arrays] = {}
    demonstrations = []
    try:
        for path, value in packed.items():
            number, _, key = path.partition("/")
            groups.setdefault(number, {})[key] = _from_stored(value)
        index = json.loads(groups.pop("index")[""].tobytes())
        for position, (name, task, is_episode, *fields) in enumerate(index):
            description = Description.from_json(fields[0] if fields else None)  # Since version 3.
            own = groups.pop(str(position))
            demonstrations.append(
                Demonstration(str(name), str(task), bool(is_episode), own, description)
            )
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise DataError(f"The demonstrations are damaged ({error!r})") from error
    if groups:
        raise DataError("The demonstrations are damaged: some are missing from their index")
    return tuple(demonstrations)


def _to_stored(array: np.ndarray) -> np.ndarray:
    """NumPy drops a string's last bytes if they are zeros, so each gets a full stop."""
    if array.dtype != object:
        return array
    return np.array([item + b"." for item in array.flat], "S").reshape(array.shape)


def _from_stored(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "S":
        return array
    return np.array([bytes(item)[:-1] for item in array.flat], object).reshape(array.shape)
