from .abstract_predictor import AbstractPredictor
from .checkpoint_predictor import CheckpointPredictor
from .demonstrations import Demonstration
from .describing import describe_export
from .ensemble_predictor import EnsembleExportedSavedModelPredictor
from .exported_predictor import ExportedSavedModelPredictor
from .loading import load_predictor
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
