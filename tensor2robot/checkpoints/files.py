"""The checkpoints in a folder. One exists once its `.index` file does, which is written last."""

import dataclasses
import os
import re

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.errors import CheckpointError, did_you_mean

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
    return Checkpoint(os.path.join(fs.normalize(model_dir), f"model.ckpt-{step}"), step)


def _names(folder: PathLike) -> list[str]:
    try:
        return fs.list_dir(folder)
    except OSError as error:
        raise CheckpointError(f"Cannot list {os.fspath(folder)}: {error.strerror}") from error


def list_checkpoints(model_dir: PathLike) -> list[Checkpoint]:
    """Returns the complete checkpoints in a folder, oldest first.

    Args:
      model_dir: A run's folder. One that is not there has none.

    Raises:
      CheckpointError: If the folder cannot be listed.
    """
    steps = [int(match[1]) for match in map(_INDEX.fullmatch, _names(model_dir)) if match]
    return [checkpoint_at(model_dir, step) for step in sorted(steps)]


def latest_checkpoint(model_dir: PathLike) -> Checkpoint | None:
    """Returns the newest complete checkpoint in a folder, or None.

    Args:
      model_dir: A run's folder.

    Raises:
      CheckpointError: If the folder cannot be listed.
    """
    return next(reversed(list_checkpoints(model_dir)), None)


def find_checkpoint(path_or_model_dir: PathLike) -> Checkpoint:
    """Returns the checkpoint that a path stands for.

    Args:
      path_or_model_dir: A folder, for its newest checkpoint; or a checkpoint, or any of its files.

    Raises:
      CheckpointError: If there is none.
    """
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
