"""Starts a new run from another run's weights."""

import logging
from collections.abc import Callable
from typing import Any

import gin

from tensor2robot._internal.fs import PathLike
from tensor2robot.checkpoints import settings
from tensor2robot.checkpoints.bundle import read_checkpoint
from tensor2robot.checkpoints.files import find_checkpoint
from tensor2robot.checkpoints.model_state import (
    UNUSED_STATISTICS,
    assign_values,
    listed,
    mismatches,
    restore_preprocessor,
)
from tensor2robot.errors import CheckpointError, ConfigError

_log = logging.getLogger("tensor2robot")


@gin.configurable(denylist=["model"])
def default_init_from_checkpoint_fn(
    model: Any,
    checkpoint: PathLike | None = None,
    allow_partial_restore: bool = False,
    filter_restorables_fn: Callable[[str], bool] | None = None,
) -> dict[str, str]:
    """Sets a model's variables from a checkpoint, by path. The step and the optimizer start anew.

    Averaged weights are taken if there are any. The preprocessor's state comes too when every
    variable does, since those weights expect it; otherwise the trainer fits it again.

    Args:
      model: The trainer passes it.
      checkpoint: A checkpoint's path, or a `model_dir` for the newest there.
      allow_partial_restore: Whether to skip variables that are missing or of another shape.
      filter_restorables_fn: Takes a variable's path, and says whether to set it.

    Returns:
      The paths of the variables that it skipped, each with the reason. It logs them too.

    Raises:
      ConfigError: If no checkpoint is named.
      CheckpointError: If the checkpoint cannot be read, if a variable does not fit and may not be
        skipped, or if no variable would be set.
    """
    if checkpoint is None:
        raise ConfigError("Set default_init_from_checkpoint_fn.checkpoint to a run's model_dir")
    source = find_checkpoint(checkpoint)
    contents = read_checkpoint(source)
    values, variables = contents.weights(averaged=True), model.named_variables
    keep = filter_restorables_fn or (lambda _: True)
    wanted = {path: variable for path, variable in variables.items() if keep(path)}
    unfit = mismatches(wanted, values)
    if unfit and not allow_partial_restore:
        raise CheckpointError(
            f"Cannot warm-start from {source.path}:\n{listed(unfit)}\nTo skip these variables, "
            "set default_init_from_checkpoint_fn.allow_partial_restore = True."
        )
    taken = {path: values[path] for path in wanted if path not in unfit}
    if not taken:
        raise CheckpointError(
            f"Warm-starting from {source.path} would set no variable. The model's paths start "
            f"with {list(variables)[:4]}, and the checkpoint's with {list(values)[:4]}."
        )
    assign_values(variables, taken)
    skipped = {path: unfit.get(path, "filtered out") for path in variables if path not in taken}
    if not skipped and not restore_preprocessor(model, contents):
        _log.warning("The preprocessor of %s: %s", source.path, UNUSED_STATISTICS)
    _log.info("Warm start: %d of %d variables from %s", len(taken), len(variables), source.path)
    if changed := settings.adjustments(model, contents.metadata):
        _log.info("%s", listed(changed))
    for path, reason in skipped.items():
        _log.info("  skipped %s: %s", path, reason)
    if unused := [path for path in values if path not in variables]:
        _log.info("  not in the model: %s", ", ".join(unused))
    return skipped
