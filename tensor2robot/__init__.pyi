from . import bin as bin
from . import checkpoints as checkpoints
from . import data as data
from . import errors as errors
from . import export as export
from . import layers as layers
from . import meta_learning as meta_learning
from . import models as models
from . import policies as policies
from . import predictors as predictors
from . import preprocessors as preprocessors
from . import randomness as randomness
from . import research as research
from . import rollouts as rollouts
from . import serving as serving
from . import specs as specs
from . import teaching as teaching
from . import testing as testing
from . import training as training
from . import utils as utils
from .checkpoints import restore_model
from .config import configure_tensorflow, parse_gin_config
from .data import (
    DefaultRandomInputGenerator,
    DefaultRecordInputGenerator,
    EpisodeWriter,
    GeneratorInputGenerator,
    RecordWriter,
    load_episodes,
    read_dataset,
    read_episodes,
)
from .errors import T2RError
from .export import export_model
from .models import (
    AbstractT2RModel,
    ClassificationModel,
    CriticModel,
    GeneralRegressionModel,
    RegressionModel,
)
from .predictors import load_predictor
from .preprocessors import ImagePreprocessor, NormalizingPreprocessor
from .specs import EpisodeWindow, ExtendedTensorSpec, TensorSpecStruct
from .teaching import teach
from .training import train_eval_model

__version__: str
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
    "configure_tensorflow",
    "export_model",
    "load_episodes",
    "load_predictor",
    "parse_gin_config",
    "read_dataset",
    "read_episodes",
    "restore_model",
    "teach",
    "train_eval_model",
]
