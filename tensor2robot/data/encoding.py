"""NumPy values to the entries of records, as specs describe them."""

import collections
import functools
import logging
import numbers
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

import numpy as np

from tensor2robot.data import pictures
from tensor2robot.data.schema import TASK
from tensor2robot.data.storage import (
    FLOAT_PNG,
    FLOATS,
    STRINGS,
    FeatureList,
    SequenceExample,
    Specs,
    describe,
    fill,
    flatten_values,
    format_of,
    is_raw,
    known_size,
    list_dtype,
    list_shape,
    named_specs,
    user_key,
)
from tensor2robot.errors import ConfigError, DataError, SpecError, did_you_mean
from tensor2robot.specs.array_spec import ArraySpec, to_array

# A tenth of a millimetre, milliradian or millisecond. float32 is this exact below 2,048.
MAX_ROUNDING = 1e-4
_MAX_PROTOBUF_BYTES = 2**31 - 1
_KEEP_FLOATS = (
    "To keep such values, give them a float64 spec of fixed shape with data_format='raw', or "
    "record episodes into a new folder with exact_floats=True."
)
_KEY_OVERHEAD = 32  # Bytes of tags and lengths around one key's steps, at most.

_log = logging.getLogger(__name__)


def encode_example(specs: Any, values: Any, jpeg_quality: int = 95) -> Any:
    """Returns one unbatched sample as a `tf.train.Example`, or a `SequenceExample` for sequences.

    Args:
      specs: A structure of specs.
      values: Arrays, lists or strings under the same keys. A sequence has a leading time axis. An
        image is an array (floats in [0, 1] for a float spec), or bytes that are encoded already.
      jpeg_quality: For images whose `data_format` is "jpeg".

    Raises:
      DataError: If a value does not match its spec.
      SpecError: If no record can hold a spec.
    """
    import tensorflow as tf  # The rest of this file runs on a robot.

    named, jpeg_quality = named_specs(specs), check_quality(jpeg_quality)
    record = to_record(named, to_arrays(named, flatten_values(values)), jpeg_quality, "A sample")
    is_sequence = any(spec.is_sequence for spec in named.values())
    return (tf.train.SequenceExample if is_sequence else tf.train.Example).FromString(record)


def check_quality(jpeg_quality: Any) -> int:
    """Returns `jpeg_quality` if it is one."""
    if not isinstance(jpeg_quality, numbers.Real) or jpeg_quality not in range(101):
        raise ConfigError(
            f"jpeg_quality: expected a whole number up to 100, such as 95, found {jpeg_quality!r}"
        )
    return int(float(jpeg_quality))


def infer_spec(key: str, value: Any, image_format: str = "jpeg") -> ArraySpec:
    """The spec for a value that has none. Pictures are images, and floats are float32."""
    if isinstance(value, bytes) and (image := pictures.peek_image(value)):
        return ArraySpec(image.shape, image.dtype, key, data_format=image.data_format)
    try:
        array = to_array(value)
    except (ValueError, TypeError) as error:
        raise DataError(f"{key}: {error}") from error
    spec = ArraySpec(array.shape, array.dtype, key)
    if pictures.is_channels_last(array.shape) and spec.dtype in ("u1", "u2"):
        data_format = image_format if spec.dtype == np.uint8 else "png"
        return spec.replace(shape=(*array.shape, 1)[:3], data_format=data_format)
    return spec.replace(dtype=FLOATS) if spec.is_floating else spec


def measure_rounding(array: np.ndarray) -> float:
    """Returns the most that float32 moves one of the values."""
    if array.dtype == FLOATS:
        return 0.0
    finite = array[np.isfinite(array)].astype(np.float64)
    with np.errstate(over="ignore"):
        return float(np.abs(finite.astype(FLOATS) - finite).max(initial=0))


def is_rounded(spec: ArraySpec, array: np.ndarray) -> bool:
    """Whether storing the values by this spec would move one by more than `MAX_ROUNDING`."""
    is_narrow = list_dtype(spec) == FLOATS or (is_raw(spec) and spec.dtype == FLOATS)
    return is_narrow and measure_rounding(array) > MAX_ROUNDING


def widen(spec: ArraySpec) -> ArraySpec:
    """Returns the spec that stores floats as float64, if raw bytes can hold its shape."""
    if None in spec.shape or not known_size(spec.shape) or spec.varlen_default_value is not None:
        return spec
    return spec.replace(dtype=np.float64, data_format="raw")


def check_rounding(spec: ArraySpec, array: np.ndarray, where: str, is_declared: bool) -> None:
    """Raises if storing would round the values, unless the user declared a narrow dtype."""
    if not is_rounded(spec, array):
        return
    if is_declared and spec.dtype != np.float64:
        return _warn_of_rounding(where, str(spec.name))
    raise DataError(
        f"{where}: {spec.name!r} is stored as float32, which would move a value by "
        f"{measure_rounding(array):.2g}. {_KEEP_FLOATS}"
    )


