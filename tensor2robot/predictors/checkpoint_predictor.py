"""The predictor of a training folder."""

import os
import tempfile
from typing import Any

from tensor2robot._internal.fs import PathLike
from tensor2robot._internal.optional import configurable
from tensor2robot.errors import CheckpointError
from tensor2robot.predictors.snapshot import Snapshot
from tensor2robot.predictors.sources import Source
from tensor2robot.predictors.versioned_predictor import VersionedPredictor


class _CheckpointSource(Source):
    def __init__(self, model: Any, path: str) -> None:
        super().__init__(path)
        self._model = model

    def candidates(self) -> list[str]:
        from tensor2robot.checkpoints import find_checkpoint

        try:
            return [os.fspath(find_checkpoint(self.path).path)] if self.path else []
        except CheckpointError:
            return []

    def load(self, path: str | None) -> Snapshot:
        from tensor2robot.export.exporting import export_model

        # The export has variables of its own, so the next checkpoint changes no call in progress.
        with tempfile.TemporaryDirectory() as folder:
            snapshot = Snapshot.load(export_model(self._model, path, folder, "savedmodel"))
        snapshot.path, snapshot.version = path or "", snapshot.manifest.global_step
        return snapshot


@configurable
class CheckpointPredictor(VersionedPredictor):
    """Serves a training folder's newest checkpoint, or one checkpoint, as its export would.

    It loads nothing until `restore` or `init_randomly`.

    Args:
      t2r_model: Checkpoints are restored into it, so pass a model that no trainer is using.
      checkpoint_dir: A training folder or one checkpoint. None: only `init_randomly` loads.
      timeout: How many seconds `restore` waits for a first checkpoint.
      follow: As for `load_predictor`.
      poll_secs: As for `load_predictor`.
      swap_between_episodes: As for `load_predictor`.
    """

    def __init__(
        self,
        t2r_model: Any,
        checkpoint_dir: PathLike | None = None,
        timeout: float = 600,
        follow: bool = False,
        poll_secs: float = 1.0,
        swap_between_episodes: bool = False,
    ) -> None:
        self._checkpoints = _CheckpointSource(t2r_model, os.fspath(checkpoint_dir or ""))
        timeout = timeout if checkpoint_dir else 0
        super().__init__(self._checkpoints, timeout, follow, poll_secs, swap_between_episodes)

    def init_randomly(self) -> None:
        """Serves the model's present weights, which are random in a new model, as step 0."""
        snapshot = self._checkpoints.load(None)
        self._current = snapshot.adapted(self.demonstrations) if self._is_taught else snapshot
