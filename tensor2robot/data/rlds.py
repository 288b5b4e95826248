"""RLDS (Open X-Embodiment) folders, as TensorFlow Datasets writes them.

Each episode is one Example in which the steps of a key lie end to end under `steps/<key>`.
"""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from tensor2robot._files import read_json
from tensor2robot.errors import DataError, did_you_mean
from tensor2robot.specs import ExtendedTensorSpec

FEATURES_FILE = "features.json"
STEPS = "steps/"
INSTRUCTION_KEYS = (
    "language_instruction",
    "natural_language_instruction",
    "observation/natural_language_instruction",
    "observation/language_instruction",
)

_SHARD = re.compile(r".*-(?P<split>[^-]+)\.tfrecord-\d+-of-(?P<count>\d+)")
_ENCODINGS = {"none": None, "bytes": "raw", "zlib": "zlib"}

gfile = tf.io.gfile


def _find_version(folder: str) -> str | None:
    """The folder that holds `features.json`: this one, or its newest version such as `1.0.0`."""
    if not gfile.isdir(folder):
        return None
    names = [name.rstrip("/") for name in gfile.listdir(folder)]
    if FEATURES_FILE in names:
        return folder
    versions = [name for name in names if re.fullmatch(r"\d+\.\d+\.\d+", name)]
    versions.sort(key=lambda name: [int(part) for part in name.split(".")])
    return _find_version(os.path.join(folder, versions[-1])) if versions else None


def find_splits(folder: str) -> dict[str, list[str]]:
    """Returns the shards of each split; nothing if `folder` is not laid out as RLDS."""
    version = _find_version(folder)
    splits: dict[str, list[str]] = {}
    for name in sorted(gfile.listdir(version)) if version else []:
        if match := _SHARD.fullmatch(name):
            splits.setdefault(match["split"], []).append(os.path.join(str(version), name))
    return splits


def find_shards(pattern: str) -> list[str]:
    """Returns the shards of `folder:split`. The default is `train`, or the only split."""
    folder, split = pattern, ""
    if ":" in os.path.basename(pattern) and not gfile.exists(pattern):
        folder, _, split = pattern.rpartition(":")
    splits = find_splits(folder)
    if not splits:
        return []
    split = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise DataError(
            f"{folder} has no split {split!r}; it has {list(splits)}. Name one as FOLDER:SPLIT."
            + did_you_mean(split, splits)
        )
    shards = splits[split]
    if len(shards) < (count := int(shards[0].rpartition("-")[2])):
        logging.getLogger("tensor2robot").warning(
            f"{folder}: split {split!r} has {len(shards)} of its {count} shards; reading those."
        )
    return shards


def read_specs(path: str) -> tuple[dict[str, ExtendedTensorSpec], list[str]]:
    """Returns the specs in a `features.json`, and the keys whose kind cannot be read.

    The specs of steps are sequences, keyed without `steps/`. A spec's name is its record key.
    """
    specs, unreadable, name = {}, [], ""
    description = read_json(path, DataError)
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


def _to_spec(node: Mapping[str, Any], name: str, in_steps: bool) -> ExtendedTensorSpec | None:
    if "text" in node or "classLabel" in node:
        dtype = tf.string if "text" in node else tf.int64
        return ExtendedTensorSpec((), dtype, name, is_sequence=in_steps)
    fields = node.get("tensor") or node.get("image")
    if fields is None:
        return None
    sizes = [int(size) for size in fields.get("shape", {}).get("dimensions", [])]
    shape = [None if size < 0 else size for size in sizes]
    dtype = tf.as_dtype({"str": "string", "object": "string"}.get(fields["dtype"], fields["dtype"]))
    data_format: str | None
    if "image" in node:
        if dtype not in (tf.uint8, tf.uint16) or shape[-1] not in (1, 3, 4):
            return None
        data_format = fields.get("encodingFormat") or "png"
        shape[-1] = 1 if shape[-1] == 1 else 3
    else:
        data_format = _ENCODINGS[fields.get("encoding", "none").lower()]
        if None in shape:
            return None
    return ExtendedTensorSpec(shape, dtype, name, is_sequence=in_steps, data_format=data_format)
