"""One-shot imitation on the pushing task, with objects that training never saw."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gin

from tensor2robot.meta_learning import FixedLengthSequentialRegressionPolicy
from tensor2robot.research import experiment
from tensor2robot.research.demonstrations import collect_tasks
from tensor2robot.research.imitation import run_imitation
from tensor2robot.research.vrgripper.environment import PushEnv


@gin.configurable
def run_one_shot(
    name: str,
    out: Path,
    seed: int,
    model: Any = gin.REQUIRED,
    num_trials: int = 200,
    subset: str = "test",
    env_cls: Callable[[str], Any] = PushEnv,
    collect_fn: Callable[..., Path] = collect_tasks,
) -> experiment.Metrics:
    """Returns the success rate of `model` in a pushing environment, beside its controls.

    Each trial is a task of its own. To tune settings, use the `subset` "validation".
    """
    policy_cls = FixedLengthSequentialRegressionPolicy
    return run_imitation(
        out, seed, name, env_cls, model, num_trials, subset, collect_fn, policy_cls
    )


def run_mil(out: Path, seed: int) -> experiment.Metrics:
    """Runs `configs/mil.gin` in the folder `out` with `seed`, and returns the success rates."""
    return run_one_shot("mil", out, seed)


def run_daml(out: Path, seed: int) -> experiment.Metrics:
    """Runs `configs/daml.gin` in the folder `out` with `seed`, and returns the success rates."""
    return run_one_shot("daml", out, seed)


def run_tec(out: Path, seed: int) -> experiment.Metrics:
    """Runs `configs/tec.gin` in the folder `out` with `seed`, and returns the success rates."""
    return run_one_shot("tec", out, seed)