@functools.lru_cache(256)
def _warn_of_rounding(where: str, key: str) -> None:
    _log.warning(
        f"{where}: {key!r} is declared as float32, which moves some of its values by more than "
        f"{MAX_ROUNDING}. {_KEEP_FLOATS}"
    )


def to_arrays(
    specs: Specs, values: Mapping[str, Any], what: str = "The sample", is_block: bool = False
) -> dict[str, np.ndarray]:
    """Checks a sample against its specs, and returns copies of its values, without extras.

    With `is_block`, each value has a first axis that its spec leaves out. Numbers keep their own
    precision until `to_entries`.
    """
    arrays, problems = {}, []
    for key, spec in specs.items():
        if key in values:
            try:
                arrays[key] = _to_array(spec, values[key], is_block or spec.is_sequence)
            except (ValueError, TypeError) as error:
                problems.append(f"{user_key(key)}: {error}")
        elif not spec.is_optional:
            near = did_you_mean(user_key(key), [user_key(k) for k in values if k not in specs])
            problems.append(f"{user_key(key)}: missing; expected {describe(spec)}.{near}")
    if problems:
        raise DataError("\n  ".join([f"{what} does not match the specs:", *problems]))
    return arrays


def _to_array(spec: ArraySpec, value: Any, has_steps: bool) -> np.ndarray:
    array = to_array(value)
    is_encoded = array.dtype == STRINGS and spec.is_image
    one = spec.replace(shape=list_shape(spec), dtype=STRINGS) if is_encoded else spec
    shape = one.shape if spec.varlen_default_value is None else (None, *one.shape[1:])
    one = one.replace(shape=shape, is_sequence=has_steps)
    if shape[-1:] == (1,) and array.ndim == len(one.sample_shape) - 1:
        array = array[..., None]
    if array.shape == (0,) and one.sample_shape[:1] == (None,):
        return np.zeros([size or 0 for size in one.sample_shape], spec.dtype)
    converted = one.convert(array)
    if is_encoded:
        for string in converted.flat:
            if problem := pictures.image_mismatch(string, spec):
                raise SpecError(problem)
    return np.array(array if spec.is_floating and not spec.is_image else converted)


def to_entries(spec: ArraySpec, steps: np.ndarray, jpeg_quality: int) -> list[Any]:
    """For each of some checked tensors [n, ...], the entries of the list that holds it."""
    if spec.is_image and steps.dtype != STRINGS:
        pictures.check_encodable(steps, spec)
        if spec.is_floating:
            steps = np.rint(steps.astype(np.float32) * 255).astype(np.uint8)
        encode = functools.partial(
            pictures.encode_image, data_format=format_of(spec), jpeg_quality=jpeg_quality
        )
        return [[encode(frame) for frame in s.reshape(-1, *s.shape[-3:])] for s in steps]
    if spec.is_floating and steps.dtype != STRINGS:
        with np.errstate(over="ignore"):
            steps = steps.astype(spec.dtype)
    if format_of(spec) == FLOAT_PNG:
        return [[pictures.encode_image(np.ascontiguousarray(s).view("u1"), "png")] for s in steps]
    if is_raw(spec):
        pack = zlib.compress if format_of(spec) == "zlib" else bytes
        return [[pack(step.tobytes())] for step in steps]
    rows = steps.reshape(len(steps), steps[:1].size).astype(list_dtype(spec))
    return list(rows)


def to_feature_list(spec: ArraySpec, steps: np.ndarray, jpeg_quality: int) -> bytes:
    """Some checked steps as a serialised feature list. Such lists, joined, are one."""
    feature_list, dtype = FeatureList(), list_dtype(spec)
    for entries in to_entries(spec, steps, jpeg_quality):
        fill(feature_list.feature.add(), dtype, entries)
    return bytes(feature_list.SerializeToString())


def to_blank_steps(spec: ArraySpec, count: int) -> bytes:
    """Like `to_feature_list`, for steps at which an optional key has no value."""
    feature_list = FeatureList()
    fill(feature_list.feature.add(), list_dtype(spec), [])
    return bytes(feature_list.SerializeToString()) * count


def by_record_key(specs: Specs, arrays: Mapping[str, np.ndarray]) -> dict[str, str]:
    """For each record key that has a value, the key of the array that is stored there."""
    written: dict[str, str] = {}
    for key, array in arrays.items():
        first = written.setdefault(str(specs[key].name), key)
        is_same = first == key or array.tobytes() == arrays[first].tobytes()
        if not is_same and not np.array_equal(array, arrays[first]):
            raise DataError(
                f"{first} and {key} share the record key {specs[key].name!r}, so they must be "
                "equal; found different values. Give one spec another name."
            )
    return written


def to_record(
    specs: Specs, arrays: Mapping[str, np.ndarray], jpeg_quality: int, where: str
) -> bytes:
    """Encodes what `to_arrays` returned."""
    example = SequenceExample()
    for name, key in by_record_key(specs, arrays).items():
        spec, array = specs[key], arrays[key]
        check_rounding(spec, array, where, is_declared=True)
        if spec.is_sequence:
            steps = to_feature_list(spec, array, jpeg_quality)
            example.feature_lists.feature_list[name].MergeFromString(steps)
        else:
            (entries,) = to_entries(spec, array[None], jpeg_quality)
            fill(example.context.feature[name], list_dtype(spec), entries)
    return bytes(example.SerializeToString(deterministic=True))


