"""Predictors: NumPy in, NumPy out. With a LiteRT file they need neither TensorFlow nor gin."""

from typing import TYPE_CHECKING

from tensor2robot._lazy import lazy_exports

if TYPE_CHECKING:
    from tensor2robot.predictors.abstract_predictor import AbstractPredictor
    from tensor2robot.predictors.checkpoint_predictor import CheckpointPredictor
    from tensor2robot.predictors.describing import describe_export
    from tensor2robot.predictors.ensemble_predictor import EnsembleExportedSavedModelPredictor
    from tensor2robot.predictors.exported_predictor import ExportedSavedModelPredictor
    from tensor2robot.predictors.loading import load_predictor

__all__ = [
    "AbstractPredictor",
    "CheckpointPredictor",
    "EnsembleExportedSavedModelPredictor",
    "ExportedSavedModelPredictor",
    "describe_export",
    "load_predictor",
]

__getattr__, __dir__ = lazy_exports(__name__)
