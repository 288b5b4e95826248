"""The predictor of an export folder."""

import os

from tensor2robot._files import PathLike
from tensor2robot._gin import configurable
from tensor2robot.predictors.sources import ExportSource
from tensor2robot.predictors.versioned_predictor import VersionedPredictor


@configurable
class ExportedSavedModelPredictor(VersionedPredictor):
    """Serves a folder of versions, one version or a LiteRT file, which need not exist yet.

    It loads nothing until `restore`, which waits up to `timeout` seconds for a first version.
    `load_predictor` describes the other arguments.
    """

    def __init__(
        self,
        export_dir: PathLike,
        timeout: float = 600,
        follow: bool = False,
        poll_secs: float = 1.0,
        swap_between_episodes: bool = False,
    ) -> None:
        source = ExportSource(os.fspath(export_dir))
        super().__init__(source, timeout, follow, poll_secs, swap_between_episodes)
