"""The trainer's folder: its lock, what to resume from, and its summaries, scores and record."""

import contextlib
import logging
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import gin
import tensorflow as tf

from tensor2robot._internal import fs, run_folder
from tensor2robot._internal.settings import KIND, UNKNOWN, describe, find_changes, format_changes
from tensor2robot.checkpoints import Checkpoint, files, list_checkpoints
from tensor2robot.checkpoints.files import Contents, DamagedCheckpointError, read_checkpoint
from tensor2robot.checkpoints.settings import describe_model
from tensor2robot.errors import CheckpointError
from tensor2robot.models.optimizers import create_optimization
from tensor2robot.training.job import Metrics, TrainingJob

_log = logging.getLogger(__name__)
_FOR_TRAINING_ONLY = ("optimizer", "average_decay", "seed")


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
def lock(model_dir: str) -> Iterator[None]:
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


def find_newest_usable(model_dir: str) -> tuple[Checkpoint, Contents] | None:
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


@contextlib.contextmanager
def summary_writer(folder: str) -> Iterator[Any]:
    """Opens a new event file in a folder."""
    with fs.without_wildcards(folder) as plain:
        with writing(folder):
            fs.make_dirs(folder)
            writer = tf.summary.create_file_writer(plain, max_queue=1000, flush_millis=10_000)
        try:
            yield writer
        finally:
            with contextlib.suppress(tf.errors.OpError):  # It must not hide the error being raised.
                writer.close()


def write_values(writer: Any, step: int, values: Mapping[str, Any]) -> None:
    """Writes scalars as scalars, and other tensors as histograms."""
    with writer.as_default(step=step):
        for name, value in values.items():
            value = tf.cast(value, tf.float32)
            (tf.summary.histogram if value.shape.rank else tf.summary.scalar)(name, value)


def write_evaluation(model_dir: str, step: int, metrics: Metrics, is_new_step: bool) -> None:
    """Saves and logs a step's metrics. Only a step that was just trained replaces other figures."""
    for name, values in metrics.items():
        _log.info("Step %d, %s: %s", step, name, run_folder.describe_metrics(values))
        before = None if is_new_step else run_folder.read_metrics(model_dir, name, step)
        agrees = before is None or run_folder.same_metrics(before, values)
        with writing(run_folder.eval_dir(model_dir, name)):
            stem = "metrics" if agrees else "rescored"
            path = run_folder.write_metrics(model_dir, name, step, values, stem)
        if before is not None and not agrees:
            _log.warning(
                f"Step {step} scored {run_folder.describe_metrics(before)} on {name!r} before, so "
                "the data or a setting of the evaluation has changed. That record stays, and the "
                f"new figures are in {path}. Give other data a name of its own."
            )


class Record:
    """Keeps `training.json` and the operative gin config true of what was trained.

    Attributes:
      finished_at: The step at which training ended of its own accord, once it has.
    """

    def __init__(self, job: TrainingJob, seed: int, first_step: int, is_resumed: bool) -> None:
        self._job, self._seed, self._first_step = job, seed, first_step
        self._stored = run_folder.read_record(job.model_dir) if is_resumed else {}
        self._is_resumed = is_resumed
        self.finished_at: int | None = None
        self._settings = _describe_job(job, seed)
        changed = find_changes(self._settings, self._stored.get("settings", UNKNOWN))
        if not changed:
            return
        if first_step < job.max_train_steps:
            _log.info("Training goes on with new settings:\n%s", format_changes(changed))
            return
        message = (
            f"{job.model_dir} is at step {first_step} already, so nothing is trained with these "
            f"new settings:\n{format_changes(changed)}\nTo train with them, use another model_dir "
            "or raise max_train_steps."
        )
        # Its scores would pass for those of the new settings. Other data may only have been moved.
        if job.max_train_steps and any(path.startswith(_FOR_TRAINING_ONLY) for path in changed):
            raise CheckpointError(message)
        _log.warning("%s", message)

    def save(self, step: int) -> None:
        """Writes both. A call that has trained nothing leaves the settings as they were."""
        job, record = self._job, self._stored
        with writing(job.model_dir):
            if step > self._first_step or not self._is_resumed:
                record = {"settings": self._settings, "max_train_steps": job.max_train_steps}
                path = run_folder.config_path(job.model_dir, self._first_step)
                fs.write_text(path, self._operative_config())
            elif self.finished_at is None:
                return
            run_folder.write_record(job.model_dir, {**record, "finished_at": self.finished_at})

    def _operative_config(self) -> str:
        """Every gin value used so far, and the seed if the trainer chose it."""
        text = str(gin.operative_config_str())
        if self._job.seed is None:
            text = text.replace("train_eval_model.seed = None\n", "")
            text += "\n# No seed was given, so the trainer chose one.\n"
            text += f"train_eval_model.seed = {self._seed}\n"
        return text


