"""`tensor2robot.specs`, under the path that the TF1 library had for it."""

from tensor2robot import specs
from tensor2robot.specs import *  # noqa: F403

__all__ = specs.__all__
