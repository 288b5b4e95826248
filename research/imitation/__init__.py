"""A whole imitation experiment, for your own environment and model."""

from tensor2robot.research.demonstrations import collect_episodes
from tensor2robot.research.imitation.experiment import run_imitation

__all__ = ["collect_episodes", "run_imitation"]
