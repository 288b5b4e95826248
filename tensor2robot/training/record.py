"""What a run's folder says of the job that trained it."""

import logging
from typing import Any

import gin

from tensor2robot._internal import fs, run_folder
from tensor2robot._internal.settings import KIND, UNKNOWN, changes, describe
from tensor2robot.checkpoints import list_checkpoints
from tensor2robot.checkpoints.model_state import listed
from tensor2robot.checkpoints.settings import describe_model
from tensor2robot.models.optimizers import create_optimization
from tensor2robot.training.job import TrainingJob
from tensor2robot.training.model_dir import writing

_log = logging.getLogger("tensor2robot")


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
        self._settings = _job_settings(job, seed)
        changed = changes(self._settings, self._stored.get("settings", UNKNOWN))
        if changed and first_step < job.max_train_steps:
            _log.info("Training goes on with new settings:\n%s", listed(changed))
        elif changed:
            _log.warning(
                f"{job.model_dir} is at step {first_step} already, so nothing is trained with "
                f"these new settings:\n{listed(changed)}\nTo train with them, use another "
                "model_dir or raise max_train_steps."
            )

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


def _job_settings(job: TrainingJob, seed: int) -> dict[str, Any]:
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
    """Describes a training folder without reading any weights.

    Args:
      model_dir: Any path.

    Returns:
      None if no trainer has written there. Otherwise JSON data: `path`; `checkpoints`, a list of
      steps; `max_train_steps`, `seed` and `model`, each None if it was not recorded; `finished`;
      `evaluations`, with each set's last `step` and `metrics`; `exports`, a list of folders;
      `config`, the gin file that trained the newest checkpoint, or None; and `damaged`, the files
      that a trainer set aside.

    Raises:
      CheckpointError: If one of its records cannot be read.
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
