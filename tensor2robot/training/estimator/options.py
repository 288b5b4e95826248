"""What `train_eval_model`'s arguments mean on an Estimator."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tensor2robot.errors import ConfigError
from tensor2robot.models import TPUT2RModelWrapper
from tensor2robot.training.estimator.estimators import checked_config, is_tpu_config
from tensor2robot.training.hooks import Hook, HookBuilder
from tensor2robot.training.job import TrainingJob
from tensor2robot.training.run import Run, _listed

# The settings that both have: a RunConfig's name and default, and the trainer's name.
_SHARED = (
    ("save_checkpoints_steps", None, "save_checkpoints_steps"),
    ("save_checkpoints_secs", 600, "save_checkpoints_secs"),
    ("keep_checkpoint_max", 5, "keep_checkpoint_max"),
    ("save_summary_steps", 100, "save_summary_steps"),
    ("tf_random_seed", None, "seed"),
)


def merged(job: TrainingJob) -> tuple[TrainingJob, Any]:
    """Returns the job, with what its RunConfig changes from the defaults, and that config."""
    is_tpu = isinstance(job.t2r_model, TPUT2RModelWrapper) or is_tpu_config(job.run_config)
    config = checked_config(job.run_config, job.model_dir, is_tpu)
    has_cluster = config.cluster_spec and not is_tpu
    if job.strategy or has_cluster or config.train_distribute or config.eval_distribute:
        raise ConfigError(
            'engine="estimator" runs in one process, on one device or a TPU, but found a strategy '
            'or a cluster in TF_CONFIG. Use engine="default" for those.'
        )
    changes: dict[str, Any] = {
        ours: value if ours == "seed" else value or None
        for theirs, default, ours in _SHARED
        if (value := getattr(config, theirs)) != default
    }
    if not config.save_summary_steps:
        changes["model_summaries"] = False
    return dataclasses.replace(job, **changes), config


class EvalHooks(HookBuilder):
    """Stands for `eval_hook_builders`, to keep their session hooks apart from training's."""

    def __init__(self, builders: Any) -> None:
        self._builders = _listed(builders)
        self.session_hooks: list[Any] = []

    def create_hooks(self, t2r_model: Any, run: Run) -> list[Hook]:
        hooks: list[Any] = []
        for builder in self._builders:
            is_builder = hasattr(builder, "create_hooks") and not isinstance(builder, type)
            hooks += builder.create_hooks(t2r_model, run) if is_builder else [builder]
        self.session_hooks += [hook for hook in hooks if not isinstance(hook, Hook)]
        return [hook for hook in hooks if isinstance(hook, Hook)]


def check_session_hooks(hooks: Sequence[Any]) -> None:
    for hook in hooks:
        if not isinstance(hook, tf.compat.v1.train.SessionRunHook):
            raise ConfigError(
                f"Expected an instance of Hook, HookBuilder or SessionRunHook, found {hook!r}"
            )
