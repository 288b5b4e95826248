"""Imitation on Meta-World. It needs the extra `metaworld`."""

from tensor2robot.research.metaworld.corrections import run_metaworld_corrections
from tensor2robot.research.metaworld.few_shot.experiment import run_metaworld_few_shot
from tensor2robot.research.metaworld.ml1 import run_metaworld_ml1
from tensor2robot.research.metaworld.ml10 import run_metaworld_ml10
from tensor2robot.research.metaworld.teach import run_metaworld_teach

__all__ = [
    "run_metaworld_corrections",
    "run_metaworld_few_shot",
    "run_metaworld_ml1",
    "run_metaworld_ml10",
    "run_metaworld_teach",
]
