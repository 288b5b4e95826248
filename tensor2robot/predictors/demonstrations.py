"""What a task keeps of its demonstrations, and the samples that `adapt` takes from them."""

import dataclasses
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot.errors import ConfigError, DataError, SpecError
from tensor2robot.export.array_spec import Arrays, ArraySpec, batch_size, made_up_batch
from tensor2robot.export.manifest import ADAPT, FEATURES, LABELS, Manifest, under
from tensor2robot.predictors.checks import InputChecker
from tensor2robot.specs.window import CHUNK_MASK, HISTORY_MASK, EpisodeWindow

_PREFIX = "demonstrations/"
_INDEX = f"{_PREFIX}index"

_log = logging.getLogger("tensor2robot")


@dataclasses.dataclass(frozen=True, eq=False)
class Demonstration:
    """One episode, or one batch of samples, that a task was adapted on.

    Args:
      name: Where it came from, such as a file and a record's number.
      task: The name of the task that it was recorded for, or "".
      is_episode: Whether its rows are steps in order, which are windowed as in training.
        Otherwise they are samples as the model takes them.
      arrays: Read-only arrays with one row each, as `features/<key>` and `labels/<key>`.
    """

    name: str
    task: str
    is_episode: bool
    arrays: Mapping[str, np.ndarray] = dataclasses.field(repr=False)

    @property
    def num_steps(self) -> int:
        """The number of steps or samples."""
        return batch_size(dict(self.arrays))

    def __str__(self) -> str:
        rows = f"{'step' if self.is_episode else 'sample'}{'s' * (self.num_steps != 1)}"
        return f"{self.name}: {self.num_steps} {rows}" + f" of {self.task!r}" * bool(self.task)


def checked(
    values: Mapping[str, Any], manifest: Manifest, name: str, is_episode: bool, task: str = ""
) -> Demonstration:
    """A demonstration with its own copy of `features/...` and `labels/...`, as the specs ask."""
    batch = _check(values, manifest, name, is_episode)
    arrays = {key: np.array(value) for key, value in batch.items()}  # Control loops reuse buffers.
    return _read_only(name, task, is_episode, arrays)


def as_tuple(items: Iterable[Demonstration]) -> tuple[Demonstration, ...]:
    """Raises `ConfigError` for anything but demonstrations."""
    found = tuple(items) if isinstance(items, Iterable) else (items,)
    if strays := [item for item in found if not isinstance(item, Demonstration)]:
        raise ConfigError(
            f"Expected a predictor's demonstrations, found a {type(strays[0]).__name__}. For "
            "arrays or a path, call adapt_to_episodes."
        )
    return found


def count_samples(demonstrations: Sequence[Demonstration]) -> int:
    """One for each step, or for each sequence."""
    return sum(shown.num_steps for shown in demonstrations)


def to_samples(demonstrations: Sequence[Demonstration], manifest: Manifest) -> Arrays:
    """One batch of `features/...` and `labels/...`.

    Only the rows that `adapt` would keep are joined, so memory is bounded by `max_samples`.
    """
    specs, window = manifest.inputs(ADAPT), manifest.episode_window or EpisodeWindow()
    if not demonstrations:
        return made_up_batch(specs, 0)
    batches = [_check(d.arrays, manifest, d.name, d.is_episode) for d in demonstrations]
    count = sum(map(batch_size, batches))
    size = min(count, manifest.max_samples or count)
    kept = np.arange(size) * count // max(size, 1)
    columns: dict[str, list[np.ndarray]] = {key: [] for key in specs}
    for shown, batch in zip(demonstrations, batches, strict=True):
        steps = batch_size(batch)
        rows = kept[(kept >= 0) & (kept < steps)] if size < count else slice(None)
        kept -= steps
        if shown.is_episode:
            features = window.window_features(under(FEATURES, batch))
            labels = window.window_labels(under(LABELS, batch))
            batch = prefixed(FEATURES, features) | prefixed(LABELS, labels)
        for key, column in columns.items():
            column.append(batch[key][rows].astype(specs[key].dtype, copy=False))
    return {key: join(column, specs[key], key) for key, column in columns.items()}


def without(demonstrations: Sequence[Demonstration], indices: Sequence[int]) -> list[Demonstration]:
    """All but those at these positions."""
    count = len(demonstrations)
    for index in indices:
        if not isinstance(index, int | np.integer) or not -count <= index < count:
            known = f"one of 0 to {count - 1}" if count else "a task that has some"
            raise ConfigError(f"Cannot drop the demonstration {index!r}: expected {known}")
    dropped = {index % count for index in indices}
    return [shown for number, shown in enumerate(demonstrations) if number not in dropped]


