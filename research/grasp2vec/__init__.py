"""Grasp2Vec: object embeddings from grasps, with no labels."""

from tensor2robot.research.grasp2vec.experiment import run_grasp2vec
from tensor2robot.research.grasp2vec.losses import (
    CosineArithmeticLoss,
    L2ArithmeticLoss,
    NPairsLoss,
    TripletLoss,
)
from tensor2robot.research.grasp2vec.model import Grasp2VecModel, Grasp2VecPreprocessor
from tensor2robot.research.grasp2vec.tower import PlainTower, RegionMaps

__all__ = [
    "CosineArithmeticLoss",
    "Grasp2VecModel",
    "Grasp2VecPreprocessor",
    "L2ArithmeticLoss",
    "NPairsLoss",
    "PlainTower",
    "RegionMaps",
    "TripletLoss",
    "run_grasp2vec",
]
