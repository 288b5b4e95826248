from .abstract_preprocessor import AbstractPreprocessor
from .image_preprocessor import ImagePreprocessor
from .image_transformations import (
    ApplyDepthImageDistortions,
    ApplyPhotometricImageDistortions,
    ApplyRandomFlips,
    CenterCropImages,
    CustomCropImages,
    RandomCropImages,
    flip_examples,
    mixup,
)
from .normalizing_preprocessor import NormalizingPreprocessor
from .wrappers import (
    NoOpPreprocessor,
    SpecTransformationPreprocessor,
    TPUPreprocessorWrapper,
)

__all__ = [
    "AbstractPreprocessor",
    "ApplyDepthImageDistortions",
    "ApplyPhotometricImageDistortions",
    "ApplyRandomFlips",
    "CenterCropImages",
    "CustomCropImages",
    "ImagePreprocessor",
    "NoOpPreprocessor",
    "NormalizingPreprocessor",
    "RandomCropImages",
    "SpecTransformationPreprocessor",
    "TPUPreprocessorWrapper",
    "flip_examples",
    "mixup",
]
