"""Predicting a real Franka's next move, in a task that it has seen three times."""

from tensor2robot.research.franka.experiment import run_franka
from tensor2robot.research.franka.teach import run_franka_teach

__all__ = ["run_franka", "run_franka_teach"]
