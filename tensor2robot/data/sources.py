"""From what a user names (files, folders, globs, lists) to TFRecord files."""

import collections
import logging
import os
import re
from collections.abc import Iterable

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.data import rlds, sidecars
from tensor2robot.data.framing import NOT_A_RECORD_FILE, RecordFile, find_compression
from tensor2robot.data.strays import is_litter, note, some, warn_of_missing_shards, without_copies
from tensor2robot.errors import DataError, did_you_mean

Patterns = PathLike | Iterable[PathLike]

# These are framed as TFRecords but hold no data: TF-Agents specs, summaries, unfinished files.
_NEVER_DATA = re.compile(r"\.(spec|tmp|partial)$|\.tfevents\.", re.IGNORECASE)
_SHARD_NAME = re.compile(
    r"(\.tfrecords?(-\d+)?|-\d+-of-\d+)(\.(gz|gzip|z|zz|zlib))?$", re.IGNORECASE
)
_OUR_SIDECARS = (sidecars.SIDECAR, rlds.FEATURES_FILE, rlds.INFO_FILE)

_log = logging.getLogger("tensor2robot")


def split_patterns(patterns: Patterns) -> list[str]:
    """Returns the single patterns of a list or a comma list. A comma in a file's path stays."""
    if not isinstance(patterns, str | os.PathLike):
        if isinstance(patterns, bytes) or not isinstance(patterns, Iterable):
            raise DataError(f"Expected a file, a folder, a glob or a list, found {patterns!r}")
        return [single for pattern in patterns for single in split_patterns(pattern)]
    parts, singles, start = os.fspath(patterns).removeprefix("tfrecord:").split(","), [], 0
    while start < len(parts):
        # The longest run of parts that names something. Few paths have more commas than this.
        for end in range(min(len(parts), start + 8), start, -1):
            text = ",".join(parts[start:end])
            if end == start + 1 or _names_something(text.strip()):
                break
        is_exact = len(parts) == 1 and fs.exists(text)
        singles.append(text if is_exact else text.strip())
        start = end
    return [fs.normalize(single.removeprefix("tfrecord:")) for single in singles if single.strip()]


def _names_something(pattern: str) -> bool:
    folder, name = os.path.split(pattern)
    if "," not in name and fs.is_dir(folder):  # Even if misspelt, it is one path.
        return True
    return bool(_glob(pattern)) or fs.is_dir(rlds.folder_and_split(pattern)[0])


def find_record_files(patterns: Patterns) -> list[RecordFile]:
    """Returns the TFRecord files that `patterns` names, each pattern's sorted by name.

    A pattern is a file, a folder, a glob, or `folder:split`. Other files
    in a folder or a glob are passed over with a note.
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
    counts = collections.Counter(identity(file.path) for file in files)
    if repeated := [path for path, count in counts.items() if count > 1]:
        _log.warning(f"The patterns name a file more than once: {some(repeated)}.")
    return files


def identity(path: str) -> str:
    """One spelling for all the paths of a file."""
    return path if fs.is_remote(path) else os.path.realpath(path)


def _find(pattern: str) -> list[RecordFile]:
    if shards := _find_shards(pattern):
        return shards
    if fs.exists(pattern) and not fs.is_dir(pattern):
        return [_named_file(pattern)]
    matches = [m for m in _glob(pattern) if m == pattern or not is_litter(os.path.basename(m))]
    if not matches:
        raise DataError(f"No file matches {pattern}.{_near_path(pattern)}")
    files, others = [], []
    for match in matches:
        is_folder = fs.is_dir(match)
        if is_folder and match != pattern and (shards := _find_shards(match)):
            files += shards
            continue
        names = [name for name in fs.list_dir(match) if not is_litter(name)]
        paths = [os.path.join(match, name) for name in names] if is_folder else [match]
        found = {path: _record_file(path) for path in paths}
        files += filter(None, found.values())
        others += [path for path, file in found.items() if not file]
        if is_folder:
            warn_of_missing_shards(match, filter(found.get, paths))
    names = [os.path.basename(path) for path in others]
    if not files:
        raise DataError(
            f"{pattern}: expected TFRecord files, found {_listed(names) or 'nothing'}."
            + _advice(pattern, others)
        )
    if names := [name for name in names if name not in _OUR_SIDECARS]:
        note(f"{pattern}: passing over what holds no records: {_listed(names)}")
    rlds.warn_of_mixed_splits(pattern, files)
    return without_copies(files)


def _glob(pattern: str) -> list[str]:
    """Like `fs.glob`, but `*.tfrecord` matches `A.TFRECORD` too."""
    start, extension = os.path.splitext(pattern)
    if "*" in pattern and extension[1:].isalpha():
        pattern = f"{start}." + "".join(f"[{c.lower()}{c.upper()}]" for c in extension[1:])
    return fs.glob(pattern)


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


def _listed(names: list[str]) -> str:
    return some(names).replace("'", "")


def _near_path(pattern: str) -> str:
    folder, name = os.path.split(pattern)
    if not fs.is_dir(folder or "."):
        return "" if re.search(r"[*?[]", folder) else f" There is no folder {folder}."
    names = fs.list_dir(folder or ".")
    return did_you_mean(name, [n for n in names if n.lower() == name.lower()] or names)


def _advice(pattern: str, paths: list[str]) -> str:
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
