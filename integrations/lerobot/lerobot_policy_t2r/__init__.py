"""Runs a Tensor2Robot task as a LeRobot policy. LeRobot finds the other modules by their names."""

from lerobot_policy_t2r.configuration_t2r import T2RConfig

__all__ = ["T2RConfig"]
