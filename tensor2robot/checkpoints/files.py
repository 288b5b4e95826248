"""The checkpoints in a folder. One exists once its `.index` file does, which is written last."""

import dataclasses
import os
import re

import tensorflow as tf

from tensor2robot._files import PathLike, write_text
from tensor2robot.errors import CheckpointError

PARTIAL = ".partial-"
_INDEX = re.compile(r"model\.ckpt-(\d+)\.index")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint on disk.

    Attributes:
      path: What its files' names start with: `<model_dir>/model.ckpt-<step>`.
      step: How many training steps it has had.
    """

    path: str
    step: int

    def __fspath__(self) -> str:
        return self.path


def checkpoint_at(model_dir: PathLike, step: int) -> Checkpoint:
    """Where a step's checkpoint is, or would be."""
    return Checkpoint(os.path.join(model_dir, f"model.ckpt-{step}"), step)


def _names(folder: PathLike) -> list[str]:
    try:
        return list(tf.io.gfile.listdir(os.fspath(folder) or "."))
    except tf.errors.NotFoundError:
        return []
    except tf.errors.OpError as error:
        raise CheckpointError(f"Cannot list {os.fspath(folder)}: {error.message}") from error


def list_checkpoints(model_dir: PathLike) -> list[Checkpoint]:
    """The complete checkpoints in a folder, oldest first."""
    steps = [int(match[1]) for match in map(_INDEX.fullmatch, _names(model_dir)) if match]
    return [checkpoint_at(model_dir, step) for step in sorted(steps)]


def latest_checkpoint(model_dir: PathLike) -> Checkpoint | None:
    """The newest complete checkpoint in a folder, if there is one."""
    return next(reversed(list_checkpoints(model_dir)), None)


def find_checkpoint(path_or_model_dir: PathLike) -> Checkpoint:
    """The newest checkpoint of a folder, or the one that a path or any of its files names."""
    if isinstance(path_or_model_dir, Checkpoint):
        return path_or_model_dir
    path = os.fspath(path_or_model_dir)
    if tf.io.gfile.isdir(path):
        if checkpoint := latest_checkpoint(path):
            return checkpoint
        raise CheckpointError(
            f"{path}: expected a checkpoint (model.ckpt-<step>.index), found none. "
            "Give the model_dir of a run that has trained."
        )
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", path)
    if tf.io.gfile.exists(f"{prefix}.index"):
        step = re.search(r"-(\d+)$", prefix)
        return Checkpoint(prefix, int(step[1]) if step else 0)
    steps = [checkpoint.step for checkpoint in list_checkpoints(os.path.dirname(path))]
    hint = f" Its folder has checkpoints of the steps {steps}." if steps else ""
    raise CheckpointError(f"{path}: expected a model_dir or a checkpoint, found neither.{hint}")


def files_of(prefix: str) -> list[str]:
    """A checkpoint's files, the index first."""
    folder, name = os.path.split(prefix)
    pattern = re.compile(re.escape(name) + r"\.(index|meta|data-\d+-of-\d+)")
    names = sorted(filter(pattern.fullmatch, _names(folder)), key=lambda n: n != f"{name}.index")
    return [os.path.join(folder, name) for name in names]


def remove_files(prefix: str) -> None:
    """Deletes a checkpoint. Readers stop seeing it before its data goes."""
    for path in files_of(prefix):
        tf.io.gfile.remove(path)


def set_aside(checkpoint: Checkpoint) -> None:
    """Renames a damaged checkpoint's files, so that readers pass over it."""
    for path in files_of(checkpoint.path):
        tf.io.gfile.rename(path, f"{path}.damaged", overwrite=True)


def remove_leftovers(model_dir: PathLike) -> None:
    """Deletes what a killed writer left. Only the folder's one writer may call this."""
    names = _names(model_dir)
    for name in names:
        data = re.fullmatch(r"(model\.ckpt-\d+)\.data-\d+-of-\d+", name)
        if name.startswith(PARTIAL) or (data and f"{data[1]}.index" not in names):
            tf.io.gfile.remove(os.path.join(model_dir, name))


def prune_checkpoints(model_dir: PathLike, keep: int | None) -> None:
    """Keeps the newest `keep` (None: all), and lists them where `tf.train` and Estimator look."""
    checkpoints = list_checkpoints(model_dir)
    kept = checkpoints[-keep:] if keep else checkpoints
    if kept:
        names = [os.path.basename(checkpoint.path) for checkpoint in kept]
        lines = [f'model_checkpoint_path: "{names[-1]}"\n']
        lines += [f'all_model_checkpoint_paths: "{name}"\n' for name in names]
        write_text(os.path.join(model_dir, "checkpoint"), "".join(lines))
    for checkpoint in checkpoints[: len(checkpoints) - len(kept)]:
        remove_files(checkpoint.path)
