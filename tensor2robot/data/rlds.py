"""RLDS (Open X-Embodiment) folders, as TensorFlow Datasets writes them.

Each episode is one Example in which the steps of a key lie end to end under `steps/<key>`.
"""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tensor2robot._internal import fs
from tensor2robot.data.framing import check_shards, is_ignored
from tensor2robot.data.storage import FLOAT_PNG, INTEGERS, STRINGS, Specs, some
from tensor2robot.errors import DataError, did_you_mean
from tensor2robot.specs.array_spec import ArraySpec

FEATURES_FILE, INFO_FILE = "features.json", "dataset_info.json"
STEPS = "steps/"
IS_LAST = "steps/is_last"
# The last step holds the final observation, and these mean nothing there.
UNSET_AT_LAST_STEP = re.compile(r"steps/(action(_dict)?|reward|discount)(/.*)?")
INSTRUCTION_KEYS = (
    "language_instruction",
    "natural_language_instruction",
    "observation/natural_language_instruction",
    "observation/language_instruction",
)

_SHARD = re.compile(r"(.+-.+)\.tfrecords?(-\d+(-of-\d+)?)?(\.gz)?", re.IGNORECASE)
_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}"
_ENCODINGS = {"none": None, "bytes": "raw", "zlib": "zlib"}

_log = logging.getLogger(__name__)


def folder_and_split(pattern: str) -> tuple[str, str]:
    """Reads `folder:split`, or `folder` alone."""
    if ":" in os.path.basename(pattern) and not fs.exists(pattern):
        return pattern.rpartition(":")[::2]
    return pattern, ""


def _find_version(folder: str) -> str | None:
    """The folder that holds `features.json`: this one, or its newest version such as `1.0.0`."""
    names = fs.list_dir(folder)
    if FEATURES_FILE in names:
        return folder
    versions = [name for name in names if re.fullmatch(r"\d+\.\d+\.\d+", name)]
    versions.sort(key=lambda name: [int(part) for part in name.split(".")])
    return _find_version(os.path.join(folder, versions[-1])) if versions else None


def _read_info(version: str) -> tuple[str, dict[str, tuple[str, list[int]]]]:
    """The data set's name, and each listed split's template and the lengths of its shards."""
    path = os.path.join(version, INFO_FILE)
    info = fs.read_json(path, DataError) if fs.exists(path) else {}
    try:
        if (file_format := info.get("fileFormat", "tfrecord")) != "tfrecord":
            raise DataError(f"{path}: expected the fileFormat 'tfrecord', found {file_format!r}")
        return str(info.get("name", "")), {
            split["name"]: (
                split.get("filepathTemplate") or _USUAL_TEMPLATE,
                [int(length) for length in split.get("shardLengths", [])],
            )
            for split in info.get("splits", [])
        }
    except (AttributeError, KeyError, TypeError) as error:
        raise DataError(f"{path}: expected a list of named splits; {error!r}") from error


def find_splits(folder: str) -> dict[str, list[str]]:
    """Returns the shards of each split, found or only listed; nothing if `folder` is not RLDS."""
    if (version := _find_version(folder)) is None:
        return {}
    name, listed = _read_info(version)
    names = [entry for entry in fs.list_dir(version) if not is_ignored(entry)]
    stems = {entry: match[1] for entry in names if (match := _SHARD.fullmatch(entry))}
    # A name and a split may both have hyphens, so a file's name alone does not divide them.
    start = f"{name}-"
    if not any(stem.startswith(start) for stem in stems.values()):
        start = "".join(os.path.commonprefix(list(stems.values())).rpartition("-")[:2])  # noqa: RUF071
    splits: dict[str, list[str]] = {split: [] for split in listed}
    for entry, stem in stems.items():
        if stem.startswith(start):
            splits.setdefault(stem.removeprefix(start), []).append(os.path.join(version, entry))
    for split, (template, _) in listed.items():
        if not template.startswith(_USUAL_TEMPLATE):
            splits[split] = _match_template(version, template, DATASET=name, SPLIT=split)
    return splits


def _match_template(version: str, template: str, **fields: str) -> list[str]:
    numbers = {"SHARD_INDEX": r"\d+", "NUM_SHARDS": r"\d+", "SHARD_X_OF_Y": r"\d+-of-\d+"}
    parts = {key: re.escape(value) for key, value in fields.items()} | numbers
    pattern = re.escape(template.replace("{FILEFORMAT}", "tfrecord"))
    pattern = re.sub(r"\\{(\w+)\\}", lambda field: parts.get(field[1], ".*"), pattern)
    names = [name for name in fs.list_files(version) if re.fullmatch(pattern, name)]
    return [os.path.join(version, name) for name in names if not is_ignored(os.path.basename(name))]


