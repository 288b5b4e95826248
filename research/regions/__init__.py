"""Seeing a tabletop as its patches of one colour, which takes minutes to learn from, not hours."""

from tensor2robot.research.regions.finding import find_regions
from tensor2robot.research.regions.tower import RegionTower

__all__ = ["RegionTower", "find_regions"]
