"""Exports by the clock, for robots that follow a folder while training goes on."""

import os
from collections.abc import Sequence
from typing import Any

import gin

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.checkpoints import Checkpoint
from tensor2robot.errors import ConfigError
from tensor2robot.export.versions import list_versions, write_version
from tensor2robot.training.exporters import ExportFolder
from tensor2robot.training.hooks import Hook, HookBuilder
from tensor2robot.training.model_dir import writing
from tensor2robot.training.run import Run
from tensor2robot.training.schedule import Every


class _PeriodicExport(Hook):
    def __init__(self, folder: ExportFolder, lagged: ExportFolder | None, secs: float) -> None:
        self._folder, self._lagged, self._every = folder, lagged, Every(None, secs)
        self._is_due = True

    def after_steps(self, run: Run, step: int, loss: float) -> None:
        if self._every.is_due(step):
            self._is_due = True
            run.request_checkpoint()

    def after_checkpoint(self, run: Run, checkpoint: Checkpoint) -> None:
        if self._is_due or not run.is_training:
            self._export(run, checkpoint)

    def end(self, run: Run) -> None:
        if run.checkpoint is not None:
            self._export(run, run.checkpoint)

    def _export(self, run: Run, checkpoint: Checkpoint) -> None:
        is_new = not self._folder.ends_with(checkpoint)
        if is_new:
            self._folder.add(run, checkpoint)
        if self._lagged is not None and (is_new or not list_versions(self._lagged.path)):
            source = list_versions(self._folder.path)[-2:][0]
            with writing(self._lagged.path):
                write_version(self._lagged.path, lambda target: fs.copy(source, target))
            self._lagged.prune()
        self._folder.prune()
        self._is_due = False
        self._every.restart()


@gin.configurable
class AsyncExportHookBuilder(HookBuilder):
    """Exports at the start, after every `save_secs` of training, and at the end.

    The exports are apart from evaluation. Training waits while one is written.

    Args:
      export_dir: The folder of versions.
      save_secs: Seconds between exports. Each takes a checkpoint too.
      num_versions: How many to keep. None keeps all.
      format: As `export_model` takes.
      batch_sizes_for_export: The sizes of TensorFlow Serving's warm-up requests.
    """

    def __init__(
        self,
        export_dir: PathLike,
        save_secs: float = 90,
        num_versions: int | None = 3,
        format: str = "savedmodel",
        batch_sizes_for_export: Sequence[int] = (1,),
    ) -> None:
        path = fs.normalize(export_dir)
        self._folder = ExportFolder(path, num_versions, format, batch_sizes_for_export)
        self._lagged: ExportFolder | None = None
        self._secs = save_secs

    def create_hooks(self, t2r_model: Any, run: Run) -> list[Hook]:
        return [_PeriodicExport(self._folder, self._lagged, self._secs)] if run.is_chief else []


@gin.configurable
class TD3Hooks(AsyncExportHookBuilder):
    """Also keeps `lagged_export_dir` one export behind, for a target network.

    Until there are two exports, both folders have the first.

    Args:
      export_dir: The folder of versions.
      lagged_export_dir: Another folder of versions.
      batch_sizes_for_export: The sizes of TensorFlow Serving's warm-up requests.
      save_secs: Seconds between exports.
      num_versions: How many to keep in each folder. None keeps all.
      format: As `export_model` takes.

    Raises:
      ConfigError: If the two folders are one.
    """

    def __init__(
        self,
        export_dir: PathLike,
        lagged_export_dir: PathLike,
        batch_sizes_for_export: Sequence[int] = (1,),
        save_secs: float = 90,
        num_versions: int | None = 3,
        format: str = "savedmodel",
    ) -> None:
        super().__init__(export_dir, save_secs, num_versions, format, batch_sizes_for_export)
        self._lagged = ExportFolder(fs.normalize(lagged_export_dir), num_versions, format)
        if os.path.abspath(self._folder.path) == os.path.abspath(self._lagged.path):
            raise ConfigError(f"TD3Hooks: expected two folders, found {export_dir} for both")
