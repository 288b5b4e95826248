from .abstract_predictor import AbstractPredictor
from .demonstrations import Demonstration
from .ensemble_predictor import EnsembleExportedSavedModelPredictor
from .loading import RemotePredictor, describe_export, load_predictor
from .local import CheckpointPredictor, ExportedSavedModelPredictor
from .quantization import QuantizationReport, quantize

__all__ = [
    "AbstractPredictor",
    "CheckpointPredictor",
    "Demonstration",
    "EnsembleExportedSavedModelPredictor",
    "ExportedSavedModelPredictor",
    "QuantizationReport",
    "RemotePredictor",
    "describe_export",
    "load_predictor",
    "quantize",
]