def warn_of_problems(demonstrations: Sequence[Demonstration], adapted: Manifest) -> None:
    """Says whatever makes a task less than its demonstrations promise."""
    facts = adapted.adapted_on or {}
    report, count = facts.get("report", {}), facts.get("num_samples", 0)
    if len(tasks := sorted({shown.task for shown in demonstrations} - {""})) > 1:
        _log.warning("These demonstrations were recorded for several tasks: %s.", tasks)
    if (used := report.get("samples_used", min(count, adapted.max_samples or count))) < count:
        _log.warning(
            "The demonstrations were thinned from %d samples to %d, this model's max_samples.",
            count,
            used,
        )
    if report.get("diverged"):
        _log.warning(
            "Adapting diverged, so the policy may not fit this task (%s). Check the "
            "demonstrations and their units.",
            report,
        )


def pack(demonstrations: Sequence[Demonstration]) -> Arrays:
    """Flat arrays, none of objects, for a file or a message."""
    arrays = {
        f"{_PREFIX}{number}/{key}": _fixed_width(value) if value.dtype == object else value
        for number, shown in enumerate(demonstrations)
        for key, value in shown.arrays.items()
    }
    index = json.dumps([[shown.name, shown.task, shown.is_episode] for shown in demonstrations])
    return arrays | {_INDEX: np.frombuffer(index.encode(), np.uint8)} if demonstrations else {}


def unpack(arrays: Mapping[str, np.ndarray]) -> tuple[Demonstration, ...]:
    """The inverse of `pack`. Other keys are ignored."""
    if not (packed := under(_PREFIX, arrays)):
        return ()
    groups: dict[str, Arrays] = {}
    try:
        for path, value in packed.items():
            number, _, key = path.partition("/")
            groups.setdefault(number, {})[key] = (
                _strings(value) if value.dtype.kind == "S" else value
            )
        index = json.loads(groups.pop("index")[""].tobytes())
        demonstrations = tuple(
            _read_only(str(name), str(task), bool(is_episode), groups.pop(str(number)))
            for number, (name, task, is_episode) in enumerate(index)
        )
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise DataError(f"The demonstrations are damaged ({error!r})") from error
    if groups:
        raise DataError("The demonstrations are damaged: some are missing from their index")
    return demonstrations


def prefixed(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `under`."""
    return {prefix + key: value for key, value in named.items()}


def join(arrays: list[np.ndarray], spec: ArraySpec, key: str) -> np.ndarray:
    """Concatenates batches, padding sequences and ragged lists. It empties `arrays` as it goes."""
    shapes = sorted({array.shape[1:] for array in arrays})
    is_ragged = spec.varlen_default_value is not None
    if len({shape[spec.is_sequence + is_ragged :] for shape in shapes}) > 1:
        raise SpecError(f"{key}: expected one shape in all the demonstrations, found {shapes}")
    shape = (sum(map(len, arrays)), *map(max, zip(*shapes, strict=True)))
    joined, end = np.zeros(shape, spec.dtype), shape[0]
    if len(shapes) > 1 and (is_ragged or spec.dtype == object):
        joined[...] = spec.varlen_default_value if is_ragged else b""
    while arrays:  # Zeros take no memory until they are written, so no frame is held twice.
        array = arrays.pop()
        joined[(slice(end - len(array), end), *map(slice, array.shape[1:]))] = array
        end -= len(array)
    return joined


def _check(values: Mapping[str, Any], manifest: Manifest, name: str, is_episode: bool) -> Arrays:
    specs = manifest.inputs(ADAPT)
    if not is_episode:
        return InputChecker(specs, f"The samples of {name}")(dict(values))[0]
    window = manifest.episode_window or EpisodeWindow()
    steps = _per_step(specs, FEATURES, window.history, HISTORY_MASK)
    steps |= _per_step(specs, LABELS, window.chunk, CHUNK_MASK)
    return InputChecker(steps, f"The steps of {name}", rows="number of steps")(dict(values))[0]


def _per_step(
    specs: dict[str, ArraySpec], side: str, size: int | None, mask: str
) -> dict[str, ArraySpec]:
    own = under(side, specs)
    if size is not None:
        own = {key: spec.replace(shape=spec.shape[1:]) for key, spec in own.items() if key != mask}
    return prefixed(side, own)


def _read_only(name: str, task: str, is_episode: bool, arrays: Arrays) -> Demonstration:
    for array in arrays.values():
        array.flags.writeable = False
    return Demonstration(name, task, is_episode, arrays)


def _fixed_width(strings: np.ndarray) -> np.ndarray:
    """NumPy drops a string's last bytes if they are zeros, so each gets a full stop."""
    return np.array([item + b"." for item in strings.flat], "S").reshape(strings.shape)


def _strings(array: np.ndarray) -> np.ndarray:
    return np.array([bytes(item)[:-1] for item in array.flat], object).reshape(array.shape)
