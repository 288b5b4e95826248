"""From what a user names (files, folders, globs, lists) to TFRecord files."""

import functools
import logging
import os
import re
from collections.abc import Iterable

import tensorflow as tf

from tensor2robot._files import PathLike
from tensor2robot.data import rlds
from tensor2robot.data.framing import NOT_A_RECORD_FILE, RecordFile, find_compression
from tensor2robot.errors import DataError, did_you_mean

Patterns = PathLike | Iterable[PathLike]

# These are framed as TFRecords but hold no data: TF-Agents specs, summaries, unfinished files.
_NEVER_DATA = re.compile(r"^\.|\.(spec|tmp|partial)$|\.tfevents\.")
_SHARD_NAME = re.compile(r"(\.tfrecords?|-\d+-of-\d+)(\.(gz|gzip|z|zz|zlib))?$", re.IGNORECASE)
_OUR_SIDECARS = ("t2r_dataset.json", "features.json", "dataset_info.json")

gfile = tf.io.gfile


def split_patterns(patterns: Patterns) -> list[str]:
    """Returns the single patterns of a list or a comma list. A path that exists is never split."""
    if not isinstance(patterns, str | os.PathLike):
        if not isinstance(patterns, Iterable):
            raise DataError(f"Expected a file, a folder, a glob or a list, found {patterns!r}")
        return [single for pattern in patterns for single in split_patterns(pattern)]
    text = os.path.expanduser(os.fspath(patterns).removeprefix("tfrecord:"))
    if "," not in text or gfile.exists(text):
        return [text] if text else []
    return split_patterns([part.strip() for part in text.split(",")])


def find_record_files(patterns: Patterns) -> list[RecordFile]:
    """Returns the TFRecord files that `patterns` names, each pattern's sorted by name.

    A pattern is a file, a folder, a glob, or an RLDS folder with an optional `:split`. Other files
    in a folder or a glob are passed over with a note.
    """
    if isinstance(patterns, list) and patterns and all(isinstance(p, RecordFile) for p in patterns):
        return patterns
    singles = split_patterns(patterns)
    if not singles:
        raise DataError(f"Expected a file, a folder or a glob of TFRecords, found {patterns!r}")
    try:
        return [file for pattern in singles for file in _find(pattern)]
    except tf.errors.OpError as error:
        raise DataError(f"Cannot read {', '.join(singles)}: {error.message}") from error


def _find(pattern: str) -> list[RecordFile]:
    if shards := rlds.find_shards(pattern):
        return [_named_file(path) for path in shards]
    if gfile.exists(pattern) and not gfile.isdir(pattern):
        return [_named_file(pattern)]
    matches = [pattern] if gfile.exists(pattern) else sorted(_glob(pattern))
    if not matches:
        raise DataError(f"No file matches {pattern}.{_near_path(pattern)}")
    paths = [path for match in matches for path in _children(match)]
    files, others = [], []
    for path in paths:
        name = os.path.basename(path)
        if gfile.isdir(path) or _NEVER_DATA.search(name):
            others.append(name)
        elif _SHARD_NAME.search(name):
            files.append(_named_file(path))
        elif gfile.stat(path).length and (compression := find_compression(path)) is not None:
            files.append(RecordFile(path, compression))
        else:
            others.append(name)
    if not files:
        raise DataError(
            f"{pattern}: expected TFRecord files, found {_some(others) or 'nothing'}."
            + _advice(pattern, paths)
        )
    if others := [name for name in others if name not in _OUR_SIDECARS]:
        note(f"{pattern}: passing over what holds no records: {_some(others)}")
    return files


@functools.cache
def note(message: str) -> None:
    """Tells the user once, however often the data is opened."""
    logging.getLogger("tensor2robot").info(message)


def _glob(pattern: str) -> list[str]:
    try:
        return list(gfile.glob(pattern))
    except tf.errors.NotFoundError:
        return []


def _children(path: str) -> list[str]:
    if not gfile.isdir(path):
        return [path]
    names = sorted(name.rstrip("/") for name in gfile.listdir(path))
    return rlds.find_shards(path) or [os.path.join(path, name) for name in names]


def _named_file(path: str) -> RecordFile:
    compression = find_compression(path)
    if compression is None and not _SHARD_NAME.search(path):
        raise DataError(f"{path}: {NOT_A_RECORD_FILE}")
    return RecordFile(path, compression or "")  # A damaged shard fails, or is skipped, when read.


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")


def _near_path(pattern: str) -> str:
    folder, name = os.path.split(pattern)
    if not gfile.isdir(folder or "."):
        return "" if re.search(r"[*?[]", folder) else f" There is no folder {folder}."
    return did_you_mean(name, gfile.listdir(folder or "."))


def _advice(pattern: str, paths: list[str]) -> str:
    if gfile.exists(os.path.join(pattern, "meta", "info.json")):
        return " Convert a LeRobot data set first, with `t2r import lerobot`."
    if any(gfile.isdir(path) for path in paths):
        return f" To read the folders inside, name one, or all with {os.path.join(pattern, '*')}"
    return ""
