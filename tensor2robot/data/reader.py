"""One data set, bound to the specs that read it."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tensor2robot.data import parsing, pipelines
from tensor2robot.data.framing import RecordFile
from tensor2robot.data.mismatches import damaged_image, find_mismatches, mismatch_error
from tensor2robot.data.parsing import Tensors
from tensor2robot.data.pipelines import plain
from tensor2robot.data.schema import Schema
from tensor2robot.data.sidecars import Orders
from tensor2robot.data.storage import (
    NOT_AN_EXAMPLE,
    STRINGS,
    SequenceExample,
    Specs,
    known_size,
    list_size,
    split_groups,
    to_message,
)
from tensor2robot.errors import DataError
from tensor2robot.specs.array_spec import step_specs
from tensor2robot.specs.description import Description
from tensor2robot.specs.window import CHUNK_MASK, HISTORY_MASK, EpisodeWindow

_SHUFFLE_BYTES, _SHUFFLE_SAMPLES = 2**28, 20_000
_ORDER = "t2r_column_order/"


class RecordReader:
    """Reads each record as one sample.

    Reading has two stages, so that shuffling, mixing and skipping come before the costly one:
    `samples` streams what is still encoded, and `finish` turns a batch of that into tensors.

    A batch mixes the records of several folders. So where a folder's columns are in another order
    than `description`'s, that order is appended to each of its records, as one more feature.

    Attributes:
      description: What the streams mean: the expected one, filled in from the data.
      suffixes: By folder, what must be appended to its records before they are parsed.
      reordered: The number of columns under each key that some folder has in another order.
    """

    streams_in_step = False

    def __init__(self, schema: Schema, specs: Specs, expected: Description | None = None) -> None:
        self.schema, self.files, self.specs = schema, schema.files, specs
        self.stored = schema.as_stored(specs)
        self.last_step_flag = schema.last_step_flag(self.stored)
        self.description, orders = schema.describe(expected, specs)
        self.suffixes = {folder: _encode_orders(own) for folder, own in orders.items() if own}
        self.reordered = {key: len(order) for own in orders.values() for key, order in own.items()}
        self.num_skipped = 0
        self._is_checked = False
        self._usable: dict[RecordFile, pipelines.Usable] = {}

    def check(self, skip_bad_records: bool = False) -> None:
        """Raises for faults that are quick to find; or finds all faults, to skip them."""
        if skip_bad_records:
            self._usable, self.num_skipped = pipelines.eagerly(
                lambda: pipelines.find_usable(self.files, self.faults)
            )
            self._is_checked = True
            return
        self.check_first_record()
        pipelines.check_framing(self.files)

    def check_first_record(self) -> None:
        """Raises if the specs are plainly not this data's."""
        file, number, record, message = self.schema.first
        if self.mismatches(message):
            # Damage can look like a mismatch, and only the full search tells them apart.
            fault = pipelines.eagerly(lambda: next(self.faults(file), None))
            raise fault.error if fault else self._explain(file, number, record, None)

    def leave_out(self, numbers: Mapping[RecordFile, Sequence[int]]) -> None:
        """Passes over these records of each file from now on."""
        for file, own in numbers.items():
            readable, bad = self._usable.get(file, pipelines.Usable(-1))
            self._usable[file] = pipelines.Usable(readable, (*bad, *own))

    def records(self, seed: int | None = None, epoch: Any = 0) -> tf.data.Dataset:
        """One pass over the serialised records."""
        return pipelines.records(self.files, self._usable, self.suffixes, seed, epoch)

    def samples(self, seed: int | None = None, epoch: Any = 0) -> tf.data.Dataset:
        """One pass over the encoded samples. A `seed` varies the order of the files."""
        return self.records(seed, epoch)

    def shuffled(self, seed: int, buffer_size: int | None) -> tf.data.Dataset:
        """Pass after pass over the encoded samples, each in a new order."""
        size = buffer_size or self.default_buffer_size()
        return pipelines.epochs(lambda n: pipelines.shuffle(self.samples(seed, n), size, seed, n))

    def default_buffer_size(self) -> int:
        return max(2, min(_SHUFFLE_SAMPLES, _SHUFFLE_BYTES // max(1, self._sample_bytes())))

    def _sample_bytes(self) -> int:
        return len(self.schema.first[2])

    def parse(self, records: tf.Tensor, stored: Specs | None = None) -> tuple[Tensors, Tensors]:
        """Parses a batch of records as `parsing.parse_records` does."""
        tensors, lengths = parsing.parse_records(
            records, stored or self.stored, self.schema.flat_steps
        )
        if self.last_step_flag:
            flags = parsing.parse_records(records, {"last": self.last_step_flag}, True)[0]["last"]
            is_last = tf.reduce_any(tf.cast(flags, tf.bool), list(range(1, len(flags.shape))))
            for key, length in lengths.items():
                lengths[key] = tf.maximum(length - tf.cast(is_last, tf.int64), 0)
                steps = tf.RaggedTensor.from_tensor(tensors[key], lengths[key]).to_tensor()
                tensors[key] = tf.ensure_shape(steps, tensors[key].shape)
        if stored:
            return tensors, lengths
        for key, spec in self.specs.items():
            if not spec.is_image:
                tensors[key] = parsing.cast_exactly(tensors[key], spec)
        for key, size in self.reordered.items():
            tensors[key] = _reorder_columns(tensors[key], records, key, size)
        return tensors, lengths

    def finish(self, batch: Any) -> Tensors:
        """Turns a batch of `samples` into tensors."""
        return parsing.decode(parsing.with_lengths(*self.parse(batch), self.specs), self.specs)

    def mismatches(self, message: Any) -> list[str]:
        """Says how one record differs from the specs."""
        return find_mismatches(message, self.stored, self.schema, self.streams_in_step)

    def faults(self, file: RecordFile) -> Iterator[pipelines.Fault]:
        """Reads a file slowly, and yields each record at which the pipeline would fail."""
        return pipelines.find_faults(file, self._try_reading, self._explain)

    def first_fault(self) -> DataError | None:
        """The error for the first record that cannot be read, if there is one."""
        if self._is_checked:
            return None
        faults = (fault.error for file in self.files for fault in self.faults(file))
        return pipelines.eagerly(lambda: next(faults, None))

    def _read_fully(self, records: tf.Tensor) -> Any:
        return self.finish(records)

    @functools.cached_property
    def _try_reading(self) -> Any:
        signature = [tf.TensorSpec([None], tf.string)]
        return tf.function(self._read_fully, input_signature=signature, autograph=False)

    def _explain(self, file: RecordFile, number: int, record: bytes, error: Any) -> DataError:
        message = to_message(record)
        if message is None:
            return DataError(f"{file.path}, record {number}: {NOT_AN_EXAMPLE}")
        problems = self.mismatches(message) or self._undecodable(record)
        problems = problems or [getattr(error, "message", NOT_AN_EXAMPLE).strip().splitlines()[-1]]
        return mismatch_error(f"{file.path}, record {number}", problems)

    def _undecodable(self, record: bytes) -> list[str]:
        problems = []
        for key, spec in self.stored.items():
            if spec.data_format:
                try:
                    tensors, _ = self.parse([record], {key: spec})
                    parsing.decode(tensors, {key: spec})
                except pipelines.READ_ERRORS:
                    problems.append(damaged_image(spec))
        return problems


def _encode_orders(orders: Orders) -> bytes:
    """Bytes that add a feature for each order to the record that they are appended to."""
    message = SequenceExample()
    for key, order in orders.items():
        message.context.feature[_ORDER + key].int64_list.value.extend(order)
    return bytes(message.SerializeToString())


def _reorder_columns(values: tf.Tensor, records: tf.Tensor, key: str, size: int) -> tf.Tensor:
    feature = tf.io.FixedLenFeature([size], tf.int64, default_value=list(range(size)))
    orders = tf.io.parse_example(records, {_ORDER + key: feature})[_ORDER + key]
    shape = tf.shape(values)
    rows = tf.reshape(values, [shape[0], tf.reduce_prod(shape[1:]) // size, size])
    reordered = tf.reshape(tf.gather(rows, orders, axis=2, batch_dims=1), shape)
    return tf.ensure_shape(reordered, values.shape)


class EpisodeReader(RecordReader):
    """Reads each record as an episode, by per-step specs. A per-episode value repeats each step."""

    streams_in_step = True

    def __init__(self, schema: Schema, specs: Specs, expected: Description | None = None) -> None:
        super().__init__(schema, schema.episode_specs(specs), expected)
        self._counter = schema.step_counter(self.specs)

    def parse_episode(self, record: tf.Tensor) -> Tensors:
        """Turns one record into [T, ...] tensors, with images still encoded."""
        parsed, lengths = self.parse(record[None])
        counts = list(lengths.values())
        if self._counter:
            counts += self.parse(record[None], self._counter)[1].values()
        length = tf.reduce_max(counts)
        episode = {}
        for key, spec in self.specs.items():
            steps = parsed[key][0] if spec.is_sequence else tf.repeat(parsed[key], [length], 0)
            if spec.is_sequence:
                sound = tf.equal(lengths[key][0], length)
                if spec.is_optional:
                    sound |= tf.equal(lengths[key][0], 0)
                    shape = tf.concat([length - lengths[key], tf.shape(steps, tf.int64)[1:]], 0)
                    steps = tf.concat([steps, tf.zeros(shape, steps.dtype)], 0)
                steps = parsing.assert_all(
                    steps, sound, f"Record key {spec.name} has too few steps"
                )
            episode[key] = tf.ensure_shape(
                steps, [None, *parsed[key].shape[1 + spec.is_sequence :]]
            )
        return episode

    def _read_fully(self, records: tf.Tensor) -> Any:
        @plain
        def read(record: tf.Tensor) -> tf.Tensor:
            total = tf.constant(0.0)
            for key, steps in self.parse_episode(record).items():
                total += _touch_all(steps, key, self.specs)
            return total

        return tf.map_fn(read, records, fn_output_signature=tf.float32, parallel_iterations=1)


def _touch_all(steps: tf.Tensor, key: str, specs: Specs) -> tf.Tensor:
    """A number that depends on all of a stream, decoded a step at a time to bound memory."""

    @plain
    def touch(values: tf.Tensor) -> tf.Tensor:
        decoded = parsing.decode({key: values}, specs)[key]
        numbers = tf.strings.length(decoded) if decoded.dtype == tf.string else decoded
        return tf.reduce_sum(tf.cast(tf.reshape(numbers, [-1])[:1], tf.float32))

    if not specs[key].is_image:
        return touch(steps)
    return tf.reduce_sum(tf.map_fn(touch, steps, fn_output_signature=tf.float32))


class StepReader(EpisodeReader):
    """Reads each step of each episode as one sample, with its history and its action chunk."""

    def __init__(
        self,
        schema: Schema,
        specs: Specs,
        window: EpisodeWindow | None,
        expected: Description | None = None,
    ) -> None:
        self._sample_specs, self._window = specs, window
        super().__init__(schema, step_specs(*split_groups(specs), window), expected)
        self.last_step_flag = schema.last_step_flag(self.stored, is_training_data=True)

    def parse_samples(self, record: tf.Tensor, steps: tf.Tensor | None = None) -> Tensors:
        """Turns one record into the samples of some steps, or of all, with images still encoded."""
        episode = self.parse_episode(record)
        return episode_to_samples(episode, self._sample_specs, self._window, steps)

    def samples(self, seed: int | None = None, epoch: Any = 0) -> tf.data.Dataset:
        records = self.records(seed, epoch)
        if seed is not None:  # Or a long shard would always give its episodes in one order.
            size = max(2, min(1000, _SHUFFLE_BYTES // 4 // len(self.schema.first[2])))
            records = pipelines.shuffle(records, size, seed, epoch)
        return records.map(plain(lambda record: self.parse_samples(record))).unbatch()

    def _sample_bytes(self) -> int:
        context, lists = self.schema.first[3].context, self.schema.first[3].feature_lists
        total = 0
        for spec in self._sample_specs.values():
            if not spec.is_image:
                total += known_size(spec.shape) * (
                    64 if spec.dtype == STRINGS else spec.dtype.itemsize
                )
                continue
            name, frames = self.stored[str(spec.name)].name, []
            if name in context.feature:
                frames = context.feature[name].bytes_list.value
            elif name in lists.feature_list:
                frames = [v for f in lists.feature_list[name].feature for v in f.bytes_list.value]
            total += list_size(spec) * max(map(len, frames), default=0)
        return total

    def finish(self, batch: Mapping[str, tf.Tensor]) -> Tensors:
        return parsing.decode(batch, self._sample_specs)


def create_reader(
    schema: Schema, specs: Specs, window: EpisodeWindow | None, expected: Description | None = None
) -> RecordReader:
    """Returns a reader of steps if the data is episodes and the joined specs describe steps."""
    by_step = (
        schema.is_episodic
        and not any(spec.is_sequence for spec in specs.values())
        and not all(schema.is_per_episode(spec.name) for spec in specs.values())
    )
    if by_step:
        return StepReader(schema, specs, window, expected)
    return RecordReader(schema, specs, expected)


def episode_to_samples(
    episode: Mapping[str, tf.Tensor],
    specs: Specs,
    window: EpisodeWindow | None,
    steps: tf.Tensor | None = None,
) -> dict[str, tf.Tensor]:
    """Returns the samples of some steps, or of all, under the joined specs' keys.

    `episode` holds [T, ...] tensors by record key. Images may still be encoded.
    """
    window, (features, labels) = window or EpisodeWindow(), split_groups(specs)
    length = tf.shape(next(iter(episode.values())))[0]
    steps, samples = tf.range(length) if steps is None else steps, {}
    for group, side, offsets, mask_key in (
        ("features", features, window.history_offsets, HISTORY_MASK),
        ("labels", labels, window.chunk_offsets, CHUNK_MASK),
    ):
        wanted = steps if offsets is None else steps[:, None] + tf.constant(offsets, tf.int32)
        clipped = tf.clip_by_value(wanted, 0, length - 1)
        for key, spec in side.items():
            if offsets is not None and key == mask_key:
                values = tf.cast(tf.equal(wanted, clipped), spec.dtype)
            else:
                values = tf.gather(episode[str(spec.name)], clipped)
            samples[f"{group}/{key}"] = values
    return samples
