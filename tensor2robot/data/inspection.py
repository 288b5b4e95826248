"""One pass over records, or over what an importer yields, that says what they hold."""

import collections
import contextlib
import itertools
import os
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from tensor2robot._internal import fs
from tensor2robot.data import pictures, rlds, sidecars
from tensor2robot.data.duplicates import Duplicates
from tensor2robot.data.findings import Findings, Values
from tensor2robot.data.framing import RecordFile, verified_records
from tensor2robot.data.importers import registry
from tensor2robot.data.importers.episode import (
    Episode,
    Notes,
    Stream,
    check_episodes,
    note,
    peek,
    value_of,
)
from tensor2robot.data.importers.files import as_paths
from tensor2robot.data.importers.importing import Selection, local_paths
from tensor2robot.data.importers.streams import Settings, StreamEncoder
from tensor2robot.data.schema import TASK, KeySummary, Schema, present_specs, summarize_keys
from tensor2robot.data.sidecars import merge_descriptions, reorder_columns
from tensor2robot.data.sources import Patterns, find_record_files
from tensor2robot.data.storage import (
    FLOAT_PNG,
    NOT_AN_EXAMPLE,
    STRINGS,
    Specs,
    entries_of,
    features_of,
    is_raw,
    join_specs,
    known_size,
    list_size,
    named_specs,
    to_message,
)
from tensor2robot.errors import ConfigError, DataError, did_you_mean
from tensor2robot.specs.array_spec import ArraySpec, to_array
from tensor2robot.specs.description import Description

if TYPE_CHECKING:
    from tensor2robot.data.reader import RecordReader

_MAX_READ = 2**10  # Numbers in a step. Of a source's larger streams, only samples are read.


def inspect_dataset(
    path: Patterns,
    model: Any = None,
    task_key: str | None = TASK,
    min_episodes: int | None = None,
    max_records: int | None = None,
) -> dict[str, Any]:
    """Returns JSON data that describes a data set. Its `problems` each have a `kind`.

    Args:
      path: As for `read_dataset`.
      model: Every record is checked against its in-specs.
      task_key: The key whose value names a record's task. None: each file is a task.
      min_episodes: Tasks with fewer records are listed.
      max_records: Stops early.

    Raises:
      DataError: If no record can be read, folders disagree, or `task_key` is not in the data.
    """
    schema = Schema(find_record_files(path))
    reader = _create_model_reader(schema, model) if model is not None else None
    if task_key == TASK:
        task_key = schema.task_key or TASK
    elif task_key is not None and not schema.has(task_key):
        known = list(schema.specs)
        raise DataError(
            f"No key {task_key!r} names tasks in {known}.{did_you_mean(task_key, known)}"
        )
    read = {str(s.name): s for s in reader.stored.values()} if reader else schema.declared
    description, orders = schema.describe(None, read)
    found, summaries, duplicates = Findings(), dict[str, KeySummary](), Duplicates(schema, task_key)
    for file, place, message in _take(_read_messages(schema, found), max_records):
        summarize_keys(summaries, message)
        task = schema.first_value(message, task_key) if task_key else os.path.basename(file.path)
        found.add(task, _reorder(_read_record(schema, message), orders[file.folder]), place)
        if schema.is_episodic and (first := duplicates.find_first(message, place)):
            found.warning("duplicate", "an episode repeats another", f"{place} equals {first}")
        if reader:
            for line in reader.mismatches(message):
                found.problem("mismatch", line, place)
    is_complete = max_records is None or found.count < max_records
    # Only decoding finds an image that is damaged after its header.
    if reader and is_complete and not found.has_errors() and (fault := reader.first_fault()):
        found.problem("mismatch", str(fault))
    if is_complete:
        found.check_tasks(min_episodes, "episodes" if schema.is_episodic else "records")

    inferred = {key: summaries[key].to_spec(key, found.count) for key in sorted(summaries)}
    specs = schema.declared or {key: spec for key, spec in inferred.items() if spec}
    report, files = found.report(specs, description), schema.files
    for key, spec in specs.items():
        if spec.name in summaries:
            sizes = {image.shape[:2] for image in summaries[spec.name].images if image}
            report["keys"][key]["image_sizes"] = sorted(map(list, sizes))
    details = sidecars.read_details(files[0].folder)
    kind = "SequenceExample" if schema.is_episodic else "Example"
    return {
        "complete": is_complete,
        "format": "RLDS" if schema.flat_steps else kind,
        "files": [file.path for file in files],
        "compression": sorted({file.compression or "none" for file in files}),
        "bytes": sum(file.size for file in files),
        "splits": list(details.get("splits") or rlds.find_splits(files[0].folder or ".")),
        "unreadable_keys": sorted(inferred.keys() - {spec.name for spec in specs.values()}),
        "notes": details.get("notes", []),
        **report,
    }


