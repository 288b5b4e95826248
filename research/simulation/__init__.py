"""The MuJoCo tabletop that the experiments share. It needs no display and no GL driver."""

from tensor2robot.research.simulation.camera import RayCamera
from tensor2robot.research.simulation.scene import GRIPPER, PADDLE, Scene
from tensor2robot.research.simulation.things import SHAPES, Thing

__all__ = ["GRIPPER", "PADDLE", "SHAPES", "RayCamera", "Scene", "Thing"]