def _describe_job(job: TrainingJob, seed: int) -> dict[str, Any]:
    """All that decides the weights and the scores, but for the number of steps."""
    optimization = create_optimization(job.t2r_model)
    optimizer = optimization.optimizer
    config = optimizer.get_config() if hasattr(optimizer, "get_config") else {}
    config = {key: value for key, value in config.items() if key not in ("name", "jit_compile")}
    settings = {
        "optimizer": {KIND: type(optimizer).__name__, **config},
        "average_decay": optimization.average_decay,
        "input_generator_train": job.input_generator_train,
        "input_generator_eval": {KIND: None, **job.eval_generators},
        "eval_steps": job.eval_steps,
        "mixed_precision": job.mixed_precision,
        "seed": seed,
    }
    model = describe_model(job.t2r_model)
    return {KIND: None, "model": model, **describe(settings)}


def describe_run(model_dir: fs.PathLike) -> dict[str, Any] | None:
    """Describes a training folder as JSON data, without reading any weights.

    Returns:
      None if no trainer has written there. What the folder does not record is None too.
    """
    folder = fs.normalize(model_dir)
    if not run_folder.is_training_folder(folder):
        return None
    record = run_folder.read_record(folder)
    settings = record.get("settings", {})
    steps = [checkpoint.step for checkpoint in list_checkpoints(folder)]
    exports = [f"{folder}/export/{name}" for name in fs.list_dir(f"{folder}/export")]
    return {
        "path": folder,
        "model": settings.get("model", UNKNOWN)[KIND],
        "seed": settings.get("seed"),
        "checkpoints": steps,
        "max_train_steps": record.get("max_train_steps"),
        "finished": record.get("finished_at") is not None if record else None,
        "evaluations": {
            name: {"step": done[-1], "metrics": run_folder.read_metrics(folder, name, done[-1])}
            for name, done in run_folder.evaluated_steps(folder).items()
        },
        "exports": [path for path in exports if fs.is_dir(path)],
        "config": run_folder.find_config(folder, max(steps, default=0)),
        "damaged": [name for name in fs.list_dir(folder) if name.endswith(".damaged")],
    }


def format_run(description: dict[str, Any]) -> str:
    """`describe_run`'s result as lines for a terminal."""
    state = {True: ", finished", False: ", not finished", None: ""}[description["finished"]]
    rows = {
        "model": description["model"],
        "seed": description["seed"],
        "checkpoints": ", ".join(map(str, description["checkpoints"])) or "none yet",
        "max_train_steps": description["max_train_steps"],
        **{
            f"{name} at step {last['step']}": run_folder.describe_metrics(last["metrics"])
            for name, last in description["evaluations"].items()
        },
        "exports": ", ".join(description["exports"]) or "none; `t2r export --model_dir` makes one",
        "config": description["config"],
        "set aside as damaged": ", ".join(description["damaged"]) or None,
    }
    lines = [f"  {name}: {value}" for name, value in rows.items() if value is not None]
    return "\n".join([f"{description['path']}: a training run{state}", *lines])
