"""Reads saved evaluations."""

from collections.abc import Iterable
from typing import Any

from tensor2robot._internal import run_folder


def read_evaluation(model_dir: str, step: int, names: Iterable[str]) -> dict[str, Any]:
    """A step's saved metrics, by evaluation set."""
    return {name: run_folder.read_metrics(model_dir, name, step) for name in names}
