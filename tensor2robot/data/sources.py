"""From what a user names (files, folders, globs, lists) to TFRecord files."""

import functools
import logging
import os
import re
from collections.abc import Iterable

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.data import rlds, sidecars
from tensor2robot.data.framing import (
    NOT_A_RECORD_FILE,
    RecordFile,
    check_shards,
    find_compression,
    is_ignored,
)
from tensor2robot.data.storage import some
from tensor2robot.errors import DataError, did_you_mean

Patterns = PathLike | Iterable[PathLike]

# These are framed as TFRecords but hold no data: TF-Agents specs and summaries.
_NEVER_DATA = re.compile(r"\.spec$|\.tfevents\.", re.IGNORECASE)
_SHARD_NAME = re.compile(
    r"(\.tfrecords?(-\d+)?|-\d+-of-\d+)(\.(gz|gzip|z|zz|zlib))?$", re.IGNORECASE
)
_OUR_SIDECARS = (sidecars.SIDECAR, rlds.FEATURES_FILE, rlds.INFO_FILE)

_log = logging.getLogger(__name__)


@functools.cache
def log_once(message: str) -> None:
    """Tells the user once, however often the data is opened."""
    _log.info(message)


def split_patterns(patterns: Patterns) -> list[str]:
    """Returns the single patterns of a list or a comma list. Text that names something is one."""
    if not isinstance(patterns, str | os.PathLike):
        if isinstance(patterns, bytes) or not isinstance(patterns, Iterable):
            raise DataError(f"Expected a file, a folder, a glob or a list, found {patterns!r}")
        return [single for pattern in patterns for single in split_patterns(pattern)]
    text = os.fspath(patterns).removeprefix("tfrecord:")
    if text and fs.glob(rlds.folder_and_split(text)[0]):
        return [fs.normalize(text)]
    parts = [part.strip().removeprefix("tfrecord:") for part in text.split(",")]
    return [fs.normalize(part) for part in parts if part]


def find_record_files(patterns: Patterns) -> list[RecordFile]:
    """Returns the TFRecord files that `patterns` names, each pattern's sorted by name.

    A pattern is a file, a folder, a glob, or `folder:split`. Other files in a folder or a glob
    are passed over with a note. A file that two patterns name is returned once.
    """
    singles = split_patterns(patterns)
    if not singles:
        raise DataError(f"Expected a file, a folder or a glob of TFRecords, found {patterns!r}")
    try:
        files = [file for pattern in singles for file in _find(pattern)]
    except OSError as error:
        raise DataError(f"Cannot read {', '.join(singles)}: {error}") from error
    if empty := [file.path for file in files if not file.size]:
        _log.warning(f"Expected records in every file, found nothing in {some(empty)}.")
    return list({identity(file.path): file for file in files}.values())


def identity(path: str) -> str:
    """One spelling for all the paths of a file."""
    return path if fs.is_remote(path) else os.path.realpath(path)


def _find(pattern: str) -> list[RecordFile]:
    if shards := _find_shards(pattern):
        return shards
    if fs.exists(pattern) and not fs.is_dir(pattern):
        return [_named_file(pattern)]
    matches = [m for m in fs.glob(pattern) if m == pattern or not is_ignored(os.path.basename(m))]
    if not matches:
        raise DataError(f"No file matches {pattern}.{_suggest_path(pattern)}")
    files, others = [], []
    for match in matches:
        is_folder = fs.is_dir(match)
        if is_folder and match != pattern and (shards := _find_shards(match)):
            files += shards
            continue
        names = [name for name in fs.list_dir(match) if not is_ignored(name)]
        paths = [os.path.join(match, name) for name in names] if is_folder else [match]
        found = {path: _record_file(path) for path in paths}
        files += filter(None, found.values())
        others += [path for path, file in found.items() if not file]
        if is_folder:
            check_shards(match, filter(found.get, paths))
    names = [os.path.basename(path) for path in others]
    if not files:
        raise DataError(
            f"{pattern}: expected TFRecord files, found {some(names, str) or 'nothing'}."
            + _advise(pattern, others)
        )
    if names := [name for name in names if name not in _OUR_SIDECARS]:
        log_once(f"{pattern}: passing over what holds no records: {some(names, str)}")
    _check_one_split(pattern, [file for file in files if file.folder not in matches])
    return files


def _check_one_split(pattern: str, files: list[RecordFile]) -> None:
    """Raises if a glob has caught shards of several splits, and no one split has them all."""
    for folder in {file.folder for file in files}:
        names = {os.path.basename(file.path) for file in files if file.folder == folder}
        splits = sidecars.read_splits(folder) or rlds.find_splits(folder)
        caught = {name: names & set(map(os.path.basename, paths)) for name, paths in splits.items()}
        if caught and set().union(*caught.values()) not in caught.values():
            raise DataError(
                f"{pattern} mixes the splits {[name for name in caught if caught[name]]}. Name one "
                f"as {folder}:SPLIT, or several in a list."
            )


def _find_shards(pattern: str) -> list[RecordFile]:
    folder, split = rlds.folder_and_split(pattern)
    if split and (splits := sidecars.read_splits(folder)) is not None:
        return [_named_file(path) for path in rlds.pick_split(folder, splits, split)]
    folder, shards = rlds.find_shards(pattern)
    return [_named_file(path)._replace(folder=folder, num_records=n) for path, n in shards.items()]


def _record_file(path: str) -> RecordFile | None:
    if _NEVER_DATA.search(os.path.basename(path)) or fs.is_dir(path):
        return None
    if _SHARD_NAME.search(path):
        return _named_file(path)
    return _named_file(path) if fs.size(path) and find_compression(path) is not None else None


def _named_file(path: str) -> RecordFile:
    compression = find_compression(path)
    if compression is None and not _SHARD_NAME.search(path):
        raise DataError(f"{path}: {NOT_A_RECORD_FILE}")
    # A damaged shard fails, or is skipped, when it is read.
    return RecordFile(path, compression or "", fs.size(path), os.path.dirname(path) or ".")


def _suggest_path(pattern: str) -> str:
    folder, name = os.path.split(pattern)
    if not fs.is_dir(folder or "."):
        return "" if re.search(r"[*?[]", folder) else f" There is no folder {folder}."
    names = fs.list_dir(folder or ".")
    return did_you_mean(name, [n for n in names if n.lower() == name.lower()] or names)


def _advise(pattern: str, paths: list[str]) -> str:
    if fs.exists(os.path.join(pattern, "meta", "info.json")):
        return " Convert a LeRobot data set first, with `t2r import lerobot`."
    for kind, suffixes in (("hdf5", (".hdf5", ".h5")), ("rosbag", (".bag", ".mcap", ".db3"))):
        if any(fs.has_suffix(path, *suffixes) for path in paths):
            return f" Convert them first, with `t2r import {kind}`."
    other = " `t2r import --help` lists the other formats, and takes an importer of your own."
    if any(fs.is_dir(path) for path in paths):
        every = os.path.join(pattern, "*")
        return f"{other} To read the folders inside, name one, or all with {every}"
    return other
