"""Records and episodes as NumPy arrays: the values that training gets, with no TensorFlow."""

import contextlib
import functools
import importlib.util
import logging
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensor2robot.data import pictures
from tensor2robot.data.framing import verified_records
from tensor2robot.data.mismatches import damaged_image, find_mismatches, mismatch_error
from tensor2robot.data.schema import TASK, Schema, name_of, present_specs
from tensor2robot.data.sidecars import Orders, reorder_columns, to_description
from tensor2robot.data.sources import Patterns, find_record_files
from tensor2robot.data.storage import (
    FLOAT_PNG,
    NOT_AN_EXAMPLE,
    STRINGS,
    Specs,
    format_of,
    is_raw,
    list_dtype,
    list_shape,
    list_size,
    make_padding,
    named_specs,
    pad_and_stack,
    some,
    to_message,
)
from tensor2robot.errors import DataError, did_you_mean
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.description import Description
from tensor2robot.specs.struct import TensorSpecStruct

Arrays = dict[str, np.ndarray]

_log = logging.getLogger(__name__)


class RecordedEpisode(NamedTuple):
    """One episode, as `load_episodes` yields it.

    Args:
      task: The name of its task, or "". For RLDS it is the first step's instruction.
      steps: [T, ...] arrays by key. Text is `bytes`.
      source: Its file and its record's number, for messages.
    """

    task: str
    steps: Arrays
    source: str


def load_episodes(
    path: Patterns,
    step_spec: Any = None,
    decode_images: bool = True,
    *,
    task: str | None = None,
    skip_bad_records: bool = False,
    description: Description | None = None,
) -> Iterator[RecordedEpisode]:
    """Returns an iterator over episodes as NumPy arrays, in order. It needs no TensorFlow.

    Args:
      path: A file, folder, glob, list or comma list of recorded episodes, or an RLDS folder.
      step_spec: The specs of one step, such as `{"joints": {"shape": [7]}}`. None reads every key.
        A key that has one value for the whole episode is repeated for each step.
      decode_images: False leaves images as encoded strings.
      task: Reads only the episodes of this task.
      skip_bad_records: Leaves out, with a warning, the episodes that cannot be read.
      description: What the streams must mean, by record key. Each folder's columns are put in its
        order. None: `read_description(path)`.

    Raises:
      DataError: If the data is missing or damaged, is not episodes, does not match the specs, or
        has no such task.
    """
    schema, specs = open_episodes(path, step_spec)
    specs = schema.episode_specs(specs)
    stored, counter = schema.as_stored(specs), schema.step_counter(specs)
    last_step_flag = schema.last_step_flag(stored)

    def read(message: Any, place: str) -> Arrays:
        arrays = _parse(message, place, schema, specs, stored, decode_images, in_step=True)
        counted = [len(schema.lists_of(message, spec)) for spec in counter.values()]
        length = max(counted + [len(arrays[key]) for key in specs if specs[key].is_sequence])
        kept = max(0, length - schema.has_flag(message, last_step_flag))
        for key, array in arrays.items():
            if not specs[key].is_sequence:
                array = array[None].repeat(length, 0)
            elif not len(array):
                array = make_padding((length, *array.shape[1:]), array.dtype)
            arrays[key] = array[:kept]
        return arrays

    _, orders = schema.describe(to_description(description), specs)
    return _read_all(path, schema, orders, read, task, skip_bad_records)


def load_samples(
    path: Patterns,
    spec_structure: Any,
    task: str | None = None,
    *,
    description: Description | None = None,
) -> Iterator[RecordedEpisode]:
    """Like `load_episodes`, but each record's arrays are one sample, as the specs describe it."""
    schema = Schema(find_record_files(path))
    specs = present_specs(named_specs(spec_structure), [schema])
    parse = functools.partial(_parse, schema=schema, specs=specs, stored=schema.as_stored(specs))
    _, orders = schema.describe(to_description(description), specs)
    return _read_all(path, schema, orders, parse, task, skip_bad_records=False)