class Job(NamedTuple):
    """Steps that another thread is to encode, as `to_feature_list` does."""

    encode: Callable[[], bytes]
    max_bytes: int


class EpisodeTooLargeError(DataError):
    """An episode would be too large to read back."""


class EpisodeEncoder:
    """Builds one episode's record from pieces of its streams, and keeps it small enough to read.

    Args:
      task: Its name. None makes a plain record, which has only a context.
      pool: Runs the jobs.
      max_backlog: How many jobs may be waiting. Past that, `add` waits too.
      max_bytes: The largest record that can be read.
      advice: What to do about an episode that is too large.
    """

    def __init__(
        self, task: bytes | None, pool: Executor, max_backlog: int, max_bytes: int, advice: str
    ) -> None:
        self._task, self._pool, self._max_backlog, self._advice = task, pool, max_backlog, advice
        self._room = min(max_bytes, _MAX_PROTOBUF_BYTES)
        self._pieces: dict[str, list[bytes | Future[bytes]]] = {}
        self._size = len(task or b"") + 2 * _KEY_OVERHEAD  # With the most that the backlog can be.
        self._backlog: collections.deque[tuple[Future[bytes], int]] = collections.deque()

    def add(
        self, pieces: Mapping[str, Sequence[bytes | Job]], restarted: Collection[str] = ()
    ) -> None:
        """Appends to each key's steps, or raises and changes nothing.

        Args:
          pieces: Serialised feature lists, or jobs that make them, by record key.
          restarted: The keys whose earlier steps these replace.
        """
        started: dict[str, list[bytes | Future[bytes]]] = {}
        jobs, growth = [], 0
        for key, given in pieces.items():
            started[key] = []
            if key in restarted:
                growth -= sum(len(_get_bytes(piece)) for piece in self._pieces.get(key, ()))
            if key not in self._pieces:
                growth += len(key.encode()) + _KEY_OVERHEAD
            for piece in given:
                if isinstance(piece, Job):
                    jobs.append((self._pool.submit(piece.encode), piece.max_bytes))
                    started[key].append(jobs[-1][0])
                else:
                    started[key].append(piece)
                    growth += len(piece)
        most = growth + sum(max_bytes for _, max_bytes in jobs)
        if self._size + most > self._room:  # Only the true sizes can tell.
            self.flush()
            if self._size + growth + sum(len(future.result()) for future, _ in jobs) > self._room:
                raise EpisodeTooLargeError(
                    f"Expected an episode of at most {self._room:,} bytes "
                    f"(DataLimits.max_record_bytes, up to 2 GiB), found more. {self._advice}"
                )
        for key, added in started.items():
            if key in restarted or key not in self._pieces:
                self._pieces[key] = []
            self._pieces[key] += added
        self._size += most
        self._backlog += jobs
        self._wait(self._max_backlog)

    def flush(self) -> None:
        """Waits for every job, and raises what one raised."""
        self._wait(0)

    def drop(self, key: str) -> None:
        """Forgets a key's steps. The other keys' must have been flushed."""
        self._pieces.pop(key, None)
        self._backlog.clear()
        self._size = len(self._task or b"") + 2 * _KEY_OVERHEAD
        for name, pieces in self._pieces.items():
            self._size += len(name.encode()) + _KEY_OVERHEAD
            self._size += sum(len(_get_bytes(piece)) for piece in pieces)

    def to_message(self, context_keys: Collection[str] = ()) -> Any:
        """Returns the SequenceExample. Each of `context_keys` has had one step."""
        episode = SequenceExample()
        if self._task is not None:
            episode.context.feature[TASK].bytes_list.value.append(self._task)
        for key, pieces in self._pieces.items():
            is_context = key in context_keys
            steps = FeatureList() if is_context else episode.feature_lists.feature_list[key]
            for piece in pieces:
                steps.MergeFromString(_get_bytes(piece))
            if is_context:
                episode.context.feature[key].CopyFrom(steps.feature[0])
        return episode

    def _wait(self, max_backlog: int) -> None:
        """Counts the true size of the jobs that are done, and waits for those past the backlog."""
        while self._backlog and (len(self._backlog) > max_backlog or self._backlog[0][0].done()):
            future, max_bytes = self._backlog[0]
            self._size += len(future.result()) - max_bytes
            self._backlog.popleft()


def _get_bytes(piece: "bytes | Future[bytes]") -> bytes:
    return piece if isinstance(piece, bytes) else piece.result()


def bound_size(spec: ArraySpec, steps: int) -> int:
    """Returns a size that some steps, once encoded, stay below."""
    images = known_size(spec.shape[:-3]) if spec.is_image else 1
    return steps * (4 * known_size(spec.shape) * spec.dtype.itemsize + 2048 * images)
