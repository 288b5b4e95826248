"""What a checkpoint holds: a TensorBundle keyed by name, as `tf.compat.v1.train.Saver` writes.

| Key                          | Value                                                        |
|------------------------------|--------------------------------------------------------------|
| `<path>`                     | A variable of the model, by its stable path.                 |
| `global_step`                | The step.                                                    |
| `_t2r/average/<path>`        | The moving average of a variable, if the run keeps them.     |
| `_t2r/optimizer/<anything>`  | The optimizer's state, named as the engine likes.            |
| `_t2r/metadata`              | JSON: format version, settings, what the data meant, seed.   |

TensorFlow writes and reads the files. This adds what it lacks: a write that is whole or absent, and
an error that names the damaged file.
"""

import contextlib
import dataclasses
import json
import os
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.checkpoints import files
from tensor2robot.checkpoints.files import Checkpoint
from tensor2robot.errors import CheckpointError

FORMAT_VERSION = 1
STEP_KEY = "global_step"
METADATA_KEY = "_t2r/metadata"
AVERAGE_PREFIX = "_t2r/average/"
OPTIMIZER_PREFIX = "_t2r/optimizer/"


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
    checkpoint = files.checkpoint_at(model_dir, contents.step)
    tensors = {
        **contents.variables,
        **{AVERAGE_PREFIX + path: value for path, value in contents.averages.items()},
        **{OPTIMIZER_PREFIX + name: value for name, value in contents.optimizer.items()},
        STEP_KEY: np.int64(contents.step),
        METADATA_KEY: encode_metadata(contents.metadata),
    }
    partial = os.path.join(fs.normalize(model_dir), files.PARTIAL + uuid.uuid4().hex)
    try:
        fs.make_dirs(model_dir)
        with tf.init_scope(), tf.device("CPU:0"):
            tf.raw_ops.SaveV2(
                prefix=os.fsencode(partial),
                tensor_names=list(tensors),
                shape_and_slices=[""] * len(tensors),
                tensors=[tf.convert_to_tensor(value) for value in tensors.values()],
            )
        written = files.files_of(partial)
        for path in written:
            fs.flush(path)
        files.remove_files(checkpoint.path)
        for path in reversed(written):
            fs.rename(path, checkpoint.path + path.removeprefix(partial))
    except (tf.errors.OpError, OSError) as error:
        with contextlib.suppress(OSError, CheckpointError):
            files.remove_leftovers(model_dir)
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
            data = [path for path in files.files_of(checkpoint.path) if ".data-" in path]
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
    others = files.list_checkpoints(os.path.dirname(checkpoint.path))
    older = [other.path for other in others if other.step < checkpoint.step]
    hint = f" The checkpoint before it is {older[-1]}." if older else ""
    return DamagedCheckpointError(f"{suspect} is damaged ({reason}).{hint}")
