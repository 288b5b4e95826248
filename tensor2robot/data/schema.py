"""What a data set holds: as its sidecars declare it, or as a sample of its records shows it."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensor2robot._internal import fs
from tensor2robot.data import rlds, sidecars
from tensor2robot.data.framing import RecordFile, verified_records
from tensor2robot.data.pictures import ImageInfo, peek_image
from tensor2robot.data.sidecars import Orders, check_reorderable, merge_descriptions
from tensor2robot.data.sources import log_once
from tensor2robot.data.storage import (
    FLOAT_PNG,
    NOT_AN_EXAMPLE,
    STRINGS,
    Specs,
    entries_of,
    features_of,
    is_length,
    is_raw,
    list_size,
    some,
    to_message,
)
from tensor2robot.errors import DataError, did_you_mean
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.description import Description
from tensor2robot.specs.window import CHUNK_MASK, HISTORY_MASK


@dataclasses.dataclass
class KeySummary:
    """What some records hold under one key."""

    is_sequence: bool
    filled: int = 0  # The records in which it has a value.
    dtypes: set[np.dtype] = dataclasses.field(default_factory=set)
    counts: set[int] = dataclasses.field(default_factory=set)
    images: set[ImageInfo | None] = dataclasses.field(default_factory=set)

    def add(self, features: Sequence[Any]) -> None:
        self.filled += any(entries_of(feature)[1] for feature in features)
        for index, feature in enumerate(features):
            dtype, values = entries_of(feature)
            self.counts.add(len(values))
            if dtype is not None:
                self.dtypes.add(dtype)
            if dtype == STRINGS and not index and values and values[0] and not self.images & {None}:
                self.images.add(peek_image(values[0]))

    def to_spec(self, key: str, total_records: int) -> ArraySpec | None:
        """The spec that reads all of them. None if they have no type, or several."""
        if len(self.dtypes) != 1:
            return None
        (dtype,), counts = self.dtypes, self.counts - {0}
        shape: list[int | None] = [*counts] if len(counts) == 1 else [None]
        shape = [] if dtype == STRINGS and shape == [1] else shape
        is_optional = self.filled < total_records or 0 in self.counts
        spec = ArraySpec(tuple(shape), dtype, key, is_optional, self.is_sequence)
        images = [image for image in self.images if image]
        if len({(image.shape[:2], image.dtype) for image in images}) != 1 or None in self.images:
            return spec
        image = max(images, key=lambda image: (image.shape, image.data_format))
        return spec.replace(
            shape=(*shape, *image.shape), dtype=image.dtype, data_format=image.data_format
        )


def summarize_keys(summaries: dict[str, KeySummary], message: Any) -> None:
    """Adds one record to the summaries of its keys."""
    for key, is_sequence, features in features_of(message):
        if key not in summaries:
            summaries[key] = KeySummary(is_sequence)
        summaries[key].add(features)


TASK = "task"
_MASKS = (f"features/{HISTORY_MASK}", f"labels/{CHUNK_MASK}")
_SAMPLE_FILES, _SAMPLE_RECORDS, _SAMPLE_BYTES = 16, 2000, 2**25


def name_of(value: Any) -> str:
    """A task's name, from the text or the number that identifies it."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


