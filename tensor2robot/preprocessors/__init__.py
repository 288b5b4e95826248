"""Preprocessors: batch to batch, with specs on both sides."""

from tensor2robot.preprocessors.abstract_preprocessor import AbstractPreprocessor
from tensor2robot.preprocessors.spec_transformation_preprocessor import (
    NoOpPreprocessor,
    SpecTransformationPreprocessor,
)

__all__ = ["AbstractPreprocessor", "NoOpPreprocessor", "SpecTransformationPreprocessor"]
