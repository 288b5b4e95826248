"""What a data set holds: as its sidecar declares it, or as a sample of its records shows it."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError

from tensor2robot._files import read_json, write_json
from tensor2robot.data import rlds
from tensor2robot.data.framing import RecordFile, peek_records
from tensor2robot.data.images import ImageInfo, peek_image
from tensor2robot.data.sources import note
from tensor2robot.data.storage import LIST_NAMES, Specs, is_raw
from tensor2robot.errors import DataError, SpecError
from tensor2robot.specs import ExtendedTensorSpec, specs_from_json, specs_to_json

SIDECAR = "t2r_dataset.json"
TASK = "task"
NOT_AN_EXAMPLE = "expected an Example or a SequenceExample, found other bytes"
_FORMAT_VERSION = 1
_SAMPLE_FILES, _SAMPLE_RECORDS, _SAMPLE_BYTES = 16, 2000, 2**25
_LIST_DTYPES = {name: dtype for dtype, name in LIST_NAMES.items()}


def write_sidecar(folder: str, shard_prefix: str, specs: Specs, **details: Any) -> None:
    """Declares the shapes and dtypes of the folder's files whose names start with the prefix."""
    content = {"shard_prefix": shard_prefix, "specs": specs_to_json(specs), **details}
    write_json(os.path.join(folder, SIDECAR), content, _FORMAT_VERSION)


def read_sidecar(folder: str) -> tuple[str, Specs] | None:
    """Returns the prefix and the specs that `write_sidecar` was given, if it ran here."""
    path = os.path.join(folder, SIDECAR)
    if not tf.io.gfile.exists(path):
        return None
    content = read_json(path, DataError, _FORMAT_VERSION)
    try:
        specs = {key: {**spec, "dtype": spec["dtype"]} for key, spec in content["specs"].items()}
        return str(content["shard_prefix"]), dict(specs_from_json(specs))
    except (AttributeError, KeyError, TypeError, SpecError) as error:
        raise DataError(f"{path}: expected a shard_prefix and whole specs; {error!r}") from error


def to_message(record: bytes) -> Any:
    """Parses either kind of record: an Example is a SequenceExample with only a context."""
    try:
        return tf.train.SequenceExample.FromString(record)
    except DecodeError:
        return None


def entries_of(feature: Any) -> tuple[tf.DType | None, Sequence[Any]]:
    """The dtype and the values of a `tf.train.Feature`."""
    kind = feature.WhichOneof("kind")
    return (_LIST_DTYPES[kind], getattr(feature, kind).value) if kind else (None, ())


def features_of(message: Any) -> Iterator[tuple[str, bool, Sequence[Any]]]:
    """Yields each key, whether it is a feature list, and its `tf.train.Feature`s."""
    for key, feature in message.context.feature.items():
        yield key, False, [feature]
    for key, steps in message.feature_lists.feature_list.items():
        yield key, True, steps.feature


@dataclasses.dataclass
class KeySurvey:
    """What some records hold under one key."""

    is_sequence: bool
    filled: int = 0  # The records in which it has a value.
    dtypes: set[tf.DType] = dataclasses.field(default_factory=set)
    counts: set[int] = dataclasses.field(default_factory=set)
    images: set[ImageInfo | None] = dataclasses.field(default_factory=set)

    def add(self, features: Sequence[Any]) -> None:
        self.filled += any(entries_of(feature)[1] for feature in features)
        for index, feature in enumerate(features):
            dtype, values = entries_of(feature)
            self.counts.add(len(values))
            self.dtypes |= {dtype} if dtype else set()
            if (
                dtype == tf.string
                and not index
                and values
                and values[0]
                and not self.images & {None}
            ):
                self.images.add(peek_image(values[0]))

    def to_spec(self, key: str, total_records: int) -> ExtendedTensorSpec | None:
        """The spec that reads all of them. None if they have no type, or several."""
        if len(self.dtypes) != 1:
            return None
        (dtype,), counts = self.dtypes, self.counts - {0}
        shape: list[int | None] = [*counts] if len(counts) == 1 else [None]
        shape = [] if dtype == tf.string and shape == [1] else shape
        is_optional = self.filled < total_records or 0 in self.counts
        spec = ExtendedTensorSpec(shape, dtype, key, is_optional, self.is_sequence)
        images = [image for image in self.images if image]
        if len({(image.shape[:2], image.dtype) for image in images}) != 1 or None in self.images:
            return spec
        image = max(images, key=lambda image: (image.shape, image.data_format))
        shape += image.shape
        return spec.replace(shape=shape, dtype=image.dtype, data_format=image.data_format)


def survey(surveys: dict[str, KeySurvey], message: Any) -> None:
    """Adds one record to the surveys of its keys."""
    for key, is_sequence, features in features_of(message):
        if key not in surveys:
            surveys[key] = KeySurvey(is_sequence)
        surveys[key].add(features)


