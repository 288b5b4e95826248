"""Checkpoint files: TensorBundles keyed by name, as `tf.compat.v1.train.Saver` writes them.

| Key                          | Value                                                        |
|------------------------------|--------------------------------------------------------------|
| `<path>`                     | A variable of the model, by its stable path.                 |
| `global_step`                | The step.                                                    |
| `_t2r/average/<path>`        | The moving average of a variable, if the run keeps them.     |
| `_t2r/optimizer/<anything>`  | The optimizer's state, named as the engine likes.            |
| `_t2r/metadata`              | JSON: format version, settings, what the data meant, seed.   |

TensorFlow writes and reads the files. This adds what it lacks: a write that is whole or absent, and
an error that names the damaged file. A checkpoint exists once its `.index` file does, which is
written last.
"""

import contextlib
import dataclasses
import json
import os
import re
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.errors import CheckpointError, did_you_mean

PARTIAL = ".partial-"
_INDEX = re.compile(r"model\.ckpt-(\d+)\.index")
FORMAT_VERSION = 1
STEP_KEY = "global_step"
METADATA_KEY = "_t2r/metadata"
AVERAGE_PREFIX = "_t2r/average/"
OPTIMIZER_PREFIX = "_t2r/optimizer/"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint on disk. Its files' names start with `path`: `<model_dir>/model.ckpt-<step>`."""

    path: str
    step: int

    def __fspath__(self) -> str:
        return self.path


def checkpoint_at(model_dir: PathLike, step: int) -> Checkpoint:
    """Where a step's checkpoint is, or would be."""
    return Checkpoint(os.path.join(fs.normalize(model_dir), f"model.ckpt-{step}"), step)


def _names(folder: PathLike) -> list[str]:
    try:
        return fs.list_dir(folder)
    except OSError as error:
        raise CheckpointError(f"Cannot list {os.fspath(folder)}: {error.strerror}") from error


def list_checkpoints(model_dir: PathLike) -> list[Checkpoint]:
    """Returns the complete checkpoints in a folder, oldest first. A missing folder has none."""
    steps = [int(match[1]) for match in map(_INDEX.fullmatch, _names(model_dir)) if match]
    return [checkpoint_at(model_dir, step) for step in sorted(steps)]


def latest_checkpoint(model_dir: PathLike) -> Checkpoint | None:
    """Returns the newest complete checkpoint in a folder, or None."""
    return next(reversed(list_checkpoints(model_dir)), None)


def find_checkpoint(path_or_model_dir: PathLike) -> Checkpoint:
    """Returns a folder's newest checkpoint, or the one that a path names, or raises."""
    if isinstance(path_or_model_dir, Checkpoint):
        return path_or_model_dir
    path = fs.normalize(path_or_model_dir)
    if fs.is_dir(path):
        if checkpoint := latest_checkpoint(path):
            return checkpoint
        raise CheckpointError(
            f"{path}: expected a checkpoint (model.ckpt-<step>.index), found none. "
            "Give the model_dir of a run that has trained."
        )
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", path)
    if fs.exists(f"{prefix}.index"):
        step = re.search(r"-(\d+)$", prefix)
        return Checkpoint(prefix, int(step[1]) if step else 0)
    folder, name = os.path.split(path)
    steps = [checkpoint.step for checkpoint in list_checkpoints(folder)]
    hint = f" Its folder has checkpoints of the steps {steps}." if steps else ""
    raise CheckpointError(
        f"{path}: expected a model_dir or a checkpoint, found neither."
        + (hint or did_you_mean(name, _names(folder)))
    )


def files_of(prefix: str) -> list[str]:
    """A checkpoint's files, the index first."""
    folder, name = os.path.split(prefix)
    pattern = re.compile(re.escape(name) + r"\.(index|meta|data-\d+-of-\d+)")
    names = sorted(filter(pattern.fullmatch, _names(folder)), key=lambda n: n != f"{name}.index")
    return [os.path.join(folder, name) for name in names]


def remove_files(prefix: str) -> None:
    """Deletes a checkpoint. Readers stop seeing it before its data goes."""
    for path in files_of(prefix):
        fs.remove(path)


def set_aside(checkpoint: Checkpoint) -> None:
    """Renames a damaged checkpoint's files, so that readers pass over it."""
    for path in files_of(checkpoint.path):
        fs.rename(path, f"{path}.damaged")


def remove_leftovers(model_dir: PathLike) -> None:
    """Deletes what a killed writer left. Only the folder's one writer may call this."""
    names = _names(model_dir)
    for name in names:
        data = re.fullmatch(r"(model\.ckpt-\d+)\.data-\d+-of-\d+", name)
        if name.startswith(PARTIAL) or (data and f"{data[1]}.index" not in names):
            fs.remove(os.path.join(model_dir, name))


