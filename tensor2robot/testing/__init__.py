"""Tests to apply to your own models, and mocks to test your own code with."""

from tensor2robot.testing.conformance import check_model
from tensor2robot.testing.extensions import (
    check_decoder,
    check_export_format,
    check_importer,
    check_learner,
)
from tensor2robot.testing.fixture import T2RModelFixture
from tensor2robot.testing.mocks import MockInputGenerator, MockT2RModel

__all__ = [
    "MockInputGenerator",
    "MockT2RModel",
    "T2RModelFixture",
    "check_decoder",
    "check_export_format",
    "check_importer",
    "check_learner",
    "check_model",
]
