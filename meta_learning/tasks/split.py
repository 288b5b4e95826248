"""Which tasks are for training, for validation and for testing."""

import collections
import hashlib
import logging
import os
from collections.abc import Sequence
from typing import Any

import gin

from tensor2robot._internal import fs
from tensor2robot.checkpoints import list_checkpoints
from tensor2robot.data.schema import name_of
from tensor2robot.data.storage import some
from tensor2robot.errors import ConfigError, DataError, did_you_mean

SUBSETS = ("train", "validation", "test")
_FILE_NAME = "task_split.json"
_FORMAT_VERSION = 1

Choice = int | Sequence[str | int] | None
Subsets = dict[str, list[str]]

_log = logging.getLogger(__name__)


@gin.configurable
class TaskSplit:
    """Divides tasks into three subsets that share none.

    >>> TaskSplit(test=["pour"]).divide(["lift", "pour", "push"])
    {'train': ['lift', 'push'], 'validation': [], 'test': ['pour']}

    Args:
      train: A list of task names, or a number of tasks. None: all that the other two leave.
      validation: A list of names, or a number.
      test: A list of names, or a number.
      seed: Decides which tasks a number stands for.

    Raises:
      ConfigError: If a task is named twice, or a subset is neither names nor a number.
    """

    def __init__(
        self, train: Choice = None, validation: Choice = 0, test: Choice = 0, seed: int = 0
    ) -> None:
        given = zip(SUBSETS, (train, validation or 0, test or 0), strict=True)
        self._choices = {subset: _check_choice(subset, choice) for subset, choice in given}
        self._seed = seed
        counts = collections.Counter(self._named)
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise ConfigError(f"TaskSplit: expected each task once, found {some(repeated)} again")

    @property
    def _named(self) -> list[str]:
        return [n for choice in self._choices.values() if isinstance(choice, list) for n in choice]

    def divide(self, names: Sequence[str]) -> Subsets:
        """Returns the sorted task names of "train", "validation" and "test"."""
        check_names(self._named, names, "TaskSplit")
        # A hash gives the same order on every machine, whatever the order of the files.
        free = sorted(set(names) - set(self._named), key=self._rank)
        wanted = sum(choice for choice in self._choices.values() if isinstance(choice, int))
        if self._choices["train"] is None:
            wanted += 1
        if wanted > len(free):
            raise ConfigError(
                f"TaskSplit: expected {wanted + len(self._named)} tasks or more, found "
                f"{len(names)}. Hold out fewer."
            )
        subsets = {}
        for subset in reversed(SUBSETS):  # So that asking for fewer to train on keeps the test.
            choice = self._choices[subset]
            if isinstance(choice, list):
                subsets[subset] = list(choice)
            else:
                subsets[subset], free = sorted(free[:choice]), free[choice:]
        return {subset: subsets[subset] for subset in SUBSETS}

    def _rank(self, name: str) -> bytes:
        return hashlib.sha256(f"{self._seed}/{name}".encode()).digest()

    def divide_for_run(self, names: Sequence[str], model_dir: str, is_chief: bool) -> Subsets:
        """Returns what `divide` does, but a run keeps its first subsets even if its data grows."""
        path = os.path.join(model_dir, _FILE_NAME)
        settings = {**self._choices, "seed": self._seed}
        is_trained = bool(list_checkpoints(model_dir))  # A run saves its split before any of them.
        if not fs.exists(path):
            if is_trained:
                raise ConfigError(
                    f"{model_dir} was trained with no TaskSplit, so it has held no task out. Leave "
                    "out the split, or use a new model_dir."
                )
            subsets = self.divide(names)
            if is_chief:
                fs.write_json(path, {**subsets, "settings": settings}, _FORMAT_VERSION)
            return subsets
        subsets, saved = _read(path)
        if changed := [key for key in settings if saved.get(key) != settings[key]]:
            raise ConfigError(
                f"{path}: this run's tasks were split with another TaskSplit.{changed[0]}, and a "
                "new split could train on its held-out tasks. Give all its generators that same "
                "split, or use a new model_dir."
            )
        assigned = [name for subset in subsets.values() for name in subset]
        check_names(assigned, names, path)
        if settings["train"] is None and (new := sorted(set(names) - set(assigned))):
            _log.warning("Not using %s: they are newer than the split in %s.", some(new), path)
        return subsets


def load_task_split(model_dir: fs.PathLike) -> Subsets:
    """Returns the task names of a run's "train", "validation" and "test" subsets."""
    path = os.path.join(model_dir, _FILE_NAME)
    if not fs.exists(path):
        raise DataError(
            f"{os.fspath(model_dir)}: expected a {_FILE_NAME}, found none. A run saves one when "
            "its input generator has a split, such as @TaskSplit() with TaskSplit.test = 5."
        )
    return _read(path)[0]


def check_needs_no_split(names: Sequence[str], model_dir: str, where: str) -> None:
    """Raises if drawing from all of `names` would mix tasks that the run has kept apart."""
    path = os.path.join(model_dir, _FILE_NAME)
    subsets = _read(path)[0] if fs.exists(path) else {}
    mixed = [subset for subset, members in subsets.items() if set(members) & set(names)]
    if len(mixed) > 1:
        raise ConfigError(
            f"{where} has no split, so it would mix the {' and '.join(mixed)} tasks of {path}. "
            "Give it the run's TaskSplit, or use a new model_dir."
        )


def _read(path: str) -> tuple[Subsets, dict[str, Any]]:
    data = fs.read_json(path, DataError, _FORMAT_VERSION)
    for key, kind in {**dict.fromkeys(SUBSETS, list), "settings": dict}.items():
        if not isinstance(data.get(key), kind):
            raise DataError(f"{path}: expected a {kind.__name__} under {key!r}. It may be damaged.")
    return {subset: [str(name) for name in data[subset]] for subset in SUBSETS}, data["settings"]


def _check_choice(subset: str, choice: Any) -> int | list[str] | None:
    if choice is None or (isinstance(choice, int) and choice >= 0):
        return choice
    if isinstance(choice, list | tuple | set | range):
        return sorted(name_of(name) for name in choice)
    raise ConfigError(
        f"TaskSplit.{subset}: expected a list of task names or a number of tasks, found {choice!r}"
    )


def check_names(wanted: Sequence[str], names: Sequence[str], where: str) -> None:
    """Raises unless the data has every wanted task."""
    if missing := sorted(set(wanted) - set(names)):
        raise DataError(
            f"{where}: the data has no task {some(missing)}; it has {some(names)}."
            + did_you_mean(missing[0], names)
        )