def inspect_source(
    importer: str,
    paths: Sequence[str],
    task_key: str | None = None,
    min_episodes: int | None = None,
    max_records: int | None = None,
) -> dict[str, Any]:
    """Like `inspect_dataset`, for data that has not been imported."""
    found, specs, splits, description = Findings(), Specs(), set[str](), Description()
    rates = collections.defaultdict[str | None, list[float]](list)
    with Notes() as notes:
        episodes = Selection(task_key=task_key).apply(_read_source(importer, paths))
        for episode in _take(episodes, max_records):
            place, orders = f"episode {episode.name}", {}
            try:
                description, by_place = merge_descriptions({place: episode.describe()}, description)
                orders = by_place[place]
            except DataError as error:  # Flags of the import may yet mend it.
                found.problem("mixed", str(error).removeprefix(f"{place}: "), place)
            task = episode.task if episode.steps else None
            found.add(task, _reorder(_read_episode(episode, specs), orders), place)
            splits.update(episode.splits)
            for key, rate in episode.rates.items():
                rates[key].append(rate)
    if not found.count:
        lines = [f"{paths[0]}: expected episodes, found none.", *notes.lines()]
        raise DataError("\n  ".join(lines))
    if is_complete := max_records is None or found.count < max_records:
        found.check_tasks(min_episodes, "episodes")
    report = found.report(specs, description)
    for key, fields in report["keys"].items():
        fields["rate"] = sorted(rates[key])[len(rates[key]) // 2] if rates[key] else None
    return {
        "complete": is_complete,
        "format": importer,
        "importer": importer,
        "files": list(paths),
        "splits": sorted(splits),
        "unreadable_keys": [],
        "notes": notes.lines(),
        **report,
    }


def find_importer(paths: Sequence[str]) -> str | None:
    """The importer that recognises the first path, unless that holds records."""
    path = as_paths(local_paths(paths))[0]
    names = fs.list_dir(path)
    if not path.exists() or any(n == sidecars.SIDECAR or ".tfrecord" in n for n in names):
        return None
    with Notes():
        return registry.recognize(path)


def pick_episodes(
    importer: str | None, paths: Sequence[str], numbers: Collection[int]
) -> Iterator[Episode]:
    """Yields a source's episodes, or else records, that have these numbers. Images stay encoded."""
    end = max(numbers, default=-1) + 1
    if importer:
        with Notes():  # What they leave out has been said already.
            episodes = itertools.islice(_read_source(importer, paths), end)
            yield from (episode for number, episode in enumerate(episodes) if number in numbers)
        return
    schema = Schema(find_record_files(paths))
    messages = itertools.islice(_read_messages(schema, Findings()), end)
    for number, (file, _, message) in enumerate(messages):
        if number in numbers:
            own = sidecars.read_description(file.folder)
            episode = _to_episode(schema, message)
            yield episode.replace(name=str(number), fps=own.fps, columns=own.columns)


def _take(records: Iterable[Any], count: int | None) -> Iterable[Any]:
    return tqdm(itertools.islice(records, count), "Reading", unit=" records", delay=2, disable=None)


def _reorder(streams: Iterable[Values], orders: dict[str, list[int]]) -> Iterator[Values]:
    for key, length, values in streams:
        if key in orders and isinstance(values, np.ndarray) and not values.size % len(orders[key]):
            values = reorder_columns(values, orders[key])
        yield key, length, values


def _read_messages(schema: Schema, found: Findings) -> Iterator[tuple[RecordFile, str, Any]]:
    """Yields each record that can be parsed, with its file and its place, and notes the rest."""
    for file in schema.files:
        try:
            for number, record in enumerate(verified_records(file)):
                place, message = f"{file.path}, record {number}", to_message(record)
                if message is None:
                    found.problem("damage", NOT_AN_EXAMPLE, place)
                else:
                    yield file, place, message
        except DataError as error:
            found.problem("damage", str(error))


def _to_episode(schema: Schema, message: Any) -> Episode:
    steps, context = dict[str, Any](), {}
    for key, length, values in _read_record(schema, message):
        declared, name = schema.find_declared(key), key.removeprefix(rlds.STEPS)
        if isinstance(values, np.ndarray) and length:
            with contextlib.suppress(ValueError, TypeError):  # Steps of unequal sizes.
                steps[name] = values.reshape(length, -1)
                if declared:
                    steps[name] = values.reshape(length, *declared.shape)
        elif length:
            steps[name] = values
        elif len(values):
            context[name] = values[0]
    return Episode(steps, schema.first_value(message, TASK) or "", context=context)


def _read_source(importer: str, paths: Sequence[str]) -> Iterator[Episode]:
    function = registry.load(importer)
    takes_many = registry.options_of(function)[0].is_list
    if len(paths) > 1 and not takes_many:
        raise ConfigError(f"The format {importer!r}: expected one path, found {len(paths)}")
    return check_episodes(function(local_paths(paths if takes_many else paths[0])))


def _read_episode(episode: Episode, specs: Specs) -> Iterator[Values]:
    """Yields the streams that can be read, and adds the specs of new ones to `specs`."""
    context = {key: [value] for key, value in episode.context.items()}
    for key, stream in {**episode.steps, **context}.items():
        try:
            length, values = _read_stream(episode, key, stream, specs)
        except DataError as error:
            note(f"no {key} ({error})", episode.name)
        else:
            yield key, length if key in episode.steps else None, values


def _read_stream(
    episode: Episode, key: str, stream: Stream, specs: Specs
) -> tuple[int | None, np.ndarray | None]:
    """Returns its length and its numbers, unless only decoding all of it would tell."""
    length = len(stream) if isinstance(stream, Sequence | np.ndarray) else None
    if key not in specs or length is None:
        head, stream = peek(stream)
        if not head:
            return 0, None
        if key not in specs:
            spec = StreamEncoder.choose(episode, key, head[0], stream, Settings()).spec
            specs[key] = spec.replace(is_sequence=key in episode.steps)
    spec = specs[key]
    if spec.is_image or spec.dtype == STRINGS:
        return length, None
    is_large = known_size(spec.shape) > _MAX_READ
    try:
        values = to_array(list(map(value_of, itertools.islice(stream, 1 if is_large else None))))
    except ValueError as error:
        raise DataError(str(error)) from error
    if values.shape[1:] != spec.shape and len(values):
        raise DataError(f"expected {spec}, found steps of the shape {list(values.shape[1:])}")
    return length if is_large else len(values), None if values.dtype == STRINGS else values


def label_keys(model: Any) -> list[str]:
    """The keys under which episodes hold a model's labels."""
    preprocessor = getattr(model, "sample_preprocessor", model.preprocessor)
    specs = named_specs(preprocessor.get_in_label_specification("train"))
    return list(dict.fromkeys(str(spec.name).removeprefix(rlds.STEPS) for spec in specs.values()))


def _create_model_reader(schema: Schema, model: Any) -> "RecordReader":
    from tensor2robot.data.reader import create_reader  # Nothing else here needs TensorFlow.

    def specs_of(preprocessor: Any) -> Specs:
        return join_specs(
            preprocessor.get_in_feature_specification("train"),
            preprocessor.get_in_label_specification("train"),
        )

    preprocessor = model.preprocessor
    holds_tasks = any(key.startswith("condition") for key in schema.specs)
    if not holds_tasks:  # A meta model's tasks are then drawn from ordinary samples.
        preprocessor = getattr(model, "sample_preprocessor", preprocessor)
    specs = present_specs(specs_of(preprocessor), [schema])
    return create_reader(schema, specs, model.episode_window, getattr(model, "description", None))


def _read_record(schema: Schema, message: Any) -> Iterator[Values]:
    for key, in_lists, features in features_of(message):
        declared = schema.find_declared(key)
        values = [value for feature in features for value in entries_of(feature)[1]]
        length = len(features) if in_lists else None
        if not in_lists and declared and declared.is_sequence:
            length = len(values) // max(1, list_size(declared))
        yield key, length, _decode_numbers(values, declared)


def _decode_numbers(values: Sequence[Any], declared: ArraySpec | None) -> Any:
    if not values or not isinstance(values[0], bytes):
        return np.array(values)
    if declared is None or not is_raw(declared):
        return values
    try:
        if declared.data_format == "zlib":
            size = known_size(declared.shape) * declared.dtype.itemsize
            values = [zlib.decompressobj().decompress(value, size) for value in values]
        elif declared.data_format == FLOAT_PNG:
            values = [pictures.open_image(value).convert("RGBA").tobytes() for value in values]
        return np.frombuffer(b"".join(values), declared.dtype)
    except pictures.DECODE_ERRORS:
        return []