def prune_checkpoints(model_dir: PathLike, keep: int | None) -> None:
    """Keeps the newest `keep` (None: all), and lists them where `tf.train` and Estimator look."""
    checkpoints = list_checkpoints(model_dir)
    kept = checkpoints[-keep:] if keep else checkpoints
    if kept:
        names = [os.path.basename(checkpoint.path) for checkpoint in kept]
        lines = [f'model_checkpoint_path: "{names[-1]}"\n']
        lines += [f'all_model_checkpoint_paths: "{name}"\n' for name in names]
        fs.write_text(os.path.join(model_dir, "checkpoint"), "".join(lines))
    for checkpoint in checkpoints[: len(checkpoints) - len(kept)]:
        remove_files(checkpoint.path)


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are cut short, incomplete, or fail their checksums."""


@dataclasses.dataclass
class Contents:
    """A checkpoint in memory. `metadata` is empty if another library wrote it."""

    step: int
    variables: Mapping[str, Any]
    averages: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    optimizer: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def weights(self, averaged: bool) -> dict[str, Any]:
        """The model's variables; with `averaged`, their moving averages where there are any."""
        return {**self.variables, **(self.averages if averaged else {})}


def encode_metadata(metadata: Mapping[str, Any]) -> str:
    """The value of `METADATA_KEY`."""
    return json.dumps({**metadata, "format_version": FORMAT_VERSION})


def write_checkpoint(model_dir: PathLike, contents: Contents) -> Checkpoint:
    """Writes a checkpoint so that, whenever the process dies, it is there whole or not at all."""
    checkpoint = checkpoint_at(model_dir, contents.step)
    tensors = {
        **contents.variables,
        **{AVERAGE_PREFIX + path: value for path, value in contents.averages.items()},
        **{OPTIMIZER_PREFIX + name: value for name, value in contents.optimizer.items()},
        STEP_KEY: np.int64(contents.step),
        METADATA_KEY: encode_metadata(contents.metadata),
    }
    partial = os.path.join(fs.normalize(model_dir), PARTIAL + uuid.uuid4().hex)
    try:
        fs.make_dirs(model_dir)
        with tf.init_scope(), tf.device("CPU:0"):
            tf.raw_ops.SaveV2(
                prefix=os.fsencode(partial),
                tensor_names=list(tensors),
                shape_and_slices=[""] * len(tensors),
                tensors=[tf.convert_to_tensor(value) for value in tensors.values()],
            )
        written = files_of(partial)
        for path in written:
            fs.flush(path)
        remove_files(checkpoint.path)
        for path in reversed(written):
            fs.rename(path, checkpoint.path + path.removeprefix(partial))
    except (tf.errors.OpError, OSError) as error:
        with contextlib.suppress(OSError, CheckpointError):
            remove_leftovers(model_dir)
        reason = error.strerror if isinstance(error, OSError) else _reason(error)
        raise CheckpointError(
            f"Cannot write the checkpoint {checkpoint.path}: {reason}. Older checkpoints are "
            "intact. Free some space or mend the folder, and run again to resume."
        ) from error
    return checkpoint


def _reason(error: tf.errors.OpError) -> str:
    return str(error.message).split(" [Op:")[0].split("}} ")[-1].rsplit("; ", 1)[-1].rstrip(". ")


def read_checkpoint(checkpoint: Checkpoint) -> Contents:
    """Reads a whole checkpoint as NumPy arrays, and so checks every checksum."""
    suspect = f"{checkpoint.path}.index"
    folder, name = os.path.split(checkpoint.path)
    try:
        with fs.without_wildcards(folder) as folder:
            reader = tf.compat.v1.train.NewCheckpointReader(os.path.join(folder, name))
            keys = sorted(reader.get_variable_to_shape_map())
            data = [path for path in files_of(checkpoint.path) if ".data-" in path]
            suspect = " or ".join(data) or f"{checkpoint.path}.data-00000-of-00001"
            tensors = {key: reader.get_tensor(key) for key in keys}
    except (tf.errors.OpError, RuntimeError, IndexError, ValueError) as error:
        raise _unreadable(checkpoint, suspect, error) from error

    def take(prefix: str) -> dict[str, Any]:
        return {
            key.removeprefix(prefix): tensors.pop(key) for key in keys if key.startswith(prefix)
        }

    metadata = json.loads(tensors.pop(METADATA_KEY, "{}"))
    if metadata.get("format_version", 0) > FORMAT_VERSION:
        raise CheckpointError(
            f"{checkpoint.path}: expected format version {FORMAT_VERSION} or older, found "
            f"{metadata['format_version']}. Upgrade Tensor2Robot to read it."
        )
    step = int(tensors.pop(STEP_KEY, checkpoint.step))
    return Contents(step, tensors, take(AVERAGE_PREFIX), take(OPTIMIZER_PREFIX), metadata)


def _unreadable(checkpoint: Checkpoint, suspect: str, error: Exception) -> CheckpointError:
    reason = _reason(error) if isinstance(error, tf.errors.OpError) else str(error)
    if not fs.exists(f"{checkpoint.path}.index"):
        return CheckpointError(f"The checkpoint {checkpoint.path} is no longer there")
    if "Permission denied" in reason:
        return CheckpointError(f"Cannot read {suspect}: {reason}")
    others = list_checkpoints(os.path.dirname(checkpoint.path))
    older = [other.path for other in others if other.step < checkpoint.step]
    hint = f" The checkpoint before it is {older[-1]}." if older else ""
    return DamagedCheckpointError(f"{suspect} is damaged ({reason}).{hint}")
