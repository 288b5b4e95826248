"""Moves a model's variables and its preprocessor's state to and from checkpoints."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot._internal import compat
from tensor2robot._internal.fs import PathLike
from tensor2robot.checkpoints import settings
from tensor2robot.checkpoints.bundle import Contents, read_checkpoint, write_checkpoint
from tensor2robot.checkpoints.files import Checkpoint, find_checkpoint, prune_checkpoints
from tensor2robot.errors import CheckpointError, ConfigError
from tensor2robot.specs import Description

UNUSED_STATISTICS = (
    "trained with one that is fitted to the data, such as NormalizingPreprocessor, now without"
)

_MAX_LISTED = 8


def save_model(model: Any, model_dir: PathLike, step: int = 0) -> Checkpoint:
    """Writes a model's weights, settings and preprocessor's state, and returns the checkpoint.

    Args:
      model: It is built if it has not been.
      model_dir: The folder, which is made if it is not there.
      step: The step to record. A checkpoint of the same step is replaced.

    Raises:
      CheckpointError: If the files cannot be written.
      ConfigError: If the step is negative or not whole.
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
    check_model(model, contents, checkpoint)
    if changed := settings.adjustments(model, contents.metadata):
        logging.getLogger("tensor2robot").info(
            "These settings differ from those of %s, as they may:\n%s",
            checkpoint.path,
            listed(changed),
        )
    if not restore_preprocessor(model, contents):
        raise different_model(model, checkpoint, {"preprocessor": UNUSED_STATISTICS})
    restore_description(model, contents)
    assign_values(model.named_variables, contents.weights(averaged))


def model_metadata(model: Any) -> dict[str, Any]:
    """What a checkpoint says of its model, besides the variables."""
    return {
        "model": settings.identity(model),
        "settings": settings.describe_model(model),
        "preprocessor": model.preprocessor.get_state(),
        "description": model.description.to_json(),
        "label_ranges": model.label_ranges,
    }


def restore_description(model: Any, contents: Contents) -> None:
    """Gives a model what a checkpoint knows of its training data: its meaning, and the ranges."""
    if stored := contents.metadata.get("description"):
        model.description = Description.from_json(stored)
    model.label_ranges = dict(contents.metadata.get("label_ranges", {}))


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


def mismatches(variables: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, str]:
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
        and not mismatches(slots, contents.optimizer)
    )
    if contents.step and not fits:
        logging.getLogger("tensor2robot").warning(
            "The checkpoint has no state for this %s, these trainable variables and this engine, "
            "so the optimizer starts anew.",
            next(iter(slots), "optimizer").partition("/")[0].rpartition(".")[2],
        )
    return fits


def listed(problems: Mapping[str, str]) -> str:
    """One indented line for each of the first few problems."""
    lines = [f"  {path}: {problem}" for path, problem in problems.items()]
    more = [f"  and {len(lines) - _MAX_LISTED} more"] if len(lines) > _MAX_LISTED else []
    return "\n".join(lines[:_MAX_LISTED] + more)


def check_model(model: Any, contents: Contents, checkpoint: Checkpoint) -> None:
    """Raises unless a checkpoint has the model's variables and no others, and its settings."""
    variables = model.named_variables
    problems = mismatches(variables, contents.variables)
    if contents.metadata:  # Another library's checkpoint keeps its optimizer's slots among them.
        extra = [path for path in contents.variables if path not in variables]
        problems |= dict.fromkeys(extra, "in the checkpoint, but not in the model")
    if problems := settings.conflicts(model, contents.metadata, checkpoint) | problems:
        raise different_model(model, checkpoint, problems)


def different_model(
    model: Any, checkpoint: Checkpoint, problems: Mapping[str, str]
) -> CheckpointError:
    """The error for a checkpoint that another model wrote."""
    return CheckpointError(
        f"{checkpoint.path} is from a different model than this {type(model).__name__}:\n"
        f"{listed(problems)}\nUse the settings that trained it, or another model_dir. To start "
        "a new run from the weights that fit, set the model's init_from_checkpoint_fn."
    )
