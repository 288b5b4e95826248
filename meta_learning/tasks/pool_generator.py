"""What the generators that draw from a data set share: its source, its split and its cache."""

import abc
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tensor2robot.data.diagnosis import eagerly
from tensor2robot.data.storage import some
from tensor2robot.errors import ConfigError, DataError, T2RError
from tensor2robot.meta_learning.tasks.abstract_generator import (
    AbstractTaskInputGenerator,
    task_batch,
)
from tensor2robot.meta_learning.tasks.arrays import ArrayTasks
from tensor2robot.meta_learning.tasks.pools import Pool, Samples
from tensor2robot.meta_learning.tasks.split import (
    SUBSETS,
    Subsets,
    TaskSplit,
    check_needs_no_split,
)
from tensor2robot.meta_learning.tasks.task_dataset import TaskDataset
from tensor2robot.specs.description import Description

_FIT_BATCH_SIZE = 64

_log = logging.getLogger(__name__)


class PoolInputGenerator(AbstractTaskInputGenerator):
    """Draws from the groups of a data set, each of which must have `group_size` units."""

    def __init__(
        self,
        *,
        file_patterns: Any,
        group_key: str | None,
        arrays: Mapping[Any, Any] | Sequence[Any] | None,
        group_size: int,
        split: TaskSplit | None,
        eval_subset: str,
        skip_small_groups: bool,
        max_cache_bytes: int,
        batch_size: int,
        num_eval_batches: int | None,
    ) -> None:
        super().__init__(batch_size, num_eval_batches)
        name = type(self).__name__
        if (file_patterns is None) == (arrays is None):
            found = "neither" if arrays is None else "both"
            raise ConfigError(f"{name}: expected file_patterns or arrays, found {found}")
        if not isinstance(split, TaskSplit | None):
            raise ConfigError(
                f"{name}.split: expected a TaskSplit, found {split!r}. In gin, write @TaskSplit()"
            )
        if eval_subset not in SUBSETS:
            raise ConfigError(
                f"{name}.eval_subset: expected one of {SUBSETS}, found {eval_subset!r}"
            )
        self._source = (
            TaskDataset(file_patterns, group_key) if arrays is None else ArrayTasks(arrays)
        )
        self.group_key, self.group_size = group_key, group_size
        self._skip_small_groups = skip_small_groups
        self._split, self._eval_subset = split, eval_subset
        self._max_cache_bytes = max_cache_bytes
        self._subsets: Subsets | None = None
        self._pools: dict[tuple[tuple[str, ...], str], Pool] = {}

    @abc.abstractmethod
    def _create_pool(self, names: Sequence[str]) -> Pool:
        """Loads the named groups for the present specs. Runs eagerly."""

    def prepare(self, model_dir: str, is_chief: bool = True) -> None:
        if self._split is None:
            check_needs_no_split(self._source.names, model_dir, type(self).__name__)
        else:
            self._subsets = self._split.divide_for_run(self._source.names, model_dir, is_chief)

    def describe(self) -> Description:
        return self._source._describe(self._expected_description, self._base_specs)

    def _pool(self, mode: str) -> Pool:
        names = self._names("train" if mode == "train" else self._eval_subset)
        columns = sorted(self.describe().columns.items())
        key = tuple(names), repr((self._sample_specs, self.episode_window, columns))
        if key not in self._pools:
            self._source._check_apart(self._subsets or {})
            self._pools[key] = eagerly(lambda: self._create_pool(self._drop_small_groups(names)))
        return self._pools[key]

    def _names(self, subset: str) -> Sequence[str]:
        if self._split is None:
            return self._source.names
        self._subsets = self._subsets or self._split.divide(self._source.names)
        if not self._subsets[subset]:
            raise ConfigError(
                f"{type(self).__name__}: expected {subset} tasks, but the split has none. "
                f"Set TaskSplit.{subset}, or the generator's eval_subset."
            )
        return self._subsets[subset]

    def _drop_small_groups(self, names: Sequence[str]) -> list[str]:
        counts = {name: self._source.count(name) for name in names}
        small = [name for name in names if counts[name] < self.group_size]
        if not small:
            return list(names)
        problem = (
            f"expected {self.group_size} samples or episodes each, so that the condition and "
            f"inference sides share none; found fewer in {some(small)} "
            f"({small[0]!r} has {counts[small[0]]})"
        )
        if not self._skip_small_groups or len(small) == len(names):
            raise DataError(
                f"{type(self).__name__}: {problem}. Ask for fewer"
                + (", or set skip_small_tasks = True." if len(small) < len(names) else ".")
            )
        _log.warning("Skipping %d of %d tasks: %s.", len(small), len(names), problem)
        return [name for name in names if counts[name] >= self.group_size]

    def fit_batches(self) -> Iterator[tuple[Any, Any]]:
        """Each sample of the training tasks once, as the inference side of a batch of one task."""
        for chunk in self._pool("train").chunks(_FIT_BATCH_SIZE):
            side = {key: value[None] for key, value in self._add_labels(chunk).items()}
            yield task_batch({key: value[:, :0] for key, value in side.items()}, side)

    def _add_labels(self, samples: Samples) -> Samples:
        """Adds to a chunk of the pool whatever the generator makes up itself."""
        return samples

    def explain_failure(self, error: tf.errors.OpError) -> T2RError | None:
        return next(filter(None, (pool.find_fault() for pool in self._pools.values())), None)
