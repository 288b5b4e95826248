from .abstract_predictor import AbstractPredictor
from .demonstrations import Demonstration
from .ensemble_predictor import EnsembleExportedSavedModelPredictor
from .loading import describe_export, load_predictor
from .local import CheckpointPredictor, ExportedSavedModelPredictor
from .quantization import QuantizationReport, quantize
from .remote import RemotePredictor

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
