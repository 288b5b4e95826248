"""From a model and its checkpoint to a new version in an export folder."""

from collections.abc import Sequence
from typing import Any

import gin
import numpy as np

from tensor2robot._internal import compat
from tensor2robot._internal.fs import PathLike
from tensor2robot.checkpoints import restore_model
from tensor2robot.errors import ConfigError, NonFiniteError
from tensor2robot.export import formats
from tensor2robot.export.reading import check_nothing_is_lost
from tensor2robot.export.runtime import Export
from tensor2robot.export.signatures import manifest_of, model_signatures
from tensor2robot.export.writing import write_export


@gin.configurable
def export_model(
    t2r_model: Any,
    model_dir: PathLike | None,
    export_dir: PathLike,
    format: str | None = None,
    *,
    global_step: int | None = None,
    warmup_batch_sizes: Sequence[int] = (1,),
    overwrite: bool = False,
) -> str:
    """Exports a model with its specs and preprocessing. The export appears whole or not at all.

    Args:
      t2r_model: The model. The checkpoint is restored into it.
      model_dir: A training folder or one checkpoint. None: the model's present weights.
      export_dir: A folder, which gains a version, or one file, such as `policy.tflite`.
      format: "savedmodel", "litert", "onnx", another package's format, or a `module:attribute`.
        None: that of the file's suffix, or else "savedmodel".
      global_step: The step to record when there is no checkpoint.
      warmup_batch_sizes: A SavedModel gets a TensorFlow Serving warm-up request of each size.
      overwrite: Whether to discard demonstrations that a task in that file has.

    Returns:
      The version's folder, or the file.

    Raises:
      ConfigError: If the format is unknown, or does not suit the file's suffix.
      CheckpointError: If the checkpoint does not restore into the model.
      NonFiniteError: If a weight is NaN or infinite.
      ExportError: If the format cannot hold the model, or the export cannot be written.
    """
    chosen = formats.choose(format, export_dir)
    if not overwrite:
        check_nothing_is_lost(export_dir)
    if model_dir is not None:
        if global_step is not None:
            raise ConfigError("export_model: a checkpoint has its own step; drop global_step")
        global_step = restore_model(t2r_model, model_dir)
    check_weights(t2r_model)
    manifest = manifest_of(t2r_model, global_step or 0)
    options = {"warmup_batch_sizes": warmup_batch_sizes}
    export = Export(model_signatures(t2r_model), manifest, options=options)
    return write_export(export_dir, chosen, export)


def check_weights(model: Any) -> None:
    """Raises `NonFiniteError` if a variable is NaN or infinite."""
    for path, variable in model.named_variables.items():
        value = np.asarray(compat.tf_variable(variable).numpy())
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            raise NonFiniteError(
                f"Variable {path!r} is NaN or infinite, so nothing was exported. "
                "Export an earlier checkpoint."
            )