def read_description(path: Patterns) -> Description:
    """Returns what the streams at `path` mean, by record key, in the first folder's column order.

    Raises:
      DataError: If the folders disagree in a way that reordering their columns does not mend.
    """
    return Schema(find_record_files(path)).describe()[0]


def is_episodic(path: Patterns) -> bool:
    """Returns whether the records at `path` are episodes: SequenceExamples with steps, or RLDS."""
    return Schema(find_record_files(path)).is_episodic


def open_episodes(path: Patterns, step_spec: Any) -> tuple[Schema, Specs]:
    """Returns the data set, and those specs of one step that it has values for."""
    schema = Schema(find_record_files(path))
    if not schema.is_episodic:
        raise DataError(
            f"{schema.first[0].path}: expected episodes (SequenceExamples or RLDS), found single "
            "Examples. Read them with read_dataset."
        )
    if step_spec is None:
        return schema, {k: s for k, s in schema.specs.items() if k != TASK or s.is_sequence}
    return schema, present_specs(named_specs(step_spec), [schema])


def _read_all(
    path: Patterns,
    schema: Schema,
    orders: dict[str, Orders],
    read: Callable[[Any, str], Arrays],
    task: str | None,
    skip_bad_records: bool,
) -> Iterator[RecordedEpisode]:
    task_key = schema.task_key if schema.flat_steps else TASK
    task = None if task is None else name_of(task)
    names: dict[str, None] = {}
    errors: list[DataError] = []

    @contextlib.contextmanager
    def skipping() -> Iterator[None]:
        try:
            yield
        except DataError as error:
            if not skip_bad_records:
                raise
            errors.append(error)

    count = 0
    for file in schema.files:
        with skipping():
            for number, record in enumerate(verified_records(file)):
                place, message = f"{file.path}, record {number}", to_message(record)
                with skipping():
                    if message is None:
                        raise DataError(f"{place}: {NOT_AN_EXAMPLE}")
                    name = (task_key and schema.first_value(message, task_key)) or ""
                    names[name] = None
                    if task in (None, name):
                        steps = read(message, place)
                        for key, order in orders[file.folder].items():
                            steps[key] = reorder_columns(steps[key], order)
                        yield RecordedEpisode(name, steps, place)
                        count += 1
    if task is not None and task not in names:
        hint = did_you_mean(task, names)
        raise DataError(f"{path} has no task {task!r}, only {some(list(names))}.{hint}")
    if errors and not count:
        raise DataError(f"Every record is bad, so none is left to read. The first: {errors[0]}")
    if errors:
        _log.warning(f"Skipped {len(errors)} bad records or damaged files. The first: {errors[0]}")


def _parse(
    message: Any,
    place: str,
    schema: Schema,
    specs: Specs,
    stored: Specs,
    decode_images: bool = True,
    in_step: bool = False,
) -> Arrays:
    if problems := find_mismatches(message, stored, schema, in_step):
        raise mismatch_error(place, problems)
    arrays = {}
    for key in sorted(specs):
        spec, lists = stored[key], schema.lists_of(message, stored[key])
        array = _stack_lists([values for _, values in lists], spec)
        try:
            if is_raw(spec):
                array = _from_bytes(array, spec)
            elif spec.is_image and decode_images:
                array = _from_images(array, spec)
        except pictures.DECODE_ERRORS as error:
            raise mismatch_error(place, [damaged_image(spec)]) from error
        if not spec.is_image:
            array = _cast(array, specs[key], is_raw(spec), place)
        arrays[key] = array if spec.is_sequence else array[0, ...]
    return arrays


