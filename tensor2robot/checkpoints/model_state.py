"""Moves a model's variables and its preprocessor's state to and from checkpoints."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot import _keras
from tensor2robot._files import PathLike
from tensor2robot.checkpoints.bundle import Contents, read_checkpoint, write_checkpoint
from tensor2robot.checkpoints.files import Checkpoint, find_checkpoint, prune_checkpoints
from tensor2robot.errors import CheckpointError
from tensor2robot.specs.structure import flat_specs

_MAX_LISTED = 8


def save_model(model: Any, model_dir: PathLike, step: int = 0) -> Checkpoint:
    """Writes a model's present weights and its preprocessor's state as a step's checkpoint."""
    contents = Contents(step, read_values(model.named_variables), metadata=model_metadata(model))
    checkpoint = write_checkpoint(model_dir, contents)
    prune_checkpoints(model_dir, keep=None)
    return checkpoint


def restore_model(model: Any, checkpoint_or_path: PathLike, averaged: bool = True) -> int:
    """Sets a model's variables and its preprocessor's state, and returns the checkpoint's step.

    Args:
      model: It is built if it has not been. If the checkpoint does not fit, it is left as it was.
      checkpoint_or_path: A checkpoint, its path, or a `model_dir` for the newest there.
      averaged: Whether to take the weights' moving averages, if the run kept them.
    """
    checkpoint = find_checkpoint(checkpoint_or_path)
    contents = read_checkpoint(checkpoint)
    check_variables(model, contents, checkpoint)
    restore_preprocessor(model, contents)
    assign_values(model.named_variables, contents.weights(averaged))
    return contents.step


def model_metadata(model: Any) -> dict[str, Any]:
    """What a checkpoint says of its model, besides the variables."""
    features = flat_specs(model.get_feature_specification("train"))
    labels = flat_specs(model.get_label_specification("train"))
    return {
        "model": {
            "class": type(model).__name__,
            "features": sorted(features),
            "labels": sorted(labels),
        },
        "preprocessor": model.preprocessor.get_state(),
    }


def restore_preprocessor(model: Any, contents: Contents) -> None:
    """Gives a model's preprocessor the state that a checkpoint holds, if it holds any."""
    if state := contents.metadata.get("preprocessor"):
        model.preprocessor.set_state(state)


def read_values(variables: Mapping[str, Any]) -> dict[str, tf.Tensor]:
    """The variables' present values."""
    return {name: tf.identity(_keras.tf_variable(v)) for name, v in variables.items()}


def assign_values(variables: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    """Sets those of the variables that `values` names."""
    for name, variable in variables.items():
        if name in values:
            _keras.tf_variable(variable).assign(values[name])


def mismatches(variables: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, str]:
    """For each variable that `values` cannot set, the reason."""

    def describe(array: Any) -> str:
        return f"{tf.as_dtype(array.dtype).name}{list(array.shape)}"

    found = {}
    for path, variable in variables.items():
        expected = describe(_keras.tf_variable(variable))
        if path not in values:
            found[path] = f"expected {expected}, missing from the checkpoint"
        elif (actual := describe(np.asarray(values[path]))) != expected:
            found[path] = f"expected {expected}, found {actual}"
    return found


def listed(problems: Mapping[str, str]) -> str:
    """One indented line for each of the first few problems."""
    lines = [f"  {path}: {problem}" for path, problem in problems.items()]
    more = [f"  and {len(lines) - _MAX_LISTED} more"] if len(lines) > _MAX_LISTED else []
    return "\n".join(lines[:_MAX_LISTED] + more)


def check_variables(model: Any, contents: Contents, checkpoint: Checkpoint) -> None:
    """Raises unless a checkpoint has the model's variables, and no others."""
    variables = model.named_variables
    problems = mismatches(variables, contents.variables)
    if contents.metadata:  # Another library's checkpoint keeps its optimizer's slots among them.
        extra = [path for path in contents.variables if path not in variables]
        problems |= dict.fromkeys(extra, "in the checkpoint, but not in the model")
    if problems:
        raise different_model(model, checkpoint, problems)


def different_model(
    model: Any, checkpoint: Checkpoint, problems: Mapping[str, str]
) -> CheckpointError:
    """The error for a checkpoint that another model wrote."""
    return CheckpointError(
        f"{checkpoint.path} is from a different model than this {type(model).__name__}:\n"
        f"{listed(problems)}\nUse the model that wrote it, or another model_dir. To start from "
        "the weights that fit, set the model's init_from_checkpoint_fn."
    )
