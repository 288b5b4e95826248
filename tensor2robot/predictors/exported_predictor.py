"""The predictor of an export folder."""

from tensor2robot._internal.fs import PathLike
from tensor2robot._internal.optional import configurable
from tensor2robot.predictors.sources import ExportSource
from tensor2robot.predictors.versioned_predictor import VersionedPredictor


@configurable
class ExportedSavedModelPredictor(VersionedPredictor):
    """Serves exports of any format, which need not exist yet. It loads nothing until `restore`.

    Args:
      export_dir: A folder of versions, one version, or one file.
      timeout: How many seconds `restore` waits for a first version.
      follow: As for `load_predictor`.
      poll_secs: As for `load_predictor`.
      swap_between_episodes: As for `load_predictor`.
    """

    def __init__(
        self,
        export_dir: PathLike,
        timeout: float = 600,
        follow: bool = False,
        poll_secs: float = 1.0,
        swap_between_episodes: bool = False,
    ) -> None:
        source = ExportSource(export_dir)
        super().__init__(source, timeout, follow, poll_secs, swap_between_episodes)
