"""Moves a model's state to and from checkpoints: saving, restoring and warm starts."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot._internal import compat
from tensor2robot._internal.fs import PathLike
from tensor2robot._internal.settings import format_changes
from tensor2robot.checkpoints import settings
from tensor2robot.checkpoints.files import (
    Checkpoint,
    Contents,
    find_checkpoint,
    prune_checkpoints,
    read_checkpoint,
    write_checkpoint,
)
from tensor2robot.errors import CheckpointError, ConfigError
from tensor2robot.specs import Description

_log = logging.getLogger(__name__)
# Checkpoints that were written without these predict as they did when these are zero.
_ADDED_VARIABLES = {"kernel/thumbnails"}
_UNUSED_STATISTICS = (
    "trained with one that is fitted to the data, such as NormalizingPreprocessor, now without"
)


def save_model(model: Any, model_dir: PathLike, step: int = 0) -> Checkpoint:
    """Writes a model's weights, settings and preprocessor's state, and returns the checkpoint.

    A checkpoint of the same step is replaced.
    """
    if int(step) < 0 or int(step) != step:
        raise ConfigError(f"save_model.step: expected a whole number of 0 or more, found {step!r}")
    contents = Contents(
        int(step), read_values(model.named_variables), metadata=model_metadata(model)
    )
    checkpoint = write_checkpoint(model_dir, contents)
    prune_checkpoints(model_dir, keep=None)
    return checkpoint


def restore_model(model: Any, checkpoint_or_path: PathLike, averaged: bool = True) -> int:
    """Sets a model's variables and its preprocessor's state, and returns the checkpoint's step.

    >>> import tempfile
    >>> from tensor2robot.testing import MockT2RModel
    >>> with tempfile.TemporaryDirectory() as model_dir:
    ...     _ = save_model(MockT2RModel(), model_dir, step=5)
    ...     restore_model(MockT2RModel(), model_dir)
    5

    Args:
      model: It is built if it has not been. If the checkpoint does not fit, it is left as it was.
      checkpoint_or_path: A checkpoint, its path, or a `model_dir` for the newest there.
      averaged: Whether to take the weights' moving averages, if the run kept them.

    Raises:
      CheckpointError: If the checkpoint is missing or damaged, or if it was trained with other
        variables or settings. The message lists them.
    """
    checkpoint = find_checkpoint(checkpoint_or_path)
    contents = read_checkpoint(checkpoint)
    load_contents(model, contents, checkpoint, averaged)
    return contents.step


def load_contents(model: Any, contents: Contents, checkpoint: Checkpoint, averaged: bool) -> None:
    """The one way from a checkpoint into a model: for resuming, evaluating and exporting."""
    contents = check_model(model, contents, checkpoint)
    if changed := settings.find_adjustments(model, contents.metadata):
        _log.info(
            "These settings differ from those of %s, as they may:\n%s",
            checkpoint.path,
            format_changes(changed),
        )
    if not restore_preprocessor(model, contents):
        raise different_model(model, checkpoint, {"preprocessor": _UNUSED_STATISTICS})
    restore_description(model, contents)
    assign_values(model.named_variables, contents.weights(averaged))


def model_metadata(model: Any) -> dict[str, Any]:
    """What a checkpoint says of its model, besides the variables."""
    return {
        "model": settings.describe_identity(model),
        "settings": settings.describe_model(model),
        "preprocessor": model.preprocessor.get_state(),
        "description": model.description.to_json(),
    }


def restore_description(model: Any, contents: Contents) -> None:
    """Gives a model what a checkpoint knows of its training data: its meaning, and the ranges."""
    if stored := contents.metadata.get("description"):
        model.description = Description.from_json(stored)


def restore_preprocessor(model: Any, contents: Contents) -> bool:
    """Gives a model's preprocessor a checkpoint's state. False: it had no use for that state."""
    if state := contents.metadata.get("preprocessor"):
        model.preprocessor.set_state(state)
    return not state or bool(model.preprocessor.get_state())


def read_values(variables: Mapping[str, Any]) -> dict[str, tf.Tensor]:
    """The variables' present values."""
    return {name: tf.identity(compat.tf_variable(v)) for name, v in variables.items()}


