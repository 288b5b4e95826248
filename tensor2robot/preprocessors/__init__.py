"""Preprocessors: batch to batch, with specs on both sides."""

from tensor2robot.preprocessors.abstract_preprocessor import AbstractPreprocessor
from tensor2robot.preprocessors.image_preprocessor import ImagePreprocessor
from tensor2robot.preprocessors.image_transformations import (
    ApplyDepthImageDistortions,
    ApplyPhotometricImageDistortions,
    ApplyRandomFlips,
    CenterCropImages,
    CustomCropImages,
    RandomCropImages,
    flip_examples,
    mixup,
)
from tensor2robot.preprocessors.normalizing_preprocessor import NormalizingPreprocessor
from tensor2robot.preprocessors.spec_transformation_preprocessor import (
    NoOpPreprocessor,
    SpecTransformationPreprocessor,
)
from tensor2robot.preprocessors.tpu_preprocessor_wrapper import TPUPreprocessorWrapper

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
