"""From a model and its checkpoint to a new version in an export folder."""

from collections.abc import Sequence
from typing import Any

import gin
import numpy as np

from tensor2robot import _keras
from tensor2robot._files import PathLike
from tensor2robot.checkpoints import restore_model
from tensor2robot.errors import ConfigError, NonFiniteError
from tensor2robot.export.formats import check_format, default_format, write_export
from tensor2robot.export.signatures import manifest_of, model_signatures


@gin.configurable
def export_model(
    t2r_model: Any,
    model_dir: PathLike | None,
    export_dir: PathLike,
    format: str | None = None,
    *,
    global_step: int | None = None,
    warmup_batch_sizes: Sequence[int] = (1,),
) -> str:
    """Adds a version to `export_dir`, all at once, and returns its folder.

    Args:
      t2r_model: The model. The checkpoint is restored into it.
      model_dir: A training folder or one checkpoint. None: the model's present weights.
      export_dir: The folder of versions. A name that ends in `.tflite` is one LiteRT file instead.
      format: "savedmodel" or "litert". None: the first, or the second for such a file.
      global_step: The step to record when there is no checkpoint.
      warmup_batch_sizes: A SavedModel gets a TensorFlow Serving warm-up request of each size.
    """
    format = format or default_format(export_dir)
    check_format(format, export_dir)
    if model_dir is not None:
        if global_step is not None:
            raise ConfigError("export_model: a checkpoint has its own step; drop global_step")
        global_step = restore_model(t2r_model, model_dir)
    check_weights(t2r_model)
    manifest = manifest_of(t2r_model, global_step or 0)
    signatures = model_signatures(t2r_model)
    return write_export(export_dir, format, signatures, manifest, warmup_batch_sizes)


def check_weights(model: Any) -> None:
    for path, variable in model.named_variables.items():
        value = np.asarray(_keras.tf_variable(variable).numpy())
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            raise NonFiniteError(
                f"Variable {path!r} is NaN or infinite, so nothing was exported. "
                "Export an earlier checkpoint."
            )