def assign_values(variables: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    """Sets those of the variables that `values` names."""
    for name, variable in variables.items():
        if name in values:
            compat.tf_variable(variable).assign(values[name])


def find_mismatches(variables: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, str]:
    """For each variable that `values` cannot set, the reason."""

    def describe(array: Any) -> str:
        return f"{tf.as_dtype(array.dtype).name}{list(array.shape)}"

    found = {}
    for path, variable in variables.items():
        expected = describe(compat.tf_variable(variable))
        if path not in values:
            found[path] = f"expected {expected}, missing from the checkpoint"
        elif (actual := describe(np.asarray(values[path]))) != expected:
            found[path] = f"expected {expected}, found {actual}"
    return found


def optimizer_fits(slots: Mapping[str, Any], trainable: list[str], contents: Contents) -> bool:
    """Whether a checkpoint has this optimizer's state, for these variables. Says so if not."""
    fits = (
        contents.metadata.get("trainable") == trainable
        and slots.keys() == contents.optimizer.keys()
        and not find_mismatches(slots, contents.optimizer)
    )
    if contents.step and not fits:
        _log.warning(
            "The checkpoint has no state for this %s, these trainable variables and this engine, "
            "so the optimizer starts anew.",
            next(iter(slots), "optimizer").partition("/")[0].rpartition(".")[2],
        )
    return fits


def check_model(model: Any, contents: Contents, checkpoint: Checkpoint) -> Contents:
    """Returns a checkpoint brought up to date, if it has the model's variables and settings."""
    variables = model.named_variables
    added = {
        path: np.zeros(variables[path].shape, tf.as_dtype(variables[path].dtype).as_numpy_dtype)
        for path in _ADDED_VARIABLES & variables.keys()
    }
    contents = dataclasses.replace(contents, variables=added | dict(contents.variables))
    problems = find_mismatches(variables, contents.variables)
    if contents.metadata:  # Another library's checkpoint keeps its optimizer's slots among them.
        extra = [path for path in contents.variables if path not in variables]
        problems |= dict.fromkeys(extra, "in the checkpoint, but not in the model")
    problems = settings.find_conflicts(model, contents.metadata, checkpoint) | problems
    if problems:
        raise different_model(model, checkpoint, problems)
    return contents


def different_model(
    model: Any, checkpoint: Checkpoint, problems: Mapping[str, str]
) -> CheckpointError:
    """The error for a checkpoint that another model wrote."""
    return CheckpointError(
        f"{checkpoint.path} is from a different model than this {type(model).__name__}:\n"
        f"{format_changes(problems)}\nUse the settings that trained it, or another model_dir. To "
        "start a new run from the weights that fit, set the model's init_from_checkpoint_fn."
    )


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
    unfit = find_mismatches(wanted, values)
    if unfit and not allow_partial_restore:
        raise CheckpointError(
            f"Cannot warm-start from {source.path}:\n{format_changes(unfit)}\nTo skip these "
            "variables, set default_init_from_checkpoint_fn.allow_partial_restore = True."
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
        _log.warning("The preprocessor of %s: %s", source.path, _UNUSED_STATISTICS)
    _log.info("Warm start: %d of %d variables from %s", len(taken), len(variables), source.path)
    if changed := settings.find_adjustments(model, contents.metadata):
        _log.info("%s", format_changes(changed))
    for path, reason in skipped.items():
        _log.info("  skipped %s: %s", path, reason)
    if unused := [path for path in values if path not in variables]:
        _log.info("  not in the model: %s", ", ".join(unused))
    return skipped
