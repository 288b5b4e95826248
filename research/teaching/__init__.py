"""`t2r teach` in two simulators, beside what one might do instead."""

from tensor2robot.research.teaching.experiment import run_pick_place
from tensor2robot.research.teaching.ogbench import run_ogbench_teach

__all__ = ["run_ogbench_teach", "run_pick_place"]
