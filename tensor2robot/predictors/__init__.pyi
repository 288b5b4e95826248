from .abstract_predictor import AbstractPredictor
from .checkpoint_predictor import CheckpointPredictor
from .describing import describe_export
from .ensemble_predictor import EnsembleExportedSavedModelPredictor
from .exported_predictor import ExportedSavedModelPredictor
from .loading import load_predictor

__all__ = [
    "AbstractPredictor",
    "CheckpointPredictor",
    "EnsembleExportedSavedModelPredictor",
    "ExportedSavedModelPredictor",
    "describe_export",
    "load_predictor",
]
