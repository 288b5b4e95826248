"""The trainer's folder: who may write to it, and what to resume from."""

import contextlib
import logging
import os
import socket
import sys
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tensor2robot._internal import fs
from tensor2robot.checkpoints import Checkpoint, files, list_checkpoints
from tensor2robot.checkpoints.bundle import Contents, DamagedCheckpointError, read_checkpoint
from tensor2robot.checkpoints.model_state import different_model
from tensor2robot.checkpoints.settings import identity
from tensor2robot.errors import CheckpointError

_log = logging.getLogger("tensor2robot")


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    """Turns a failure to write, such as a full disk, into an error that names `path`."""
    try:
        yield
    except (OSError, tf.errors.OpError) as error:
        reason = getattr(error, "strerror", None) or str(error).strip().split("\n")[0]
        raise CheckpointError(
            f"Cannot write {path}: {reason}. Any checkpoints are intact. Free some space or mend "
            "the folder, and run again to resume."
        ) from error


@contextlib.contextmanager
def locked(model_dir: str) -> Iterator[None]:
    """Makes the folder and keeps other trainers out. The lock ends with the process, however."""
    with writing(model_dir):
        fs.make_dirs(model_dir)
    if fs.is_remote(model_dir) or sys.platform == "win32":
        yield
        return
    import fcntl

    path = os.path.join(model_dir, ".lock")
    with contextlib.ExitStack() as stack:
        with writing(path):
            file = stack.enter_context(open(path, "a+b", buffering=0))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            owner = file.read().decode(errors="replace") or "starting now"
            raise CheckpointError(
                f"{model_dir} is in use by another trainer ({owner}). Stop that one, or use "
                "another model_dir."
            ) from None
        except OSError as error:  # Some network file systems have no locks.
            _log.warning("Cannot lock %s (%s): start no other trainer there", path, error.strerror)
        else:
            # Closing alone would not free it while a child process has the file.
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)
        with writing(path):
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
        yield


def newest_usable(model_dir: str) -> tuple[Checkpoint, Contents] | None:
    """The checkpoint to resume from. Damaged ones after it are renamed. Hold the lock."""
    damaged: list[tuple[Checkpoint, DamagedCheckpointError]] = []
    for checkpoint in reversed(list_checkpoints(model_dir)):
        try:
            contents = read_checkpoint(checkpoint)
        except DamagedCheckpointError as error:
            damaged.append((checkpoint, error))
            continue
        for newer, problem in damaged:
            _log.warning("%s Its files now end in .damaged.", problem)
            with writing(newer.path):
                files.set_aside(newer)
        return checkpoint, contents
    if damaged:
        raise CheckpointError(
            f"{damaged[-1][1]} No checkpoint in {model_dir} is usable. Restore one from a copy, "
            "or use another model_dir."
        )
    return None


def check_same_class(model: Any, checkpoint: Checkpoint, contents: Contents) -> None:
    """Raises for a wrapper or a subclass, which may take a run's weights but not go on with it."""
    ours, theirs = identity(model), contents.metadata.get("model", {})
    problems = {
        key: f"expected {ours[key]}, found {value}"
        for key, value in theirs.items()
        if ours.get(key, value) != value
    }
    if problems:
        raise different_model(model, checkpoint, problems)