def _stack_lists(lists: Sequence[Sequence[Any]], spec: ArraySpec) -> np.ndarray:
    """Returns lists of entries as [lists, ...], each clipped or padded to the spec's shape."""
    shape, size, dtype = list_shape(spec), list_size(spec), list_dtype(spec)
    width = max(map(len, lists), default=0) if None in shape else size
    if all(len(values) == width for values in lists):
        rows = np.array([values[:] for values in lists], dtype)
    else:
        padding = None if spec.is_image else spec.varlen_default_value
        rows = pad_and_stack([np.array(v[:], dtype) for v in lists], [width], dtype, padding)
    return rows.reshape(len(lists), *(width // size if n is None else n for n in shape))


def _from_bytes(strings: np.ndarray, spec: ArraySpec) -> np.ndarray:
    values = np.zeros([len(strings), *(size or 0 for size in spec.shape)], spec.dtype)
    for index in np.flatnonzero(strings.astype(bool)):
        data = strings[index]
        if format_of(spec) == FLOAT_PNG:
            data = pictures.open_image(data).convert("RGBA").tobytes()
        elif format_of(spec) == "zlib":
            data = zlib.decompress(data)
        values[index] = np.frombuffer(data, spec.dtype).reshape(values.shape[1:])
    return values


def _from_images(strings: np.ndarray, spec: ArraySpec) -> np.ndarray:
    dtype = np.uint16 if spec.dtype == np.uint16 else np.uint8
    first = pictures.peek_image(next(filter(None, strings.flat), b""))
    size = first.shape[:2] if first else [n or 0 for n in spec.shape[-3:-1]]
    images = np.zeros((*strings.shape, *size, channels := spec.shape[-1] or 0), dtype)
    for index, data in np.ndenumerate(strings):
        if data:
            images[index] = pictures.decode_image(data, channels, dtype).reshape(*size, channels)
    if spec.is_floating:
        return np.asarray(images * np.float32(1 / 255), spec.dtype)
    return images


def _cast(array: np.ndarray, spec: ArraySpec, check: bool, place: str) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(spec.dtype, copy=False)
    if check and not spec.is_floating and not np.array_equal(cast, array):
        problem = f"record key {spec.name!r}: found a value that {spec.dtype.name} cannot hold"
        raise mismatch_error(place, [problem])
    return cast


if TYPE_CHECKING:
    import tensorflow as tf


def read_episodes(
    path: Patterns,
    step_spec: Any = None,
    decode_images: bool = True,
    *,
    skip_bad_records: bool = False,
) -> "tf.data.Dataset":
    """Returns each episode in order, as a flat struct of [T, ...] tensors.

    If the data names its tasks, the struct also has the scalar `task`. For RLDS that is the first
    step's instruction. Where TensorFlow is not installed, the result is an iterator over the same
    structs, of NumPy arrays; `load_episodes` gives NumPy everywhere.

    Args:
      path: As for `read_dataset`.
      step_spec: The specs of one step. None reads every key. A key that has one value for the
        whole episode is repeated for each step.
      decode_images: False leaves images as encoded strings.
      skip_bad_records: As for `read_dataset`.

    Raises:
      DataError: If the data is missing or damaged, is not episodes, or does not match the specs.
    """
    schema, specs = open_episodes(path, step_spec)
    name = None if TASK in specs else schema.task_key
    if importlib.util.find_spec("tensorflow") is None:
        episodes = load_episodes(path, step_spec, decode_images, skip_bad_records=skip_bad_records)
        return (_sorted(e.steps | ({TASK: e.task.encode()} if name else {})) for e in episodes)

    from tensor2robot.data import parsing, pipelines, reader

    episode_reader = reader.EpisodeReader(schema, specs)
    episode_reader.check(skip_bad_records)

    @pipelines.plain
    def read(record: "tf.Tensor") -> TensorSpecStruct:
        episode = episode_reader.parse_episode(record)
        if name:
            first = {TASK: ArraySpec((1,), STRINGS, name, varlen_default_value="")}
            episode[TASK] = parsing.parse_records(record[None], first)[0][TASK][0, 0]
        return _sorted(parsing.decode(episode, specs) if decode_images else episode)

    return pipelines.ExplainedDataset(
        episode_reader.records().map(read), episode_reader.first_fault
    )


def _sorted(episode: dict[str, Any]) -> TensorSpecStruct:
    return TensorSpecStruct((key, episode[key]) for key in sorted(episode))
