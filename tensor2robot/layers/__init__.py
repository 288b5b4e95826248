"""Keras layers for robot policies."""

from tensor2robot.layers.spatial_softmax import SpatialSoftmax

__all__ = ["SpatialSoftmax"]