class Schema:
    """The keys of some record files, and how their values lie.

    Attributes:
      declared: The specs in a sidecar, ours or RLDS's, by the key that users name them with.
      flat_steps: Whether episodes lie as in RLDS, and not in feature lists.
    """

    def __init__(self, files: Sequence[RecordFile]) -> None:
        self.files = files
        self.declared: Specs = {}
        self.flat_steps = False
        folder, name = os.path.split(files[0].path)
        features_file = os.path.join(folder, rlds.FEATURES_FILE)
        if (sidecar := read_sidecar(folder)) and name.startswith(sidecar[0]):
            self.declared = {key: spec.replace(name=key) for key, spec in sidecar[1].items()}
        elif tf.io.gfile.exists(features_file) and rlds.find_splits(folder or "."):
            self.declared, unreadable = rlds.read_specs(features_file)
            self.flat_steps = any(spec.is_sequence for spec in self.declared.values())
            if unreadable:
                note(f"{features_file}: leaving out features of unsupported kinds: {unreadable}")

    def _sample(self) -> Iterator[tuple[RecordFile, int, bytes, Any]]:
        """Yields the first records of files from across the data set, with their places."""
        stride = -(-len(self.files) // _SAMPLE_FILES)
        chosen, found, damage = self.files[::stride], False, None
        for number, file in enumerate([*chosen, *self.files]):
            if found and number >= len(chosen):
                return
            size = 0
            try:
                for index, record in enumerate(peek_records(file)):
                    if (message := to_message(record)) is not None:
                        found = True
                        yield file, index, record, message
                    elif not damage:
                        damage = DataError(f"{file.path}, record {index}: {NOT_AN_EXAMPLE}")
                    size += len(record)
                    if max(size / _SAMPLE_BYTES, index / _SAMPLE_RECORDS) * len(chosen) >= 1:
                        break
            except DataError as error:  # Reported, or skipped, when the file is read in earnest.
                damage = damage or error
        if not found:
            raise damage or DataError(f"{self.files[0].path}: expected records, found none")

    @functools.cached_property
    def first(self) -> tuple[RecordFile, int, bytes, Any]:
        """The first record: its file, its number, its bytes and its message."""
        return next(self._sample())

    @functools.cached_property
    def is_episodic(self) -> bool:
        return self.flat_steps or bool(self.first[3].feature_lists.feature_list)

    @functools.cached_property
    def surveys(self) -> tuple[dict[str, KeySurvey], int]:
        """What the sample holds under each record key, and the number of records in it."""
        surveys: dict[str, KeySurvey] = {}
        total = 0
        for *_, message in self._sample():
            survey(surveys, message)
            total += 1
        return surveys, total

    @functools.cached_property
    def specs(self) -> Specs:
        """Specs that read everything. Steps are sequences."""
        if self.declared:
            return self.declared
        surveys, total = self.surveys
        specs = {key: surveys[key].to_spec(key, total) for key in sorted(surveys)}
        if untyped := [key for key, spec in specs.items() if spec is None]:
            note(f"{self.files[0].path}: leaving out keys with no type, or several: {untyped}")
        return {key: spec for key, spec in specs.items() if spec is not None}

    def find_declared(self, name: str) -> ExtendedTensorSpec | None:
        """The sidecar's spec for a key. RLDS implies `steps/`, and `task` is its instruction."""
        if not self.flat_steps:
            return self.declared.get(name)
        keys = (TASK, *rlds.INSTRUCTION_KEYS) if name == TASK else [name.removeprefix(rlds.STEPS)]
        return next((self.declared[key] for key in keys if key in self.declared), None)

    def has(self, name: str) -> bool:
        """Whether the data has this key, as far as its sidecar or the sample tells."""
        if self.declared:
            return self.find_declared(name) is not None
        found = self.surveys[0].get(name)
        return found is not None and found.filled > 0

    def is_per_episode(self, name: str) -> bool:
        """Whether an episode has one value for this key, and not one for each step."""
        if declared := self.find_declared(name):
            return not declared.is_sequence
        return name in self.first[3].context.feature

    def as_stored(self, specs: Mapping[str, ExtendedTensorSpec]) -> Specs:
        """Gives specs the record keys, and any raw encodings, that the sidecar declares."""
        stored = dict(specs)
        for key, spec in specs.items():
            if declared := self.find_declared(spec.name):
                spec = spec.replace(name=declared.name)
                is_number = spec.dtype != tf.string and not spec.data_format
                if is_raw(declared) and is_number:
                    spec = spec.replace(dtype=declared.dtype, data_format=declared.data_format)
                stored[key] = spec
        return stored
