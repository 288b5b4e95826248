"""What a folder holds besides its data, and what it lacks: litter, copies and missing shards."""

import collections
import functools
import logging
import os
import re
from collections.abc import Iterable, Sequence

from tensor2robot.data.framing import RecordFile, open_binary

_LITTER = re.compile(
    r"^(\.|~\$)|~$|Zone\.Identifier$|\.(bak|orig|part|crdownload|download|gstmp)$"
    r"|^(__MACOSX|Thumbs\.db|desktop\.ini|@eaDir|\$RECYCLE\.BIN|lost\+found|Icon\r"
    r"|System Volume Information)$",
    re.IGNORECASE,
)
# What file managers add to a copy's name: "a (1).x", "a - Copy.x", "a copy 2.x", "a 2.x".
_COPY_MARK = re.compile(
    r"^Copy of |( ?\([^()]*\)| - [^.]+|[ _-]copy( ?\d+)?| \d+)(?=\.|$)", re.IGNORECASE
)
_SHARD_NUMBER = re.compile(r"(?P<index>\d+)-of-(?P<count>\d+)(?=\.|$)")

_log = logging.getLogger("tensor2robot")


def is_litter(name: str) -> bool:
    """Whether an operating system, an editor or an unfinished download left a file of this name."""
    return bool(_LITTER.search(name))


def original_name(name: str) -> str:
    """A file's name without the mark, if any, that a file manager gives to a copy."""
    return _COPY_MARK.sub("", name)


@functools.cache
def note(message: str) -> None:
    """Tells the user once, however often the data is opened."""
    _log.info(message)


def some(names: Sequence[object]) -> str:
    """Lists the first few names, for a message."""
    rest = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(map(repr, names[:5])) + rest


def without_copies(files: Sequence[RecordFile]) -> list[RecordFile]:
    """Drops, with a warning, each file that has the name and the bytes of a copy of another."""
    by_path = {file.path: file for file in files}

    def is_copy(file: RecordFile) -> bool:
        folder, name = os.path.split(file.path)
        original = by_path.get(os.path.join(folder, original_name(name)), file)
        return original != file and original.size == file.size and _is_same(original, file)

    copies = {file.path: None for file in files if is_copy(file)}
    if copies:
        _log.warning(f"Passing over copies of other files in their folder: {some(list(copies))}")
    return [file for file in files if file.path not in copies]


def _is_same(first: RecordFile, second: RecordFile) -> bool:
    with open_binary(first.path) as a, open_binary(second.path) as b:
        return all(a.read(2**20) == b.read(2**20) for _ in range(0, first.size, 2**20))


def warn_of_missing_shards(where: str, paths: Iterable[str], expected: int = 0) -> None:
    """Warns unless files named like `00003-of-00016` are one whole set, or `expected` are here."""
    sets: dict[tuple[str, int], int] = collections.Counter()
    for path in paths:
        number = _SHARD_NUMBER.search(name := os.path.basename(path))
        if number or expected:
            sets[(name[: number.start()], int(number["count"])) if number else ("", expected)] += 1
    for (_, count), found in sets.items():
        if found < count:
            _log.warning(f"{where} has {found} of its {count} shards; reading those.")
    for start, count in collections.Counter(start for start, _ in sets).items():
        if count > 1:
            _log.warning(
                f"{where} has shards {start}* of {count} sets, which may repeat each other; "
                "reading all. Remove those that an earlier run left."
            )
