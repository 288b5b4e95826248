"""Finding records that are copies of each other, which make a model look better than it is."""

import contextlib
import hashlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from tensor2robot.data.framing import RecordFile, record_marks
from tensor2robot.data.messages import features_of
from tensor2robot.data.schema import TASK, Schema
from tensor2robot.data.strays import some
from tensor2robot.errors import DataError

_MAX_RECORDS, _MAX_UNPACKED_BYTES = 100_000, 2**26


class Duplicates:
    """Notices records of equal content, whatever their tasks, and tasks of nearly equal names."""

    def __init__(self, schema: Schema, task_key: str | None) -> None:
        declared = schema.find_declared(task_key)
        self._is_episodic, self._flat_steps = schema.is_episodic, schema.flat_steps
        self._task_keys = {TASK, task_key, declared and declared.name}
        self._firsts: dict[bytes, tuple[str, str]] = {}
        self._spellings: dict[str, dict[str, None]] = {}
        # Pairs of (task, place), by whether the two are of one task.
        self._copies: dict[bool, list[tuple[tuple[str, str], tuple[str, str]]]] = {}

    def add(self, message: Any, task: str, place: str) -> None:
        """Takes in one record."""
        self._spellings.setdefault(" ".join(task.casefold().split()), {})[task] = None
        digest = hashlib.sha1(usedforsecurity=False)
        for key, in_lists, features in sorted(features_of(message), key=lambda item: item[:2]):
            # A copy may have been given another task, or another number or path as its metadata.
            is_step = key.startswith("steps/") if self._flat_steps else in_lists
            if key not in self._task_keys and (is_step or not self._is_episodic):
                whole = message.feature_lists.feature_list[key] if in_lists else features[0]
                digest.update(key.encode() + whole.SerializeToString())
        first = self._firsts.setdefault(digest.digest(), this := (task, place))
        if first != this:
            self._copies.setdefault(first[0] == task, []).append((first, this))

    def problems(self) -> Iterator[str]:
        """Yields a sentence for each kind of repeat that was found."""
        noun = "episodes" if self._is_episodic else "records"
        for is_one_task, pairs in self._copies.items():
            (task, place), (other_task, other_place) = pairs[0]
            where, risk = (
                ("their own task", "both sides of a task")
                if is_one_task
                else ("another task", "both sides of a split")
            )
            yield (
                f"{len(pairs)} of the {noun} repeat one of {where}, so one may land on {risk}. The "
                f"first: {other_place} ({other_task!r}) equals {place} ({task!r})."
            )
        if alike := [list(names) for names in self._spellings.values() if len(names) > 1]:
            yield (
                f"These count as different tasks, though only letter case or spaces differ: "
                f"{some(alike)}. A split may hold out one and train on the other."
            )


def warn_of_overlap(train: Sequence[RecordFile], evaluation: Sequence[RecordFile]) -> None:
    """Warns if files named for evaluation hold records that other files hold for training.

    It compares the records' stored lengths and checksums, as far as that is quick.
    """
    trained = set(train)
    held_out = set(_marks([file for file in evaluation if file not in trained]))
    if shared := held_out and held_out.intersection(_marks(train)):
        logging.getLogger("tensor2robot").warning(
            f"{evaluation[0].folder}: {len(shared)} of {len(held_out)} records for evaluation are "
            "in the training data too, so scores on them say nothing about new data."
        )


def _marks(files: Sequence[RecordFile]) -> Iterator[tuple[int, bytes]]:
    count = unpacked = 0
    for file in files:
        with contextlib.suppress(DataError):  # Damage is reported when the file is read.
            for mark in record_marks(file):
                count, unpacked = count + 1, unpacked + mark[0] * file.is_streamed
                if count > _MAX_RECORDS or unpacked > _MAX_UNPACKED_BYTES:
                    return
                yield mark
