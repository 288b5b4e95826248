"""Pools: the samples of some tasks, which a TensorFlow graph can fetch by number."""

import abc
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tensor2robot.data.pipelines import plain
from tensor2robot.errors import DataError
from tensor2robot.randomness import next_seed
from tensor2robot.specs import ExtendedTensorSpec

# Ranking costs a random number for each candidate. Past this many a pick, looping is cheaper.
_CANDIDATES_PER_PICK = 64


def draw_distinct(sizes: tf.Tensor, count: int, largest: int) -> tf.Tensor:
    """For each of int32 `sizes` [...], draws `count` different numbers below it: [..., count].

    Every ordered choice is equally likely. No size may be below `count` or above `largest`.
    """
    if largest <= _CANDIDATES_PER_PICK * count:
        return _ranked(sizes, count, largest)
    shape = tf.concat([tf.shape(sizes), [count]], 0)
    positions = tf.range(count)
    bits = tf.random.stateless_uniform(shape, next_seed(), 0, 2**62, tf.int64)
    # Pick j is first a rank among what earlier picks left. Undoing their removals, last first,
    # turns the ranks into numbers.
    ranks = tf.cast(bits % tf.cast(sizes[..., None] - positions, tf.int64), tf.int32)

    def undo(j: tf.Tensor, picks: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        is_shifted = (positions > j) & (picks >= tf.gather(picks, [j], axis=-1))
        return j - 1, tf.ensure_shape(picks + tf.cast(is_shifted, tf.int32), ranks.shape)

    picks = tf.while_loop(lambda j, _: j >= 0, undo, (tf.constant(count - 2), ranks))[1]
    return tf.ensure_shape(picks, [*sizes.shape, count])


def draw_steps(lengths: tf.Tensor, count: int | tf.Tensor, longest: int) -> tf.Tensor:
    """For each of `lengths` [...], draws up to `count` steps, in order, then -1s: [..., count]."""
    steps = tf.sort(_ranked(lengths, count, longest))
    return tf.where(steps < lengths[..., None], steps, -1)


def _ranked(sizes: tf.Tensor, count: int | tf.Tensor, largest: int) -> tf.Tensor:
    """The first `count` of a shuffle of range(size), followed by the numbers from size up."""
    shape = tf.concat([tf.shape(sizes), [largest]], 0)
    scores = tf.random.stateless_uniform(shape, next_seed())
    scores = tf.where(tf.range(largest) < sizes[..., None], scores, -1.0)
    scores = tf.ensure_shape(scores, [*sizes.shape, largest])
    return tf.math.top_k(scores, count).indices


# Tensors under `features/<k>` and `labels/<k>`.
Samples = dict[str, tf.Tensor]

DEFAULT_CACHE_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class Layout:
    """What a pool holds. A unit is a sample or an episode; units are numbered task by task.

    Attributes:
      names: The tasks.
      counts: The number of units in each task.
      lengths: The number of steps in each unit, if units are episodes.
    """

    names: Sequence[str]
    counts: np.ndarray
    lengths: np.ndarray | None = None

    def draw_units(self, tasks: tf.Tensor, count: int) -> tf.Tensor:
        """Draws `count` different units of each of `tasks` [...]: [..., count]."""
        starts = tf.gather(tf.constant(np.cumsum(self.counts) - self.counts, tf.int32), tasks)
        sizes = tf.gather(tf.constant(self.counts, tf.int32), tasks)
        return starts[..., None] + draw_distinct(sizes, count, int(self.counts.max()))

    @property
    def num_samples(self) -> int:
        return int((self.counts if self.lengths is None else self.lengths).sum())


class Pool(abc.ABC):
    """Fetches units, whichever way they are stored."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    @abc.abstractmethod
    def fetch(self, units: tf.Tensor, steps: tf.Tensor | None = None) -> Samples:
        """Returns `units` [M] as [M, ...], or their `steps` [M, T] as [M, T, ...].

        Step -1 is padding, and is all zeros.
        """

    def find_fault(self) -> DataError | None:
        """After `fetch` has failed, looks for the record that caused it."""
        return None

    def chunks(self, size: int) -> tf.data.Dataset:
        """Every sample once, in order, in batches of at most `size`."""
        lengths = self.layout.lengths
        if lengths is None:
            units = tf.data.Dataset.range(self.layout.num_samples, output_type=tf.int32)
            return units.batch(size).map(plain(lambda u: self.fetch(u)), num_parallel_calls=2)

        @plain
        def fetch(span: tf.Tensor) -> Samples:
            samples = self.fetch(span[:1], tf.range(span[1], span[2])[None])
            return {key: value[0] for key, value in samples.items()}

        spans = np.array(list(_spans(lengths, size)), np.int32)
        return tf.data.Dataset.from_tensor_slices(spans).map(fetch, num_parallel_calls=2)


def _spans(lengths: np.ndarray, size: int) -> Iterator[tuple[int, int, int]]:
    for unit, length in enumerate(lengths):
        yield from ((unit, start, min(start + size, length)) for start in range(0, length, size))


class MemoryPool(Pool):
    """Holds every sample decoded, so that fetching is one gather for each key."""

    def __init__(self, layout: Layout, chunks: Sequence[Mapping[str, np.ndarray]]) -> None:
        super().__init__(layout)
        self._tables = {}
        for key, first in chunks[0].items():
            padding = np.full(
                (1, *first.shape[1:]), b"" if first.dtype == object else 0, first.dtype
            )
            self._tables[key] = tf.constant(np.concatenate([*(c[key] for c in chunks), padding]))
        self._arrays: dict[str, np.ndarray] = {}

    def fetch(self, units: tf.Tensor, steps: tf.Tensor | None = None) -> Samples:
        lengths, rows = self.layout.lengths, units
        if lengths is not None and steps is not None:
            starts = tf.gather(tf.constant(np.cumsum(lengths) - lengths, tf.int32), units)
            rows = tf.where(steps < 0, self.layout.num_samples, starts[:, None] + steps)
        if tf.compat.v1.executing_eagerly_outside_functions():
            return {key: tf.gather(table, rows) for key, table in self._tables.items()}
        return {key: self._gather_outside_graph(key, rows) for key in self._tables}

    def _gather_outside_graph(self, key: str, rows: tf.Tensor) -> tf.Tensor:
        """An Estimator would write a table that was in its graph beside every checkpoint."""
        table = self._tables[key]
        array = self._arrays.setdefault(key, table.numpy())
        gathered = tf.numpy_function(lambda r: array[r], [rows], table.dtype, stateful=False)
        return tf.ensure_shape(gathered, [*rows.shape, *table.shape[1:]])


def cache_pool(pool: Pool, specs: Mapping[str, ExtendedTensorSpec], max_bytes: int) -> Pool:
    """Decodes a pool into memory if its samples are all alike and fit in `max_bytes`."""
    size = 0
    for spec in specs.values():
        if spec.is_sequence or not spec.shape.is_fully_defined():
            return pool
        size += spec.shape.num_elements() * (256 if spec.dtype == tf.string else spec.dtype.size)
    if isinstance(pool, MemoryPool) or size * pool.layout.num_samples > max_bytes:
        return pool
    try:
        chunks = list(pool.chunks(2048).as_numpy_iterator())
    except tf.errors.OpError as error:
        raise pool.find_fault() or DataError(error.message) from error
    return MemoryPool(pool.layout, chunks)


class RotatedPool(Pool):
    """Makes four tasks of each one, by turning its square images a quarter at a time."""

    def __init__(self, pool: Pool, image_keys: Sequence[str]) -> None:
        names = [f"{name}/rot{90 * turns:03}" for turns in range(4) for name in pool.layout.names]
        super().__init__(Layout(names, np.tile(pool.layout.counts, 4)))
        self._pool, self._image_keys = pool, image_keys

    def fetch(self, units: tf.Tensor, steps: tf.Tensor | None = None) -> Samples:
        size = self._pool.layout.num_samples
        samples = self._pool.fetch(units % size)
        turned = {k: _rotate(v, units // size) for k, v in samples.items() if k in self._image_keys}
        return samples | turned

    def find_fault(self) -> DataError | None:
        return self._pool.find_fault()


def _rotate(images: tf.Tensor, turns: tf.Tensor) -> tf.Tensor:
    """Turns each example counter-clockwise."""
    *leading, rows, columns, channels = range(len(images.shape))

    def where(condition: tf.Tensor, changed: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.reshape(condition, [-1] + [1] * channels), changed, images)

    quarter = tf.transpose(tf.reverse(images, [columns]), [*leading, columns, rows, channels])
    images = where(turns % 2 == 1, quarter)
    return where(turns >= 2, tf.reverse(images, [rows, columns]))
