"""Declare a model's tensors once; parsing, training, adaptation and export follow from them.

The everyday names are here. Each loads on first use, so importing the package is instant and needs
no TensorFlow.
"""

import os
from typing import TYPE_CHECKING

from tensor2robot._lazy import lazy_exports

__version__ = "0.1.0"

# TensorFlow reads this once, as it loads. Its failures still reach Python as exceptions.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

if TYPE_CHECKING:
    from tensor2robot.bin.config import parse_gin_config
    from tensor2robot.checkpoints import restore_model
    from tensor2robot.data import (
        DefaultRandomInputGenerator,
        DefaultRecordInputGenerator,
        EpisodeWriter,
        GeneratorInputGenerator,
        RecordWriter,
        read_dataset,
        read_episodes,
    )
    from tensor2robot.errors import T2RError
    from tensor2robot.export import export_model
    from tensor2robot.models import (
        AbstractT2RModel,
        ClassificationModel,
        CriticModel,
        GeneralRegressionModel,
        RegressionModel,
    )
    from tensor2robot.predictors import load_predictor
    from tensor2robot.preprocessors import ImagePreprocessor, NormalizingPreprocessor
    from tensor2robot.specs import EpisodeWindow, ExtendedTensorSpec, TensorSpecStruct
    from tensor2robot.training import train_eval_model

__all__ = [
    "AbstractT2RModel",
    "ClassificationModel",
    "CriticModel",
    "DefaultRandomInputGenerator",
    "DefaultRecordInputGenerator",
    "EpisodeWindow",
    "EpisodeWriter",
    "ExtendedTensorSpec",
    "GeneralRegressionModel",
    "GeneratorInputGenerator",
    "ImagePreprocessor",
    "NormalizingPreprocessor",
    "RecordWriter",
    "RegressionModel",
    "T2RError",
    "TensorSpecStruct",
    "export_model",
    "load_predictor",
    "parse_gin_config",
    "read_dataset",
    "read_episodes",
    "restore_model",
    "train_eval_model",
]

__getattr__, __dir__ = lazy_exports(__name__)