class Schema:
    """The keys of some record files, and how their values lie.

    Attributes:
      declared: The specs in the sidecars, ours or RLDS's, by the key that users name them with.
      flat_steps: Whether episodes lie as in RLDS, and not in feature lists.
    """

    def __init__(self, files: Sequence[RecordFile]) -> None:
        self.files = files
        self._descriptions: dict[str, Description] = {}
        self.flat_steps = False
        self._is_all_declared = True
        names: dict[str, list[str]] = {}
        for file in files:
            names.setdefault(file.folder, []).append(os.path.basename(file.path))
        self._variants: dict[str, dict[str, ArraySpec]] = {}
        for folder in names:
            for key, spec in self._read_declared(folder, names[folder]).items():
                self._variants.setdefault(key, {})[folder] = spec
        self.declared: Specs = {
            key: sidecars.merged(list(variants.values()), len(variants) == len(names))
            for key, variants in self._variants.items()
        }
        for key, spec in list(self.declared.items()):
            if spec.data_format == FLOAT_PNG and None in spec.shape:
                self._measure(key)

    def describe(
        self, expected: Description | None = None, specs: Specs | None = None
    ) -> tuple[Description, dict[str, Orders]]:
        """Fills in `expected` from the folders, or raises if they disagree on what `specs` read.

        Returns:
          That description, and for each folder how to put its columns in the same order, by the
          specs' keys.
        """
        names = None if specs is None else {spec.name for spec in specs.values()}
        description, orders = merge_descriptions(self._descriptions, expected, names)
        by_key: dict[str, Orders] = {file.folder: {} for file in self.files}
        for folder, by_name in orders.items():
            for key, spec in (specs or {}).items():
                if order := by_name.get(str(spec.name)):
                    check_reorderable(spec, order, folder)
                    by_key[folder][key] = order
        return description, by_key

    def _read_declared(self, folder: str, names: Sequence[str]) -> Specs:
        features_file = os.path.join(folder, rlds.FEATURES_FILE)
        if sidecar := sidecars.read_sidecar(folder):
            is_described = [name.startswith(sidecar[0]) for name in names]
            self._is_all_declared &= all(is_described)
            if not any(is_described):
                return {}
            self._descriptions[folder] = sidecars.read_description(folder)
            return sidecar[1]
        if not (fs.exists(features_file) and rlds.find_splits(folder)):
            self._is_all_declared = False
            return {}
        specs, unreadable = rlds.read_specs(features_file)
        self.flat_steps |= any(spec.is_sequence for spec in specs.values())
        if unreadable:
            log_once(f"{features_file}: leaving out features of unsupported kinds: {unreadable}")
        return specs

    def _measure(self, key: str) -> None:
        """Gives a float image of undeclared size the size of the first."""
        values = entries_of(self.first[3].context.feature[self.declared[key].name])[1]
        if image := peek_image(values[0] if values else b""):
            self.declared[key] = self.declared[key].replace(shape=(*image.shape[:2], 1))

    def _sample(self) -> Iterator[tuple[RecordFile, int, bytes, Any]]:
        """Yields the first records of files from across the data set, with their places."""
        stride = -(-len(self.files) // _SAMPLE_FILES)
        per_folder = list({file.folder: file for file in self.files}.values())[:_SAMPLE_FILES]
        chosen, found, damage = (
            list(dict.fromkeys([*self.files[::stride], *per_folder])),
            False,
            None,
        )
        for number, file in enumerate([*chosen, *self.files]):
            if found and number >= len(chosen):
                return
            size = 0
            try:
                for index, record in enumerate(verified_records(file)):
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
    def key_summaries(self) -> tuple[dict[str, KeySummary], int]:
        """What the sample holds under each record key, and the number of records in it."""
        summaries: dict[str, KeySummary] = {}
        total = 0
        for *_, message in self._sample():
            summarize_keys(summaries, message)
            total += 1
        return summaries, total

    @functools.cached_property
    def specs(self) -> Specs:
        """Specs that read everything. Steps are sequences."""
        for key, variants in self._variants.items():
            sidecars.check_agree(key, variants, None)
        if self._is_all_declared or self.flat_steps:
            return self.declared
        summaries, total = self.key_summaries
        specs = {
            key: summaries[key].to_spec(key, total) for key in sorted(summaries)
        } | self.declared
        if untyped := [key for key, spec in specs.items() if spec is None]:
            log_once(f"{self.files[0].path}: leaving out keys with no type, or several: {untyped}")
        return {key: spec for key, spec in specs.items() if spec is not None}

    def _declared_key(self, name: str | None) -> str | None:
        keys: Sequence[str | None] = [name]
        if self.flat_steps and name:
            keys = (
                (TASK, *rlds.INSTRUCTION_KEYS) if name == TASK else [name.removeprefix(rlds.STEPS)]
            )
        return next((key for key in keys if key in self.declared), None)

    def find_declared(self, name: str | None) -> ArraySpec | None:
        """The sidecars' spec for a key. RLDS implies `steps/`, and `task` is its instruction."""
        key = self._declared_key(name)
        return None if key is None else self.declared[key]

    def has(self, name: str | None) -> bool:
        """Whether the data has this key, as far as its sidecars or the sample tell."""
        if (is_declared := self.find_declared(name) is not None) or self._is_all_declared:
            return is_declared
        found = self.key_summaries[0].get(str(name))
        return found is not None and found.filled > 0

    def mentions(self, name: str | None) -> bool:
        """Whether any record has this key, even with no values. Saying no may read them all."""
        if self._is_all_declared or self.has(name):
            return self.has(name)
        encoded = str(name).encode()
        for file in self.files:
            with contextlib.suppress(DataError):  # Damage is reported when the file is read.
                for record in verified_records(file):
                    message = to_message(record) if encoded in record else None
                    if message and any(key == name for key, *_ in features_of(message)):
                        return True
        return False

    def is_per_episode(self, name: str | None) -> bool:
        """Whether an episode has one value for this key, and not one for each step."""
        if declared := self.find_declared(name):
            return not declared.is_sequence
        return name in self.first[3].context.feature

    @functools.cached_property
    def task_key(self) -> str | None:
        """The record key that names an episode's task: `task`, or RLDS's instruction."""
        if self.flat_steps:
            spec = self.find_declared(TASK)
            return spec.name if spec and spec.dtype == STRINGS else None
        context = self.first[3].context.feature
        return TASK if TASK in context and context[TASK].HasField("bytes_list") else None

    def as_stored(self, specs: Specs) -> Specs:
        """Gives specs the record keys, and any raw encodings, that the sidecars declare."""
        stored = dict(specs)
        for key, spec in specs.items():
            if (declared_key := self._declared_key(spec.name)) is None:
                continue
            sidecars.check_agree(declared_key, self._variants[declared_key], spec)
            declared = self.declared[declared_key]
            stored[key] = spec = spec.replace(name=declared.name)
            if declared.data_format == FLOAT_PNG and spec.is_image:
                raise DataError(
                    f"Expected {declared_key!r} to be a picture, found a float32 image. "
                    f"Declare it as float32 of shape {list(declared.shape)}, with no data_format."
                )
            if is_raw(declared) and spec.dtype != STRINGS and not spec.data_format:
                shape = spec.shape if None not in spec.shape else declared.shape
                stored[key] = spec.replace(
                    shape=shape, dtype=declared.dtype, data_format=declared.data_format
                )
        return stored

    def episode_specs(self, step_specs: Specs) -> Specs:
        """Makes a sequence of each spec whose key has a value at each step."""
        return {
            k: s.replace(is_sequence=not self.is_per_episode(s.name)) for k, s in step_specs.items()
        }

    def step_counter(self, specs: Specs) -> Specs:
        """One more spec to read, if none of `episode_specs` is sure to tell the number of steps."""
        if any(spec.is_sequence and not spec.is_optional for spec in specs.values()):
            return {}
        steps = [spec for spec in (self.declared or self.specs).values() if spec.is_sequence]
        return {"steps": min(steps, key=lambda s: (s.is_optional, bool(s.data_format)))}

    def last_step_flag(self, stored: Specs, is_training_data: bool = False) -> ArraySpec | None:
        """RLDS's `is_last`, if the step that it marks is left out for having no action or reward.

        Someone who reads whole episodes with that flag gets the step, and can tell it.
        """
        names = [str(spec.name) for spec in stored.values()]
        if not self.flat_steps or (rlds.IS_LAST in names and not is_training_data):
            return None
        is_needed = any(map(rlds.UNSET_AT_LAST_STEP.fullmatch, names))
        return self.find_declared(rlds.IS_LAST) if is_needed else None

    def has_flag(self, message: Any, flag: ArraySpec | None) -> bool:
        """Whether a record has `last_step_flag` set."""
        context = message.context.feature
        return flag is not None and flag.name in context and 1 in entries_of(context[flag.name])[1]

    def lists_of(
        self, message: Any, spec: ArraySpec
    ) -> list[tuple[np.dtype | None, Sequence[Any]]]:
        """The dtype and the entries of each step of a stored sequence, or of the one tensor."""
        context, lists = message.context.feature, message.feature_lists.feature_list
        if spec.is_sequence and not self.flat_steps:
            return list(map(entries_of, lists[spec.name].feature)) if spec.name in lists else []
        dtype, values = entries_of(context[spec.name]) if spec.name in context else (None, ())
        if not spec.is_sequence:
            return [(dtype, values)]
        size = max(1, list_size(spec))
        return [(dtype, values[start : start + size]) for start in range(0, len(values), size)]

    def first_value(self, message: Any, key: str) -> str | None:
        """A key's value as a name, at the first step if it has steps. None: it is absent."""
        declared = self.find_declared(key)
        name = declared.name if declared else key
        context, lists = message.context.feature, message.feature_lists.feature_list
        if name in context:
            values = entries_of(context[name])[1]
            values = values[: list_size(declared)] if declared and self.flat_steps else values
        elif name in lists:
            values = entries_of(lists[name].feature[0])[1] if lists[name].feature else ()
        else:
            return None
        return ",".join(
            name_of(int(v) if isinstance(v, float) and v.is_integer() else v) for v in values
        )


def present_specs(specs: Specs, schemas: Sequence[Schema]) -> Specs:
    """Drops the optional specs that none of the data has, so that models see them as absent.

    Raises:
      DataError: If no record has a variable-length key, which would be read as padding.
    """
    for spec in specs.values():
        is_padded = spec.varlen_default_value is not None and not spec.is_optional
        if is_padded and not any(schema.mentions(spec.name) for schema in schemas):
            keys = list(schemas[0].declared or schemas[0].key_summaries[0])
            raise DataError(
                f"{schemas[0].files[0].path}: expected some record to have the key {spec.name!r}, "
                f"found {some(keys)}.{did_you_mean(str(spec.name), keys)} If the data may lack it, "
                "set is_optional=True."
            )
    present = {
        key: spec
        for key, spec in specs.items()
        if not spec.is_optional or key in _MASKS or any(s.has(spec.name) for s in schemas)
    }
    if absent := [s.name for k, s in specs.items() if k not in present and not is_length(k, specs)]:
        log_once(
            f"Leaving out the optional {absent}: the records that were sampled have no values."
        )
    return present
