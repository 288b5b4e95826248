"""What an experiment of `t2r run` is made of, for the packaged ones and for your own."""

from tensor2robot.meta_learning.experiments.imitation import collect_episodes, run_imitation

__all__ = ["collect_episodes", "run_imitation"]
