"""Grasp2Vec: object embeddings from grasps, with no labels."""

from tensor2robot.research.grasp2vec.experiment import run_grasp2vec
from tensor2robot.research.grasp2vec.model import (
    CosineArithmeticLoss,
    Grasp2VecModel,
    L2ArithmeticLoss,
    NPairsLoss,
    RegionMaps,
    TripletLoss,
)

__all__ = [
    "CosineArithmeticLoss",
    "Grasp2VecModel",
    "L2ArithmeticLoss",
    "NPairsLoss",
    "RegionMaps",
    "TripletLoss",
    "run_grasp2vec",
]
