"""The MuJoCo tabletop that the experiments share. It needs no display and no GL driver."""

from tensor2robot.research.simulation.camera import RayCamera
from tensor2robot.research.simulation.tabletop import tabletop

__all__ = ["RayCamera", "tabletop"]