def find_shards(pattern: str) -> tuple[str, dict[str, int | None]]:
    """Returns the version's folder, and the shards of `folder:split` with their listed lengths.

    The default split is `train`, or the only one.
    """
    folder, split = folder_and_split(pattern)
    splits = find_splits(folder)
    if not splits:
        return folder, {}
    version = str(_find_version(folder))
    listed = _read_info(version)[1]
    if not split:
        split = next(iter(splits)) if len(splits) == 1 else "train"
        if split != "train" and not listed:
            _log.warning(f"{folder} has no split 'train'; reading {split!r}, its only one.")
    shards, lengths = pick_split(folder, splits, split), listed.get(split, ("", []))[1]
    # Shards of another count than the listed one were left by an earlier run.
    shards = [s for s in shards if s.endswith(f"-of-{len(lengths):05d}")] or shards
    check_shards(f"{version}: split {split!r}", shards, len(lengths))
    known = {*shards, *(path for other in splits if other != split for path in splits[other])}
    names = [name for name in fs.list_dir(version) if not is_ignored(name)]
    if others := [n for n in names if ".tfrecord" in n and os.path.join(version, n) not in known]:
        _log.warning(f"{folder}: passing over what is no shard of its splits: {some(others)}")
    is_whole = len(lengths) == len(shards)
    return version, {path: lengths[i] if is_whole else None for i, path in enumerate(shards)}


def pick_split(folder: str, splits: Mapping[str, list[str]], split: str) -> list[str]:
    """Returns a split's shards, or raises: one split never stands in for another."""
    if splits.get(split):
        return splits[split]
    present = [name for name in splits if splits[name]]
    found = f"no shard of its split {split!r}" if split in splits else f"no split {split!r}"
    raise DataError(
        f"{folder} has {found}; it has {present}. Name one as FOLDER:SPLIT."
        + did_you_mean(split, present)
    )


def read_specs(path: str) -> tuple[Specs, list[str]]:
    """Returns the specs in a `features.json`, and the keys whose kind cannot be read.

    The specs of steps are sequences, keyed without `steps/`. A spec's name is its record key.
    """
    specs, unreadable, name = {}, [], ""
    description = fs.read_json(path, DataError)
    try:
        for name, node, in_steps in _leaves(description, "", False):
            if spec := _to_spec(node, name, in_steps):
                specs[name.removeprefix(STEPS)] = spec
            else:
                unreadable.append(name)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DataError(
            f"{path}: expected features as TensorFlow Datasets 4.5 or later describes them, found "
            f"something else near {name or 'the start'!r} ({type(error).__name__}: {error})"
        ) from error
    if not specs:
        raise DataError(f"{path}: expected a 'featuresDict' of tensors and images, found none")
    return dict(sorted(specs.items())), unreadable


def _leaves(node: Mapping[str, Any], name: str, in_steps: bool) -> Iterator[tuple[str, Any, bool]]:
    if "featuresDict" in node:
        for key, child in node["featuresDict"]["features"].items():
            yield from _leaves(child, f"{name}/{key}" if name else key, in_steps)
    elif "sequence" in node and name == "steps":
        yield from _leaves(node["sequence"]["feature"], name, True)
    else:
        yield name, node, in_steps


def _to_spec(node: Mapping[str, Any], name: str, in_steps: bool) -> ArraySpec | None:
    if "text" in node or "classLabel" in node:
        return ArraySpec((), STRINGS if "text" in node else INTEGERS, name, is_sequence=in_steps)
    fields = node.get("tensor") or node.get("image")
    if fields is None:
        return None
    sizes = [int(size) for size in fields.get("shape", {}).get("dimensions", [])]
    shape = tuple(None if size < 0 else size for size in sizes)
    spec = ArraySpec(shape, fields["dtype"], name, is_sequence=in_steps)
    if "tensor" in node:
        data_format = _ENCODINGS[fields.get("encoding", "none").lower()]
        data_format = None if spec.dtype == STRINGS else data_format
        return None if None in shape or 0 in shape else spec.replace(data_format=data_format)
    *size, channels = (*shape, 1)[:3]
    if spec.dtype == np.float32 and channels == 1:
        return spec.replace(shape=(*size, 1), data_format=FLOAT_PNG)
    if spec.dtype not in (np.uint8, np.uint16):
        return None
    data_format = fields.get("encodingFormat") or "png"
    return spec.replace(shape=(*size, 1 if channels in (1, 2) else 3), data_format=data_format)
