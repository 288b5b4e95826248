"""`t2r teach` in our own simulator, beside what one might do instead."""

from tensor2robot.research.teaching.experiment import run_pick_place

__all__ = ["run_pick_place"]
