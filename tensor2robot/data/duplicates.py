"""Finding records that are copies of each other, which make a model look better than it is."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

from tensor2robot.data import rlds
from tensor2robot.data.framing import RecordFile, record_marks
from tensor2robot.data.schema import TASK, Schema
from tensor2robot.data.sources import identity
from tensor2robot.data.storage import features_of
from tensor2robot.errors import DataError

_MAX_RECORDS, _MAX_UNPACKED_BYTES = 100_000, 2**26
_NUMBERING = ("episode_index", "index", "task_index")  # LeRobot numbers a copied episode anew.


class Duplicates:
    """Remembers the records that it is shown, to tell which repeat an earlier one.

    A copy may have been given another task, number or path, so of an episode only the steps count.

    Args:
      schema: The data set of the records. None: they are an importer's episodes.
      task_key: The key that names their tasks.
      firsts: Where to remember them, for a caller that saves it as JSON.
    """

    def __init__(
        self,
        schema: Schema | None = None,
        task_key: str | None = None,
        firsts: dict[str, Any] | None = None,
    ) -> None:
        declared = schema and schema.find_declared(task_key)
        self._is_episodic = schema is None or schema.is_episodic
        self._flat_steps = schema is not None and schema.flat_steps
        self._ignored = {TASK, task_key, declared and declared.name, *_NUMBERING}
        self._firsts = {} if firsts is None else firsts

    def find_first(self, message: Any, name: Any) -> Any:
        """Returns the name of the first record that had this content, or None if this is it."""
        digest = hashlib.sha1(usedforsecurity=False)
        for key, in_lists, features in sorted(features_of(message), key=lambda item: item[:2]):
            is_step = key.startswith(rlds.STEPS) if self._flat_steps else in_lists
            if key not in self._ignored and (is_step or not self._is_episodic):
                whole = message.feature_lists.feature_list[key] if in_lists else features[0]
                digest.update(key.encode() + whole.SerializeToString())
        if (content := digest.hexdigest()) in self._firsts:
            return self._firsts[content]
        self._firsts[content] = name
        return None


def fold_name(task: str) -> str:
    """Returns one spelling for the names that differ only in letter case or spaces."""
    return " ".join(task.casefold().split())


def find_shared_records(
    train: Sequence[RecordFile], evaluation: Sequence[RecordFile]
) -> tuple[dict[RecordFile, list[int]], int]:
    """Returns the numbers of the evaluation's records that training has, and how many it compared.

    It compares the lengths and checksums that the files store, as far as that is quick. The very
    same files are scored on purpose, so they share nothing.
    """
    if {identity(file.path) for file in train} == {identity(file.path) for file in evaluation}:
        return {}, 0
    trained, held_out = {mark for *_, mark in _read_marks(train)}, list(_read_marks(evaluation))
    shared: dict[RecordFile, list[int]] = {}
    for file, number, mark in held_out:
        if mark in trained:
            shared.setdefault(file, []).append(number)
    return shared, len(held_out)


def _read_marks(files: Sequence[RecordFile]) -> Iterator[tuple[RecordFile, int, Any]]:
    count = unpacked = 0
    for file in files:
        with contextlib.suppress(DataError):  # Damage is reported when the file is read.
            for number, mark in enumerate(record_marks(file)):
                yield file, number, mark
                count += 1
                if file.is_streamed:
                    unpacked += mark[0]
                if count > _MAX_RECORDS or unpacked > _MAX_UNPACKED_BYTES:
                    return
